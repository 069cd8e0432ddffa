"""Norms of vectors and of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.ir.dimensions import hints_in
from treadle.ir.dtype import DTypeLike
from treadle.linalg.operands import on_floats, require_choice
from treadle.linalg.spectral import svd
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import to_axis
from treadle.tensor.tensor import Tensor


def _matrix_norm(x: Tensor, order: float | str) -> Tensor:
    """The norm of the last two axes."""
    require_choice("norm", "a matrix's ord", order, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if order == "fro":
        return x.norm(2, (-2, -1))
    if order in ("nuc", 2, -2):
        sizes = svd(x, full_matrices=False).S
    elif order in (1, -1):
        sizes = x.abs().sum(-2)
    else:
        sizes = x.abs().sum(-1)
    if isinstance(order, str):
        return sizes.sum(-1)
    if order < 0:
        return sizes.min(-1)
    return sizes.max(-1) if sizes.shape[-1] else sizes.sum(-1)


@on_floats("A")
def _norm(A: Tensor, order: float | str | None, dim: int | Sequence[int] | None, keepdim: bool) -> Tensor:
    if dim is None and order is None:
        return A.norm(2, None, keepdim)
    if dim is None:
        dim = range(A.ndim)
    given = dim if isinstance(dim, Sequence) else [dim]
    axes = [to_axis("norm", each, A.ndim) for each in given]
    if len(axes) not in (1, 2) or len(set(axes)) < len(axes):
        raise ShapeError(f"norm needs one axis or two different ones, got {axes} of shape {hints_in(A._shape)}.")
    if len(axes) == 1:
        if isinstance(order, str):
            raise ArgumentError(f"norm needs two axes for ord={order!r}, got one.")
        return A.norm(2 if order is None else order, axes[0], keepdim)
    others = [axis for axis in range(A.ndim) if axis not in axes]
    result = _matrix_norm(A.permute(*others, *axes), "fro" if order is None else order)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(A.shape)]) if keepdim else result


def norm(
    A: Tensor, ord: float | str | None = None, dim: int | Sequence[int] | None = None, keepdim: bool = False, *,
    dtype: DTypeLike | None = None,
) -> Tensor:  # fmt: skip
    """A vector's norm along one axis, or a matrix's along two. With neither `ord` nor `dim`, that of all elements.

    A vector's `ord` is any number. A matrix's is "fro", "nuc", or 1, 2 or infinity with either sign.
    """
    return _norm(A if dtype is None else A.cast(dtype), ord, dim, keepdim)
