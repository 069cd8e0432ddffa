"""Attention, written as two matrix products and a softmax."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.dimensions import (
    are_equal,
    hint_of,
    resolved,
)
from treadle.ir.dtype import dtypes
from treadle.ir.index import Index
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import as_number, require_rank
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import (
    broadcast_to,
    common_size,
    float_type,
    result_type,
)

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class Attention(TensorBase):
    __slots__ = ()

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

    def _over_root_of(self: Tensor, width: Index) -> Tensor:
        """These scores, divided by the square root of `width`. A width of 0 counts as 1."""
        if isinstance(width, int):
            return self * float(max(width, 1) ** -0.5)
        return self * self.full((), width, self.dtype, self._device).maximum(1).rsqrt()

    def _attention_weights(self: Tensor, name: str, mask: Tensor | None, is_causal: bool, groups: int) -> Tensor:
        """The softmax of these scores. With several `groups` the heads take two axes here, but one in the mask."""
        if mask is not None:
            by_head = self.flatten(-4, -3)._shape if groups > 1 else self._shape
            whole = broadcast_to(f"the mask of {name}", mask._value, by_head)
            return self._masked_softmax(self._of(whole.reshape(self._shape)))
        if is_causal:
            rows, columns = (self.arange(size, device=self._device) for size in self._shape[-2:])
            return (columns <= rows.unsqueeze(1)).where(self, -math.inf).softmax()
        return self.softmax()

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
        weights = scores._over_root_of(resolved(width))._attention_weights(name, attn_mask, is_causal, groups)
        if dropout_p:
            weights = weights.dropout(dropout_p)
        # Weights in the values' own type let a tensor core take the product.
        result = self._product(name, weights._value.cast(dtype), value._value, dtype)
        return self._of(result.flatten(-4, -3)._value) if groups > 1 else result
