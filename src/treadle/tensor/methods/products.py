"""Matrix products. Each is a sum of products over views, and not an op of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dimensions import (
    hints_in,
)
from treadle.ir.dtype import DType, DTypeLike, promote
from treadle.ir.ops import Op
from treadle.lazy.value import Value
from treadle.support.errors import ShapeError
from treadle.tensor.arguments import dtype_or
from treadle.tensor.autocast import Rounding
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    accumulator_type,
    broadcast_shape,
    broadcast_to,
    common_device,
    common_size,
    resized,
    result_type,
)

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


def _matrix_product(name: str, left: Value, right: Value, accumulator: DType) -> Value:
    shapes = left.shape, right.shape
    if not (left.shape and right.shape):
        raise ShapeError(
            f"{name} needs tensors of 1 or more axes, got {hints_in(left.shape)} @ {hints_in(right.shape)}."
        )
    common_device(name, (left, right))
    rounding = Rounding.of((left, right), accumulator)
    left, right = rounding.factor(left.cast(accumulator)), rounding.factor(right.cast(accumulator))
    if (rank := len(right.shape)) > 1:
        right = right.permute([*range(rank - 2), rank - 1, rank - 2])
    problem = name + " needs the inner sizes to match, got {} @ {}."
    inner = common_size(left.shape[-1], right.shape[-1], problem, *shapes)
    left, right = (resized(value, (*value.shape[:-1], inner)) for value in (left, right))
    if len(left.shape) > 1 and len(right.shape) > 1:
        batch = broadcast_shape(f"{name}, before the last two axes,", [left.shape[:-2], right.shape[:-2]])
        shape = (*batch, left.shape[-2], right.shape[-2], inner)
        left = left.reshape((*left.shape[:-1], 1, inner))
        right = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    else:
        shape = max(left.shape, right.shape, key=len)
    terms = broadcast_to(name, left, shape) * broadcast_to(name, right, shape)
    return rounding.sums(terms.reduce(Op.ADD, [len(shape) - 1]).reshape(shape[:-1]))


class Products(TensorBase):
    __slots__ = ()

    def _tensor_operand(self: Tensor, name: str, given: TensorLike) -> Value:
        operand = self._operand(name, given)
        if not isinstance(operand, Value):
            raise ShapeError(f"{name} needs a tensor, got the number {hints_in(operand)}.")
        return operand

    def _product(self: Tensor, name: str, left: Value, right: Value, dtype: DTypeLike | None) -> Tensor:
        result = dtype_or(promote(left.dtype, right.dtype), dtype)
        return self._of(_matrix_product(name, left, right, accumulator_type(result)).cast(result))

    def matmul(self: Tensor, x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
        """`self @ x`, by NumPy's rules. It is summed in 32 bits or more, and `dtype` is that of the result."""
        return self._product("matmul", self._value, self._tensor_operand("matmul", x), dtype)

    def dot(self: Tensor, w: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
        """The same as `matmul`."""
        return self._product("dot", self._value, self._tensor_operand("dot", w), dtype)

    def __matmul__(self: Tensor, x: TensorLike) -> Tensor:
        return self.matmul(x)

    def __rmatmul__(self: Tensor, x: TensorLike) -> Tensor:
        return self._product("matmul", self._tensor_operand("matmul", x), self._value, None)

    def __imatmul__(self: Tensor, x: TensorLike) -> Tensor:
        return self._assign("@=", self @ x)

    def linear(
        self: Tensor, weight: TensorLike, bias: TensorLike | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """`self @ weight + bias`, for a `weight` of shape (inputs, outputs). A vector `weight` scales each input."""
        value, weights = self._value, self._tensor_operand("linear", weight)
        biases = [] if bias is None else [self._tensor_operand("linear", bias)]
        result = dtype_or(result_type([value, weights, *biases]), dtype)
        wide = accumulator_type(result)
        if len(weights.shape) == 1:
            total = self._as(wide)._arithmetic("linear", Op.MUL, self._of(weights.cast(wide)))
        else:
            total = self._of(_matrix_product("linear", value, weights, wide))
        for each in biases:
            total = total._arithmetic("linear", Op.ADD, self._of(each.cast(wide)))
        return total._as(result)
