"""A sample of what `make fuzz-opts` checks."""

import pytest
from fuzz import opts
from fuzz.shrinking import failure

from treadle import Tensor


@pytest.mark.parametrize("rounds", [1, pytest.param(4, marks=pytest.mark.long)])
@pytest.mark.parametrize("machine", ["cpu", "gpu"])
def test_random_opts_are_refused_or_match_numpy(machine, rounds):
    accepted = [opts.draw(seed, machine).check() for seed in range(rounds * len(opts.CASES))]
    assert len(accepted) / 3 <= sum(accepted) < len(accepted)


def test_a_wrong_value_is_noticed(monkeypatch):
    def wrong(draw):
        x, values = draw.floats(4, 6)
        return draw.stored(Tensor.exp(x)), values

    monkeypatch.setattr(opts, "CASES", {"wrong": wrong})
    assert any("Mismatched elements" in (failure(opts.draw(seed, "gpu")) or "") for seed in range(5))
