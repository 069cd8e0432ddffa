"""A sample of what `make fuzz FUZZERS=loops` checks."""

import pytest
from fuzz.loops import Case


@pytest.mark.parametrize(
    ("device", "seed"), [("REF", each) for each in range(60)] + [("CPU", each) for each in range(100, 112)]
)
def test_a_random_body_matches_the_python_loop(device, seed):
    Case(seed, device).check()
