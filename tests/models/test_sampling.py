"""Cut-offs, penalties and stop strings."""

import numpy as np
import pytest
import torch
import transformers

import treadle as td
from treadle import models
from treadle.models.stop_strings import StopStrings


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(None, 0.9, 0), (None, 1e-9, 0), (40, 0.8, 0), (None, 0.99, 0.05), (9999, 1, 0.01)]
)
def test_draws_are_those_from_the_sorted_tokens_that_transformers_keeps(top_k, top_p, min_p):
    sampler, uniform = models.Sampler(0.7, top_k, top_p, 5, min_p), np.random.default_rng(5)
    for logits in np.random.default_rng(0).normal(0, 2, (50, 2000)).astype(np.float32):
        scores = torch.tensor(logits[None]).double() / 0.7
        scores = transformers.TopKLogitsWarper(top_k or 2000)(None, scores)
        scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, scores))
        probabilities, tokens = scores[0].softmax(0).sort(descending=True)
        assert sampler(logits) == tokens[(probabilities.cumsum(0) <= uniform.random()).sum()]


def test_repetition_counts_the_prompt_and_the_other_penalties_only_the_reply():
    sampler = models.Sampler(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    logits = np.array([4, -4, 4, -4, 4], np.float32)
    assert sampler.penalize(logits, [0, 1, 2], [2, 3, 2, 2]).tolist() == [2, -8, 0.75, -8.75, 4]
    assert logits.tolist() == [4, -4, 4, -4, 4]


@pytest.mark.parametrize(
    "options", [{"min_p": 1.5}, {"repetition_penalty": 0}, {"presence_penalty": np.nan}, {"frequency_penalty": np.inf}]
)
def test_sampler_refuses_an_option_out_of_range(options):
    with pytest.raises(td.ArgumentError, match=next(iter(options))):
        models.Sampler(**options)


def test_no_part_of_a_stop_string_is_passed_on_however_the_text_is_cut():
    random = np.random.default_rng(0)
    for _ in range(300):
        string, *pieces = ("".join(random.choice(list("ab"), size)) for size in [4, *random.integers(1, 4, 6)])
        stop, shown = StopStrings(["c", string]), ""
        for piece in pieces:
            if not stop.found:
                shown += stop.add(piece)
        assert (shown + stop.held, stop.found) == ("".join(pieces).split(string)[0], string in "".join(pieces))
        assert string.startswith(stop.held)


@pytest.mark.parametrize("stop", ["", ["a", ""], [1], 1])
def test_stop_must_be_strings(stop):
    with pytest.raises(td.ArgumentError, match="stop must be"):
        StopStrings(stop)
