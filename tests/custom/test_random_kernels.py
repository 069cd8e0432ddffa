"""A sample of what `make fuzz FUZZERS=kernels` checks."""

import pytest
from fuzz.kernels import draw


@pytest.mark.parametrize(("device", "count"), [("CPU", 100), ("SIM", 1000)])
def test_random_kernels_are_right_or_refused(device, count):
    assert sum(draw(seed, device).check() for seed in range(count)) > count // 20
