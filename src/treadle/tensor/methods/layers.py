"""Matrix products, and the layers made of them. All are sums of products over views; none is an op of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from treadle.ir.dimensions import (
    are_equal,
    are_same_shape,
    hint_of,
    hints_in,
    resolved,
)
from treadle.ir.dtype import DType, DTypeLike, dtypes, promote
from treadle.ir.index import Shape
from treadle.ir.ops import Op
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.support.settings import settings
from treadle.tensor.arguments import Axes, as_number, dtype_or, require_rank, to_axes
from treadle.tensor.autocast import Rounding
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    accumulator_type,
    broadcast_shape,
    broadcast_to,
    common_device,
    common_size,
    float_type,
    resized,
    result_type,
)
from treadle.tensor.precision import in_float32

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


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if not are_equal(size, 1))


class Layers(TensorBase):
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

    def sequential(self: Tensor, ll: Iterable[Callable[[Any], Any]]) -> Any:
        """The result of applying each function in `ll` to the result of the one before."""
        result = self
        for function in ll:
            result = function(result)
        return result

    @in_float32
    def layernorm(self: Tensor, axis: Axes = -1, eps: float = 1e-05) -> Tensor:
        """The values shifted and scaled to mean 0 and variance 1 along `axis`."""
        axes = to_axes("layernorm", axis, self.ndim)
        centred = self - self.mean(axes, keepdim=True)
        return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()

    @in_float32
    def batchnorm(
        self: Tensor,
        weight: TensorLike | None,
        bias: TensorLike | None,
        mean: TensorLike,
        invstd: TensorLike,
        axis: Axes = 1,
    ) -> Tensor:
        """`(self - mean) * invstd * weight + bias`, where each of those has an entry for every place along `axis`."""
        axes = to_axes("batchnorm", axis, self.ndim)
        shape = tuple(size if each in axes else 1 for each, size in enumerate(self._shape))

        def per_channel(name: str, given: TensorLike) -> Tensor:
            value = self._tensor_operand("batchnorm", given)
            vector = self._of(value.cast(self.dtype))
            if not are_same_shape(_without_ones(value.shape), _without_ones(shape)):
                raise ShapeError(f"batchnorm needs {name} to match axes {axes} of {self.shape}, got {vector.shape}.")
            return vector.reshape(shape)

        scale = per_channel("invstd", invstd)
        if weight is not None:
            scale = scale * per_channel("weight", weight)
        result = (self - per_channel("mean", mean)) * scale
        return result if bias is None else result + per_channel("bias", bias)

    @in_float32
    def normalize(self: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
        """The values divided by their `p`-norm along `dim`, or by `eps` if that is greater."""
        return self / self._norm("normalize", p, to_axes("normalize", dim, self.ndim), keepdim=True).clamp(eps)

    def dropout(self: Tensor, p: float = 0.5) -> Tensor:
        """In training mode, each value zeroed with probability `p`, and the rest scaled to keep the mean."""
        if not 0 <= p <= 1:
            raise ArgumentError(f"dropout needs a probability from 0 to 1, got {p}.")
        if p == 0 or not settings().TRAINING:
            return self.clone()
        is_kept = self.rand(self._shape, device=self._device) >= p
        return is_kept.where(self * (1 / (1 - p) if p < 1 else 0.0), 0)

    def _masked_softmax(self: Tensor, mask: Tensor) -> Tensor:
        """Softmax along the last axis, where a row that is masked throughout gets weights of 0, not NaN."""
        scores = mask.where(self, -math.inf) if mask.dtype is dtypes.bool else self + mask._as(self.dtype)
        peak = scores._peak((self.ndim - 1,))
        weights = (scores - peak._equals(-math.inf).where(0, peak)).exp()
        total = weights.sum(-1, keepdim=True)
        return weights._scaled_by(total._equals(0).where(1, total))

    def _query_groups(self: Tensor, name: str, key: Tensor, value: Tensor) -> int:
        """How many query heads share each head of the keys and values."""
        for tensor in (self, key, value):
            require_rank(f"{name} with enable_gqa", tensor._shape, 3)
        heads, shared, value_heads = (as_number(tensor._shape[-3]) for tensor in (self, key, value))
        groups = int(hint_of(heads) // max(int(hint_of(shared)), 1))
        if not are_equal(shared, value_heads) or are_equal(shared, 0) or not are_equal(heads, groups * shared):
            raise ShapeError(
                f"{name} needs as many key heads as value heads, and a multiple of that many query heads, "
                f"got {hint_of(shared)}, {hint_of(value_heads)} and {hint_of(heads)}."
            )
        return groups

    def scaled_dot_product_attention(
        self: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        """`softmax(self @ key.T / sqrt(width)) @ value`. A bool mask keeps where it is true; a float one is added."""
        name, query = "scaled_dot_product_attention", self
        sources = [self._tensor_operand(name, tensor) for tensor in (query, key, value)]
        shapes = [source.shape for source in sources]
        for shape in shapes:
            require_rank(name, shape, 2)
        problem = name + " needs query (..., L, E), key (..., S, E) and value (..., S, V), got {}, {} and {}."
        width = common_size(shapes[0][-1], shapes[1][-1], problem, *shapes)
        common_size(shapes[1][-2], shapes[2][-2], problem, *shapes)
        if attn_mask is not None and is_causal:
            raise ArgumentError(f"{name} takes attn_mask or is_causal, not both.")
        if attn_mask is not None and attn_mask.dtype.is_integer:
            raise DTypeError(f"{name} needs a mask of bools or floats, got {attn_mask.dtype}.")
        dtype = float_type(result_type(sources))
        groups = self._query_groups(name, key, value) if enable_gqa else 1
        if groups > 1:
            query, key, value = query.unflatten(-3, (-1, groups)), key.unsqueeze(-3), value.unsqueeze(-3)
        scores = self._product(name, query._value, key.transpose(-1, -2)._value, dtype.arithmetic)
        if isinstance(width := resolved(width), int):
            scores = scores * max(width, 1) ** -0.5
        else:
            scores = scores * self.full((), width, scores.dtype, self._device).maximum(1).rsqrt()
        if attn_mask is not None:
            by_head = scores.flatten(-4, -3)._shape if groups > 1 else scores._shape
            mask = broadcast_to(f"the mask of {name}", attn_mask._value, by_head)
            weights = scores._masked_softmax(self._of(mask.reshape(scores._shape)))
        elif is_causal:
            rows, columns = (self.arange(size, device=self._device) for size in scores._shape[-2:])
            weights = (columns <= rows.unsqueeze(1)).where(scores, -math.inf).softmax()
        else:
            weights = scores.softmax()
        if dropout_p:
            weights = weights.dropout(dropout_p)
        # Weights in the values' own type let a tensor core take the product.
        result = self._product(name, weights._value.cast(dtype), value._value, dtype)
        return self._of(result.flatten(-4, -3)._value) if groups > 1 else result
