"""A sample of what `make fuzz-chains` checks."""

import pytest
from fuzz.chains import draw
from fuzz.shrinking import failure


@pytest.mark.parametrize(
    ("machine", "count"),
    [
        ("cpu", 5),
        ("gpu", 10),
        pytest.param("cpu", 12, marks=pytest.mark.long),
        pytest.param("gpu", 30, marks=pytest.mark.long),
    ],
)
def test_random_chains_match_the_reference(machine, count):
    failures = [report for seed in range(count) if (report := failure(draw(seed, machine)))]
    assert not failures, "\n".join(failures)
