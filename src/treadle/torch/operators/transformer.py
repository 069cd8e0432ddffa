"""The fused forms that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take for inference."""

import math

from treadle import Tensor
from treadle.torch.operators.norms import layer_norm
from treadle.torch.operators.products import product_with_bias
from treadle.torch.registry import operator

PADDING_MASK = 1
"""The kind of mask that has a row for each sequence, where others have one for each query."""


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return product_with_bias(bias, x, weight.T).cast(x.dtype)


@operator("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None, needs_weights: bool = True,
    averages_weights: bool = True, mask_kind: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    query, key, value = (
        _linear(*each).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for each in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = query.matmul(key.transpose(2, 3), query.dtype.arithmetic) * (width // heads) ** -0.5
    if mask is not None:  # Here PyTorch takes any float but 0 to hide its key.
        is_by_sequence = mask.ndim == 2 and mask_kind == PADDING_MASK
        scores = (mask[:, None, None] if is_by_sequence else mask).where(-math.inf, scores)
    weights = scores.softmax(-1)
    result = _linear((weights.cast(value.dtype) @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not needs_weights:
        return result, None
    return result, weights.mean(1) if averages_weights else weights


@operator("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    uses_gelu: bool, is_norm_first: bool, eps: float, first_scale: Tensor, first_shift: Tensor, second_scale: Tensor,
    second_shift: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_kind: int | None = None,
) -> Tensor:  # fmt: skip
    def attended(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def fed_forward(x: Tensor) -> Tensor:
        hidden = _linear(x, up_weight, up_bias)
        return _linear(hidden.gelu("none") if uses_gelu else hidden.relu(), down_weight, down_bias)

    def normalised(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return layer_norm(x, [width], scale, shift, eps)[0].cast(x.dtype)

    for block, norm in ((attended, (first_scale, first_shift)), (fed_forward, (second_scale, second_shift))):
        x = x + block(normalised(x, *norm)) if is_norm_first else normalised(x + block(x), *norm)
    return x
