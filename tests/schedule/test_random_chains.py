"""A sample of what `make fuzz-chains` checks."""

import pytest
from random_chains import failure


@pytest.mark.parametrize(("machine", "count"), [("cpu", 12), ("gpu", 30)])
def test_random_chains_match_the_reference(machine, count):
    failures = [report for seed in range(count) if (report := failure(seed, machine))]
    assert not failures, "\n".join(failures)
