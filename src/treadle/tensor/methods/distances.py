"""Norms of vectors, and the distances that they give."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.dtype import DTypeLike, to_dtype
from treadle.ir.ops import Op
from treadle.support.errors import ArgumentError, DTypeError
from treadle.tensor.arguments import Axes, require_rank, to_axes
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import common_size, float_type, result_type

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class Distances(TensorBase):
    __slots__ = ()

    def _power_flat_at_zero(self: Tensor, exponent: float) -> Tensor:
        is_zero = self._equals(0)
        return is_zero.where(0 if exponent > 0 else math.inf, is_zero.where(1, self) ** exponent)

    def _norm(self: Tensor, name: str, p: float, axes: tuple[int, ...], keepdim: bool) -> Tensor:
        if p == 0:
            return self.bool()._as(self.dtype)._flat_in(self).sum(axes, keepdim)
        if p == 1:
            return self.abs().sum(axes, keepdim)
        if math.isinf(p):
            return self.abs()._extremum(name, Op.MAX if p > 0 else Op.MIN, axes, keepdim)
        # Neither a root nor a power below 1 has a finite gradient at 0.
        sizes = self if p == 2 else self.abs()
        powers = sizes._power_flat_at_zero(p) if p < 1 else sizes**p
        return powers.sum(axes, keepdim)._power_flat_at_zero(1 / p)

    def norm(
        self: Tensor, p: float | str | None = "fro", dim: Axes = None, keepdim: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Tensor:  # fmt: skip
        """The `p`-norm of the elements along `dim`, or of all. "fro" and None mean 2. Its gradient at 0 is 0.

        `p` may be infinite, and 0 counts the elements that are not zero. They are first cast to `dtype`, if given.
        """
        order = 2 if p is None or p == "fro" else p
        if isinstance(order, str):
            raise ArgumentError(f"norm needs p to be a number or 'fro', got {p!r}. linalg.norm has those of matrices.")
        values = self.abs() if self.dtype.is_complex else self
        result = float_type(values.dtype) if dtype is None else to_dtype(dtype)
        if not result.is_float:
            raise DTypeError(f"norm needs a float dtype, got {result}.")
        axes = to_axes("norm", dim, self.ndim)
        return values._as(result)._as(result.arithmetic)._norm("norm", order, axes, keepdim)._as(result)

    def cdist(self: Tensor, x2: TensorLike, p: float = 2.0) -> Tensor:
        """The `p`-norm distance from each row of this tensor to each row of `x2`. Leading axes broadcast.

        It sums the differences themselves, so close rows lose no accuracy.
        """
        other = self._of(self._tensor_operand("cdist", x2))
        for each in (self, other):
            require_rank("cdist", each._shape, 2)
        if not p >= 0:
            raise ArgumentError(f"cdist needs a p of 0 or more, got {p}.")
        problem = "cdist needs rows of one length, got shapes {} and {}."
        length = common_size(self._shape[-1], other._shape[-1], problem, self._shape, other._shape)
        dtype = float_type(result_type([self._value, other._value]))
        _, (first, second) = self.unsqueeze(-2)._with_floats("cdist", other.unsqueeze(-3))
        differences = first - second
        if p == 0 or length == 0:  # Unlike `norm`, this count is NaN if a difference is.
            return differences.abs().ceil().minimum(1).sum(-1)._as(dtype)
        return differences._norm("cdist", p, (first.ndim - 1,), keepdim=False)._as(dtype)
