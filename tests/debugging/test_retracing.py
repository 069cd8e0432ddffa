"""A function that is traced again and again says why, once."""

import warnings

import numpy as np
import pytest

import treadle as td
from treadle import Context, Tensor
from treadle.support.recorder import Profile, recorder


def ones(*shape):
    return Tensor(np.ones(shape, np.float32), "REF")


def the_warning(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(2, 22):
            call(number)
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, call.__code__.co_firstlineno)
    return str(warning.message)


def test_a_number_that_changes_is_named_with_its_values():
    step = td.jit(lambda x, rate: x * rate)
    message = the_warning(lambda number: step(ones(2), number / 4))
    assert "argument 'rate' changed from 2.0 to 2.25. Pass a number that changes as a Tensor." in message


def test_a_size_that_changes_is_named_by_its_path():
    step = td.jit(lambda batch: batch["x"].sum())
    message = the_warning(lambda number: step({"x": ones(number, 3)}))
    assert "batch['x']' changed from float32[8, 3] on REF to float32[9, 3] on REF" in message
    assert "dynamic=True" in message


def test_a_mode_that_takes_turns_is_not_blamed():
    step = td.jit(lambda x, is_odd, offset: x + offset)
    message = the_warning(lambda number: step(ones(2), number % 2 == 1, number))
    assert "'offset'" in message and "is_odd" not in message


def test_a_list_that_grows_is_named():
    total = td.jit(lambda parts: sum(parts))
    assert "nesting of its arguments changed, at 'parts[8]'" in the_warning(lambda number: total([ones(2)] * number))


def test_python_that_needs_a_size_is_named():
    total = td.jit(lambda x: sum(x[i] for i in range(len(x))), dynamic=True)
    assert "needs a size as a number" in the_warning(lambda number: total(ones(number)))


@pytest.mark.filterwarnings("error")
def test_a_few_modes_give_no_warning():
    step = td.jit(lambda x, scale: x * scale)
    assert [step(ones(1), number % 4).item() for number in range(40)] == [0, 1, 2, 3] * 10


def test_each_compilation_is_recorded_with_its_reason_and_line():
    def scaled(x, rate):
        return (x * rate).tanh()

    step, x = td.jit(scaled), ones(37)
    with recorder.recording(profile := Profile()), Context(VIZ=1):
        step(x, 0.125), step(x, 0.375), step(x, 0.125)
    first, second = profile.compilations
    assert first.reason.endswith("scaled is traced, because it is called for the first time")
    assert second.reason.endswith("because argument 'rate' changed from 0.125 to 0.375")
    assert second.lines[0].text.startswith("step(x, 0.125)")
