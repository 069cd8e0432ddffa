"""Internal: the operators that are rewritten as others before Treadle sees a graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._ops import OpOverload

from treadle.torch import operators  # noqa: F401 (it fills the table)
from treadle.torch.random_decompositions import RANDOM
from treadle.torch.registry import OPERATORS, overloads

aten = torch.ops.aten

BEYOND_THE_CORE = (
    "_adaptive_avg_pool2d", "_batch_norm_no_update", "_batch_norm_with_update", "_batch_norm_with_update_functional",
    "_euclidean_dist", "_native_batch_norm_legit.*", "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training", "addmv", "batch_norm_backward", "cudnn_batch_norm",
    "cudnn_batch_norm_backward", "grid_sampler_2d", "native_batch_norm", "native_batch_norm_backward",
    "native_group_norm", "native_group_norm_backward", "native_layer_norm_backward", "_softmax", "_log_softmax",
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


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = dict(_core_aten_decompositions_post_autograd())
    table |= {each: decomposition_table[each] for name in BEYOND_THE_CORE for each in overloads(name)}
    # Fused attention is among Treadle's own operators, and must stay whole: PyTorch's decomposition of its forward pass
    # gives the backward operator something else than the logarithms that it expects, and so wrong gradients.
    table = {overload: function for overload, function in table.items() if overload not in OPERATORS}
    return table | RANDOM | {aten._safe_softmax.default: _safe_softmax}
