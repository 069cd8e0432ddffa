"""A write takes over its tensor's memory exactly when the record shows no other reader."""

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor

READERS = {
    "clone": lambda x: x.clone(),
    "detached": lambda x: x.detach(),
    "pending": lambda x: (x * 2).sqrt().square() / 2,
    "view of a clone": lambda x: x.clone().flip(0).flip(0),
    "jitted result": td.jit(lambda x: x),
    "loop": lambda x: td.loop(len(x), lambda i: x[i]),
}


def step(x):
    x.assign(x + 1).realize()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("write", [step, td.jit(step)], ids=["plain", "jitted"])
def test_memory_is_copied_while_it_has_another_reader_and_not_after(reader, write):
    values = np.abs(normal(5))
    x = Tensor(values)
    first, other = x._value.buffer.memory, READERS[reader](x)
    write(x)
    assert (second := x._value.buffer.memory) is not first
    assert_close(other, values)
    READERS[reader](x)
    write(x)
    assert x._value.buffer.memory is second
    assert_close(x, values + 2)


def test_a_computed_value_lets_go_of_its_sources():
    x = Tensor(normal(5))
    y = (x * 2).realize()
    assert y._value.sources == () and y._value.buffer is not None


def test_the_record_of_a_weight_that_is_read_again_and_again_stays_short():
    weight, kept = Tensor(normal(5)), []
    for number in range(5000):
        product = weight * 2
        kept += [product] if number % 100 == 0 else []
    assert len(weight._value.readers) <= 4 * len(kept)
