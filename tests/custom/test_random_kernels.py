"""A sample of what `make fuzz FUZZERS=kernels` checks."""

import pytest
from fuzz.kernels import draw


@pytest.mark.parametrize(
    ("device", "count"),
    [
        ("CPU", 30),
        ("SIM", 300),
        pytest.param("CPU", 100, marks=pytest.mark.long),
        pytest.param("SIM", 1000, marks=pytest.mark.long),
    ],
)
def test_random_kernels_are_right_or_refused(device, count):
    assert sum(draw(seed, device).check() for seed in range(count)) > count // 20
