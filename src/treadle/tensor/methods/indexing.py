"""Reading and writing chosen elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir.dimensions import (
    are_same_shape,
    hints_in,
)
from treadle.ir.dtype import dtypes, index_dtype, promote
from treadle.ir.index import Index, Shape, high, product
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Scattering
from treadle.ir.sharding import moved
from treadle.lazy.cell import active_trace
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import DTypeError, ShapeError
from treadle.support.memory import Array
from treadle.tensor.arguments import require_rank, to_axis, to_index, to_size
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.data import value_from_data
from treadle.tensor.operands import (
    Operand,
    aligned,
    along,
    common_device,
    common_size,
    conformed,
    resized,
    scalar_value,
    with_rank,
)
from treadle.tensor.subscripts import Selection, SubscriptError, checked_positions, checked_unsigned, is_mask, select

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


def _without_leading_ones(operand: Operand, rank: int) -> Operand:
    """NumPy lets what is assigned have more axes than its target, if the extra ones have size 1."""
    if not isinstance(operand, Value) or (extra := len(operand.shape) - rank) <= 0:
        return operand
    if are_same_shape(operand.shape[:extra], (1,) * extra):
        return resized(operand, with_rank(operand.shape[extra:], rank + extra)).reshape(operand.shape[extra:])
    return operand


class Indexing(TensorBase):
    __slots__ = ()

    def _basic_view(self: Tensor, selection: Selection) -> Tensor:
        view = self._sliced(selection.spans)
        return view if selection.shape == [span.size for span in selection.spans] else view._reshaped(selection.shape)

    def _mask_positions(self: Tensor, mask: Value) -> list[Value]:
        """Positions along each axis of a traced mask. Those axes are merged next, so the last can count for all."""
        places = self._of(mask)._true_places("indexing", None).maximum(0)._value.cast(dtypes.int64)
        places = moved(places, self._device)
        return [places.filled(0)] * (len(mask.shape) - 1) + [places]

    def _positions_by_axis(self: Tensor, selection: Selection) -> dict[int, Value]:
        """Plain code reads a mask on the host, because the number of elements that the mask chooses is a size."""
        base = self._value
        positions: dict[int, Value] = {}

        def checked(axis: int, indices: Value | Array) -> Value:
            return checked_positions(indices, base.shape[axis], base.device)

        for axis, array in selection.arrays.items():
            if is_mask(array) and isinstance(array, TensorBase) and active_trace.get() is not None:
                positions.update(enumerate(self._mask_positions(array._value), axis))
            elif is_mask(array):
                for own, indices in enumerate(np.nonzero(np.atleast_1d(np.asarray(array))), axis):
                    positions[own] = checked(own, indices)
            elif isinstance(array, TensorBase):
                common_device("indexing", (base, array._value))
                positions[axis] = checked(axis, array._value)
            else:
                positions[axis] = checked(axis, array)
        return positions

    def _linearised(self: Tensor, selection: Selection) -> tuple[Tensor, Value, Shape]:
        """A view with the indexed axes merged at `selection.place`, positions along it, and the result's shape."""
        value, place = self._value, selection.place
        chosen = self._positions_by_axis(selection)
        try:
            flat, *later = aligned("indexing", list(chosen.values()), dtypes.int64)
        except ShapeError as error:
            raise SubscriptError(str(error)) from None
        sizes = [value.shape[axis] for axis in chosen]
        for positions, size in zip(later, sizes[1:]):
            flat = flat * scalar_value(size, flat.shape, flat.dtype, flat.device) + positions
        others = [axis for axis in range(len(value.shape)) if axis not in chosen]
        other_sizes = [value.shape[axis] for axis in others]
        before, after = other_sizes[:place], other_sizes[place:]
        order = [*others[:place], *chosen, *others[place:]]
        view = self if order == sorted(order) else self.permute(order)
        if later:
            view = view._reshaped([*before, product(sizes), *after])
        return view, along(flat, place, len(others) + 1), (*before, *flat.shape, *after)

    def __getitem__(self: Tensor, indices: Any) -> Tensor:
        """PyTorch's indexing. Integers, slices, None and `...` give a view; tensors, lists and masks give a value."""
        selection = select(indices, self._shape)
        view = self._basic_view(selection)
        if not selection.arrays:
            return view
        merged, positions, shape = view._linearised(selection)
        return self._of(merged._value.apply(Op.GATHER, positions, arg=selection.place).reshape(shape))

    def __setitem__(self: Tensor, indices: Any, value: TensorLike) -> None:
        """Writes `value`, cast and broadcast, to what `self[indices]` reads. The last of equal positions wins."""
        selection = select(indices, self._shape)
        view = self._basic_view(selection)
        if not selection.arrays and view._is_same_view(value):
            return  # `t[i] += v` has already written through the view, and now hands it back.
        name, source = "index assignment", view._value
        is_list = isinstance(value, list | tuple)
        operand = value_from_data(value, source.dtype, source.device) if is_list else self._operand(name, value)
        if not selection.arrays:
            return view._write(conformed(name, _without_leading_ones(operand, len(source.shape)), source))
        (axis, array), *others = selection.arrays.items()
        is_uniform = not isinstance(operand, Value) or operand.shape in ((), (1,))
        if is_uniform and not others and is_mask(array) and array.ndim:
            # One value under one mask needs no count of the elements, so this also works in a loop or a vmap.
            mask = self._as_value(array)
            mask = mask.reshape(mask.shape + (1,) * (len(source.shape) - axis - array.ndim))
            mask = conformed(name, mask, source.filled(False, dtypes.bool))
            return view._write(mask.where(conformed(name, operand, source), source))
        merged, positions, shape = view._linearised(selection)
        base, place = merged._value, selection.place
        like = scalar_value(0, shape, base.dtype, base.device)
        values = conformed(name, _without_leading_ones(operand, len(shape)), like)
        values = values.reshape(with_size(base.shape, place, positions.shape[place]))
        return merged._write(base.apply(Op.SCATTER, positions, values, arg=Scattering(None, place)))

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        if not self._shape:
            raise TypeError("a 0-d tensor cannot be iterated over.")
        return (self[row] for row in range(len(self)))

    def __contains__(self: Tensor, value: TensorLike) -> bool:
        return bool((self == value).any())

    def _with_mask(self: Tensor, name: str, mask: TensorLike) -> tuple[Value, Value]:
        """This tensor's value and that of `mask`, broadcast together."""
        condition = self._operand(name, mask)
        if not isinstance(condition, Value) or condition.dtype is not dtypes.bool:
            raise DTypeError(f"{name} needs a mask of bools, got {mask!r:.60}.")
        (value,) = aligned(name, [self._value], self.dtype, beside=[condition])
        return value, conformed(name, condition, value.filled(False, dtypes.bool))

    def _as_value(self: Tensor, given: TensorLike) -> Value:
        """The value of a tensor; or data, with its own dtype, on this tensor's device."""
        return given._value if isinstance(given, TensorBase) else value_from_data(given, None, self._device)

    def _require_integers(self: Tensor, name: str, indices: TensorLike) -> Value:
        value = self._as_value(indices)
        if not value.dtype.is_integer:
            raise DTypeError(f"{name} needs integer indices, got {value.dtype}.")
        return value

    def _index_vector(self: Tensor, name: str, index: TensorLike) -> Value:
        """Integers on this tensor's device, along at most one axis."""
        indices = self._require_integers(name, index)
        common_device(name, (self._value, indices))
        if len(indices.shape) > 1:
            raise ShapeError(f"{name} needs a vector as its index, got shape {hints_in(indices.shape)}.")
        return indices

    def _places(self: Tensor, axis: int) -> Tensor:
        """0, 1, 2, ... along `axis`, in a dtype that holds four times its size."""
        size = self._shape[axis]
        return self._of(along(Value.iota(size, index_dtype(4 * size), self._device), axis, self.ndim))

    def _at(self: Tensor, axis: int, positions: Tensor) -> Tensor:
        """`gather`, for positions that are known to be in range."""
        return self._of(self._value.apply(Op.GATHER, positions._value.cast(dtypes.int64), arg=axis))

    def gather(self: Tensor, dim: int, index: TensorLike) -> Tensor:
        """For each element of `index`, the element at that position along `dim`, and at its own along other axes."""
        value, indices = self._value, self._require_integers("gather", index)
        common_device("gather", (value, indices))
        axis, own, wanted = to_axis("gather", dim, len(value.shape)), value.shape or (1,), indices.shape or (1,)
        problem = (
            f"gather needs an index of the tensor's rank, and no larger except along axis {axis}, got {{}} for {{}}."
        )
        if len(own) != len(wanted):
            raise ShapeError(problem.format(hints_in(indices.shape), self.shape))
        needed = with_size(wanted, axis, own[axis])
        for size, used in zip(own, needed):
            require(size - used, lambda at: ShapeError(problem.format(tuple(map(at, wanted)), tuple(map(at, own)))))
        positions = checked_positions(indices.reshape(wanted), own[axis], value.device)
        gathered = resized(value.reshape(own), needed).apply(Op.GATHER, positions, arg=axis)
        return self._of(gathered.reshape(indices.shape))

    def index_select(self: Tensor, dim: int, index: TensorLike) -> Tensor:
        """The slices along `dim` at the positions in the vector `index`."""
        name, own = "index_select", self._shape or (1,)
        indices, axis = self._index_vector(name, index), to_axis(name, dim, self.ndim)
        positions = checked_positions(along(indices, axis, len(own)), own[axis], self._device)
        if self._shape:
            return self._at(axis, self._of(positions))
        common_size(positions.shape[0], 1, name + " of a 0-d tensor needs one index, got shape {}.", indices.shape)
        return self.flatten()._at(0, self._of(positions)).reshape(())

    def masked_fill(self: Tensor, mask: TensorLike, value: TensorLike) -> Tensor:
        """`value`, cast to this tensor's dtype, where `mask` is true, and this tensor elsewhere."""
        source, condition = self._with_mask("masked_fill", mask)
        return self._of(condition.where(conformed("masked_fill", self._operand("masked_fill", value), source), source))

    def one_hot(self: Tensor, num_classes: Index) -> Tensor:
        """A new last axis of `num_classes` int32 zeros, with a 1 at each of these indices."""
        value = self._require_integers("one_hot", self)
        count = to_size("one_hot", num_classes)
        classes = checked_unsigned(value, count).reshape((*value.shape, 1))
        return (self._of(classes) == self._of(Value.iota(count, dtypes.int64, value.device)))._as(dtypes.default_int)

    def _triangle(self: Tensor, name: str, diagonal: Index, is_upper: bool) -> Tensor:
        require_rank(name, self._shape, 2)
        rows, columns = self._shape[-2:]
        offset = to_index(name, diagonal)
        if isinstance(offset, int):
            offset = max(-high(rows), min(offset, high(columns)))
        dtype = promote(index_dtype(rows + columns), promote(index_dtype(rows + offset), index_dtype(-offset)))
        row = self._of(Value.iota(rows, dtype, self._device).reshape((rows, 1)))
        column = self._of(Value.iota(columns, dtype, self._device))
        edge = row if offset == 0 else row + offset
        return (column >= edge if is_upper else column <= edge).where(self, False)  # 0 would promote bools.

    def triu(self: Tensor, diagonal: Index = 0) -> Tensor:
        """The last two axes with zeros below the `diagonal`-th diagonal."""
        return self._triangle("triu", diagonal, is_upper=True)

    def tril(self: Tensor, diagonal: Index = 0) -> Tensor:
        """The last two axes with zeros above the `diagonal`-th diagonal."""
        return self._triangle("tril", diagonal, is_upper=False)
