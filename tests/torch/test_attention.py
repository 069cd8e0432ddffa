"""Attention matches eager mode, forward and backward, and stores no scores however it is written."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch_checks import assert_matches, compiled, peak_bytes, saved_bytes

LENGTH = 1100
SCORES_BYTES = 2 * LENGTH * LENGTH * 4


def operands(length, heads=2, shared=2):
    """Heads lie inside positions, as they do in a model."""
    return [torch.randn(1, length, count, 16).transpose(1, 2).requires_grad_() for count in (heads, shared, shared)]


def written_out(q, k, v):
    is_hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(is_hidden, -math.inf).softmax(-1) @ v


FORMS = {
    "fused": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "written out": written_out,
    "dropout": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.5),
}


@pytest.mark.parametrize("name", FORMS)
def test_no_scores_are_saved_or_stored(name):
    ours, (q, k, v) = compiled(FORMS[name]), operands(LENGTH)
    assert saved_bytes(lambda: ours(q, k, v)) < SCORES_BYTES / 10
    assert peak_bytes(lambda: ours(q, k, v).sum().backward()) < SCORES_BYTES / 4
    if name != "dropout":
        return assert_matches(ours, FORMS[name], q, k, v)
    # The result is linear in the values, so this holds only if both passes drop the same weights.
    result = ours(q, k, v).square().sum()
    torch.testing.assert_close((torch.autograd.grad(result, v)[0] * v).sum(), 2 * result, rtol=1e-4, atol=0)


def test_shared_heads_a_scale_and_a_mask_that_hides_a_whole_row():
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)

    mask = torch.rand(9, 9) < 0.6
    mask[4] = False
    assert_matches(compiled(function), function, *operands(9, 6, 2), mask)
