"""Factorisations of the last two axes. They work in float64, and repeat one step so as to compile few kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle.ir.dimensions import (
    is_empty,
)
from treadle.ir.dtype import dtypes
from treadle.ir.node import Type
from treadle.ir.ops import Op
from treadle.lazy.cell import active_trace
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, GradientError
from treadle.support.memory import Buffer
from treadle.tensor.arguments import require_rank
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import float_type

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

NEGLIGIBLE = 1e-280
"""A square below this, beside values scaled to 1, is close enough to underflow to have lost its precision."""
EPSILON = 2.0**-52


class _DerivativeLimit:
    """A call that is never run. Its result, `zero`, raises when it is differentiated more than `orders` times."""

    def __init__(self, device: str, orders: int) -> None:
        self.types: list[Type] = [((), dtypes.float64, device)]
        self.orders = orders

    def zero(self, source: Value) -> Value:
        (value,) = Value.call_results(Op.CUSTOM, [source], self)
        # The result keeps its source even if that is untracked, since the point is that a gradient meets this call.
        value.buffer = Buffer.of(np.zeros(()), value.dtype.numpy)
        return value

    def adjoint(self, call: Value, gradients: Sequence[Value | None]) -> list[Value]:
        if not self.orders:
            raise GradientError("svd can be differentiated twice, and this is a third derivative.")
        (source,) = call.sources
        return [_DerivativeLimit(source.device, self.orders - 1).zero(source).expand(source.shape)]


class LinearAlgebra(TensorBase):
    __slots__ = ()

    def _mirrored(self: Tensor) -> Tensor:
        return self.transpose(-1, -2)

    def _identities(self: Tensor, rows: int, columns: int) -> Tensor:
        identities = self.eye(rows, columns, self.dtype, self._device).expand(*self._shape[:-2], rows, columns)
        # The identities are the factors of an empty matrix, which gets its gradient through this sum of nothing.
        return identities + self.sum() if is_empty(self._shape) else identities

    def _scale(self: Tensor, *axes: int) -> Tensor:
        """What to divide by so that squares neither overflow nor underflow."""
        peak = self.abs()._peak(tuple(self.ndim + axis for axis in axes))
        return (peak > 0).where(peak, 1).contiguous()

    def _reflected(self: Tensor, normal: Tensor) -> Tensor:
        """The columns reflected in the plane whose normal, of length sqrt(2), is given."""
        return self - normal * (normal * self).sum(-2, keepdim=True).contiguous()

    def _householder(self: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The first `width` columns of Q and rows of R, with LAPACK's signs."""
        rows, columns = map(int, self._shape[-2:])
        scale, row = self._scale(-2), self._places(self.ndim - 2)
        upper, steps = (self / scale).contiguous(), []
        for number in range(min(rows, columns)):
            step = row._as_data(number)
            column = (row >= step).where(upper._at(self.ndim - 1, step.reshape([1] * self.ndim)), 0).contiguous()
            head = (row == step).where(column, 0).sum(-2, keepdim=True).contiguous()
            tail = (row > step).where(column.square(), 0).sum(-2, keepdim=True).contiguous()
            is_live = ~(head.square() + tail < NEGLIGIBLE)
            length = is_live.where(head.square() + tail, 1).sqrt()
            length = (head < 0).where(-length, length)
            normal = is_live.where((row == step).where(head + length, column), 0) * (length * (head + length)).rsqrt()
            # LAPACK leaves a finished column alone. Reflecting it and flipping it back keeps the gradient too.
            signs = (is_live & tail._equals(0) & (row == step)).where(-1, 1)
            normal, signs = normal.contiguous(), signs._as(self.dtype).contiguous()
            steps.append((normal, signs))
            upper = (upper._reflected(normal) * signs).contiguous()
        basis = self._identities(rows, width).contiguous()
        for normal, signs in reversed(steps):
            basis = (basis * signs)._reflected(normal).contiguous()
        return basis, (upper * scale)[..., :width, :].triu()

    def qr(self: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
        """`Q` with orthonormal columns and upper triangular `R`, whose product is this matrix.

        `Q` has as many columns as the shorter side, or is square if `mode` is "complete".
        """
        require_rank("qr", self._shape, 2)
        if mode not in ("reduced", "complete"):
            raise ArgumentError(f"qr needs a mode of 'reduced' or 'complete', got {mode!r}.")
        rows, columns = map(int, self._shape[-2:])
        basis, upper = self.double()._householder(rows if mode == "complete" else min(rows, columns))
        return basis.cast(float_type(self.dtype)), upper.cast(float_type(self.dtype))

    def _rotated(self: Tensor, length: int, seats: Tensor) -> Tensor:
        """Rotates each row of the first half with its partner in the second, and moves all on to their next seats.

        The rotation makes the first `length` elements of the two orthogonal.
        """
        upper, lower = self.chunk(2, -2)
        first, second = upper[..., :length], lower[..., :length]
        own, other, shared = (
            (left * right).sum(-1, keepdim=True).contiguous()
            for left, right in ((first, first), (second, second), (first, second))
        )
        ratio = (other - own) / (2 * shared)
        tangent = (ratio < 0).where(-1, 1) / (ratio.abs() + (1 + ratio.square()).sqrt())
        is_skew = (shared.square() > own * other * (length * EPSILON**2)) & (own.minimum(other) > EPSILON**2 / length)
        tangent = is_skew.where(tangent, 0).contiguous()
        cosine = (1 + tangent.square()).rsqrt()
        turned = ((upper - lower * tangent) * cosine).cat((lower + upper * tangent) * cosine, dim=-2)
        return turned.contiguous()._at(self.ndim - 2, seats).contiguous()

    def _jacobi(self: Tensor) -> Tensor:
        """An orthogonal V such that `self @ V` has orthogonal columns, by one-sided Jacobi rotations."""
        rows, columns = map(int, self._shape[-2:])
        work = self._mirrored().cat(self._identities(columns, columns), dim=-1).pad((0, 0, 0, columns % 2)).contiguous()
        # A round-robin tournament: seat 0 stays, the rest move round, and after one sweep all are back.
        half = (columns + 1) // 2
        ring = [*range(1, half), *reversed(range(half, 2 * half))]
        moves = {0: 0} | dict(zip(ring, ring[-1:] + ring))
        seats = type(self)([moves[seat] for seat in range(2 * half)], self._device)
        seats = seats.reshape(*[1] * (self.ndim - 2), -1, 1)
        most_sweeps = 8 + 3 * columns.bit_length() if columns > 1 else 0
        for _ in range(most_sweeps):
            before = work.realize()
            for _ in ring:
                work = work._rotated(rows, seats).realize()  # So one step is planned, and not thousands.
            if active_trace.get() is None and not ((work - before).abs() > 0).any():
                break  # Further sweeps would change nothing, so a trace that runs them all gets the same result.
        return work[..., :columns, rows:]._mirrored()

    def _svd_change(self: Tensor, left: Tensor, values: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How U, S and V change, to first order, when their matrix changes by this tensor."""
        moved = self @ right
        inner, across, down = left._mirrored() @ moved, values.unsqueeze(-2), values.unsqueeze(-1)

        def inverse(gaps: Tensor) -> Tensor:
            is_tied = gaps.abs() < EPSILON**2
            return is_tied.where(0, 1 / is_tied.where(1, gaps))

        gaps = inverse(across.square() - down.square())
        turn_left = gaps * (inner * across + inner._mirrored() * down)
        turn_right = gaps * (inner * down + inner._mirrored() * across)
        outside = (moved - left @ inner) * inverse(across)
        return left @ turn_left + outside, inner.diagonal(0, -2, -1), right @ turn_right

    def _tall_svd(self: Tensor, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = map(int, self._shape[-2:])
        scale = self._scale(-2, -1)
        matrix = self / scale
        fixed = matrix.detach().contiguous()
        right = fixed._jacobi()
        values, order = (fixed @ right).square().sum(-2).sqrt().sort(descending=True)
        right = right._at(self.ndim - 1, order.unsqueeze(-2)).contiguous()
        # Unlike dividing by the singular values, this also finds the columns for those that are 0.
        basis, upper = (fixed @ right)._householder(rows if full_matrices else columns)
        left = basis[..., :columns] * (upper.diagonal(0, -2, -1) < 0).where(-1, 1).unsqueeze(-2)
        # `change` is 0, but carries the gradient. The midpoint rule makes the second derivative exact too.
        factors, change = (left, values, right), matrix - fixed
        # A third derivative would be wrong, so it raises. A replay keeps only arithmetic; there the power makes it NaN.
        change = change + self._of(_DerivativeLimit(self._device, 2).zero(self._value)) + change.abs() ** 2.5
        halfway = [each + step / 2 for each, step in zip(factors, change._svd_change(*factors))]
        left, values, right = (each + step for each, step in zip(factors, change._svd_change(*halfway)))
        return left.cat(basis[..., columns:], dim=-1), values * scale.squeeze(-1), right

    def svd(self: Tensor, full_matrices: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """`U`, the descending singular values `S`, and `Vh`, such that `U @ diag(S) @ Vh` is this matrix.

        `U` and `Vh` are square with `full_matrices`. The signs of their vectors are arbitrary. Outside jit, most of
        the work is done at once. It can be differentiated twice; a third time raises.
        """
        require_rank("svd", self._shape, 2)
        rows, columns = map(int, self._shape[-2:])
        dtype, matrix = float_type(self.dtype), self._as(dtypes.float64)
        if is_empty(self._shape):
            left = matrix._identities(rows, rows if full_matrices else min(rows, columns))
            right = matrix._identities(columns, columns if full_matrices else min(rows, columns))
            values = matrix.diagonal(0, -2, -1)
        elif rows >= columns:
            left, values, right = matrix._tall_svd(full_matrices)
        else:
            right, values, left = matrix._mirrored()._tall_svd(full_matrices)
        return left.cast(dtype), values.cast(dtype), right._mirrored().cast(dtype)
