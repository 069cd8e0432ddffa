"""A value that is taken from memory shared through DLPack stops following it, whatever computes it first."""

import numpy as np
import pytest

import treadle as td
from treadle import Tensor

FIRST_USES = {
    "argument": lambda m: td.jit(lambda x: x + 1)(m),
    "captured": lambda m: td.jit(lambda: m + 1)(),
    "operand": lambda m: (m + 1).realize(),
    "loop": lambda m: td.loop(2, lambda i, total=Tensor(0.0): total.assign(total + m.sum())),  # noqa: B008
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_an_assigned_value_is_not_left_shared(use):
    array, m = np.ones(6, np.float32), Tensor.zeros(2, 3).realize()
    m.assign(td.from_dlpack(array).reshape(2, 3))
    FIRST_USES[use](m)
    array[:] = 7
    assert (m + 0.5).tolist() == [[1.5] * 3] * 2


def test_a_jitted_write_is_not_left_shared():
    array, m = np.ones(6, np.float32), Tensor.zeros(2, 3).realize()
    td.jit(lambda x: m.assign(x.reshape(2, 3)))(td.from_dlpack(array))
    array[:] = 7
    assert (m + 0.5).tolist() == [[1.5] * 3] * 2


def test_a_view_given_to_a_jitted_function_stays_shared():
    array = np.ones(6, np.float32)
    view, total = td.from_dlpack(array).reshape(2, 3), td.jit(lambda x: x.sum())
    assert total(view).item() == 6
    array[:] = 7
    assert total(view).item() == 42
