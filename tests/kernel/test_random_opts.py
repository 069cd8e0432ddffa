"""A sample of what `make fuzz-opts` checks."""

import pytest
import random_opts
from random_opts import CASES, outcome

from treadle import Tensor


@pytest.mark.parametrize(("machine", "rounds"), [("cpu", 4), ("gpu", 8)])
def test_random_opts_are_refused_or_match_numpy(machine, rounds):
    outcomes = [outcome(seed, machine) for seed in range(rounds * len(CASES))]
    failures = [each for each in outcomes if each not in ("accepted", "refused")]
    assert not failures, "\n".join(failures)
    assert "refused" in outcomes and 3 * outcomes.count("accepted") >= len(outcomes)


def test_a_wrong_value_is_noticed(monkeypatch):
    def wrong(draw):
        x, values = draw.floats(4, 6)
        return draw.stored(Tensor.exp(x)), values

    monkeypatch.setattr(random_opts, "CASES", {"wrong": wrong})
    assert any("Mismatched elements" in outcome(seed, "gpu") for seed in range(5))
