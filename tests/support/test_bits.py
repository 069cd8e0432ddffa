import numpy as np
import pytest

from treadle.support.bits import set_bits


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
def test_set_bits_are_listed_in_rising_order(density):
    bits = np.flatnonzero(np.random.default_rng(0).random(500) < density).tolist()
    assert set_bits(sum(1 << bit for bit in bits)) == bits
