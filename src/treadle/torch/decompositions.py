"""Internal: the operators that are rewritten as others before Treadle sees a graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._ops import OpOverload

from treadle.torch import operators  # noqa: F401 (it fills the table)
from treadle.torch.bag_decompositions import BAGS
from treadle.torch.crossing import span
from treadle.torch.list_decompositions import ON_LISTS
from treadle.torch.random_decompositions import RANDOM
from treadle.torch.registry import OPERATORS, overloads

aten = torch.ops.aten

BEYOND_THE_CORE = (
    "_addmm_activation", "_batch_norm_no_update", "_batch_norm_with_update", "_batch_norm_with_update_functional",
    "_euclidean_dist", "_log_softmax", "_native_batch_norm_legit", "_native_batch_norm_legit.no_stats",
    "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training", "_softmax",
    "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "as_strided_copy",
    "batch_norm_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward", "dist", "is_same_size", "narrow_copy",
    "native_batch_norm", "native_batch_norm_backward", "native_group_norm", "native_group_norm_backward",
    "native_layer_norm_backward", "permute_copy", "rrelu_with_noise_backward", "tril_indices", "triu_indices",
    "unbind_copy.int", "upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest1d", "upsample_nearest2d",
    "upsample_nearest3d", "upsample_trilinear3d", "view_copy.*",
)  # fmt: skip
"""PyTorch has decompositions of these, and leaves them out of its core table.

Once softmax is in parts, a backward pass can save its rows' statistics and nothing wider.
"""


def _safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A row that is masked throughout gives zeros. PyTorch's own form takes another pass over the row to find those."""
    result = dtype or x.dtype
    if x.numel() == 0:
        return x.to(result).clone()
    scores = x.to(result).to(torch.promote_types(result, torch.float32))
    peak = scores.amax(dim, keepdim=True)
    weights = (scores - torch.where(peak == -math.inf, 0, peak)).exp()
    total = weights.sum(dim, keepdim=True)
    return (weights / torch.where(total == 0, 1, total)).to(result).contiguous()


def _as_strided_scatter(
    x: torch.Tensor, source: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> torch.Tensor:
    """The strides and the offset count in the memory of `x`, which is copied from its start."""
    if source.numel() == 0:
        return x.clone()
    offset = x.storage_offset() if offset is None else offset
    places = torch.full((), offset, device=x.device)
    for count, step in zip(size, stride):
        places = places.unsqueeze(-1) + torch.arange(count, device=x.device) * step
    length = torch.sym_max(offset + span(size, stride), x.storage_offset() + span(x.shape, x.stride()))
    memory = x.as_strided([length], [1], 0).index_put([places.flatten()], source.flatten().to(x.dtype))
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def _of_the_transpose(overload: OpOverload, matrix: torch.Tensor) -> Any:
    """The gradient of a determinant expects the LU factors of the transpose, if the matrix is contiguous."""
    is_transposed = matrix.is_contiguous() and not matrix.mT.is_contiguous() and not matrix.is_complex()
    return overload(matrix.mT) if is_transposed else NotImplemented


def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """For integers, eager mode truncates both ends first. PyTorch's own form does so only if neither is a tensor."""
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (each.long() if isinstance(each, torch.Tensor) else int(each) for each in (start, end))
    return decomposition_table[aten.linspace.default](start, end, steps, dtype=dtype, **options)


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = dict(_core_aten_decompositions_post_autograd())
    table |= {each: decomposition_table[each] for name in BEYOND_THE_CORE for each in overloads(name)}
    # Fused attention is among Treadle's own operators, and must stay whole: PyTorch's decomposition of its forward pass
    # gives the backward operator something else than the logarithms that it expects, and so wrong gradients.
    table = {overload: function for overload, function in table.items() if overload not in OPERATORS}
    table[aten._safe_softmax.default] = _safe_softmax
    table[aten.as_strided_scatter.default] = _as_strided_scatter
    for overload in (aten._linalg_det.default, aten._linalg_slogdet.default):
        table[overload] = functools.partial(_of_the_transpose, overload)
    table |= dict.fromkeys(overloads("linspace.*"), _linspace)
    return table | RANDOM | ON_LISTS | BAGS
