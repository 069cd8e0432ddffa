"""PyTorch's fused attention as plain expressions, which Treadle fuses in its own way, so that no scores are stored.

The forward operator also gives each row's `logsumexp`, from which the backward one makes the weights again.
"""

import math

from treadle import Tensor
from treadle.torch.operators.operands import widened
from treadle.torch.registry import Scalar, has_arguments, operator

FORWARD = "_scaled_dot_product_flash_attention_for_cpu"
BACKWARD = f"{FORWARD}_backward"


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """(batch, heads, ...) as (batch, key heads, the heads that share each, ...)."""
    return x.unflatten(1, (key.shape[1], x.shape[1] // key.shape[1]))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """With both factors as narrow as `b`, for a matrix unit, and wide sums."""
    return a.cast(b.dtype).matmul(b, b.dtype.arithmetic)


def _scale(query: Tensor, scale: Scalar | None) -> Scalar:
    if isinstance(scale, Tensor):
        return scale.to(query.device).cast(query.dtype.arithmetic)
    return max(int(query.shape[-1]), 1) ** -0.5 if scale is None else scale


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: Scalar | None) -> Tensor:
    scores: Tensor = _product(_grouped(query, key), _grouped(key, key).transpose(-1, -2)) * _scale(query, scale)
    if mask is not None:
        scores = scores + _grouped(widened(mask).expand((*query.shape[:-1], key.shape[-2])), key)
    if is_causal:
        rows, columns = (Tensor.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = (columns <= rows.unsqueeze(1)).where(scores, -math.inf)
    return scores


@operator(FORWARD, when=has_arguments(FORWARD, dropout_p=0), takes_changing_floats=True)
def attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, is_causal: bool = False, *,
    attn_mask: Tensor | None = None, scale: Scalar | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scores = _scores(query, key, is_causal, attn_mask, scale)
    peak = scores.max(-1, keepdim=True)
    if attn_mask is not None:  # A row that is masked throughout gives zeros.
        peak = (peak == -math.inf).where(0, peak)
    exponentials = (scores - peak).exp()
    total = exponentials.sum(-1, keepdim=True)
    if attn_mask is not None:
        total = (total == 0).where(1, total)
    result = _product(exponentials * total.reciprocal(), _grouped(value, key))
    return result.flatten(1, 2), (peak + total.log()).squeeze(-1).flatten(1, 2)


@operator(BACKWARD, when=has_arguments(BACKWARD, dropout_p=0), takes_changing_floats=True)
def attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, dropout: float,
    is_causal: bool, *, attn_mask: Tensor | None = None, scale: Scalar | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    weights = (_scores(query, key, is_causal, attn_mask, scale) - _grouped(logsumexp, key).unsqueeze(-1)).exp()
    means = _grouped((widened(gradient) * widened(output)).sum(-1, keepdim=True), key)
    gradient, factor = _grouped(gradient, key), _scale(query, scale)
    of_scores = weights * (_product(gradient, _grouped(value, key).transpose(-1, -2)) - means)
    of_query = _product(of_scores, _grouped(key, key)).flatten(1, 2) * factor
    of_key = _product(of_scores.transpose(-1, -2), _grouped(query, key)).sum(2) * factor
    return of_query, of_key, _product(weights.transpose(-1, -2), gradient).sum(2)
