"""Operators that read or write at positions that a tensor gives."""

import math
from collections.abc import Sequence

from treadle import Tensor, dtypes
from treadle.torch.operators.assembly import written
from treadle.torch.operators.elementwise import scaled
from treadle.torch.operators.operands import broadcast
from treadle.torch.registry import Result, Scalar, Size, Sizes, operator

Indices = Sequence[Tensor | None]


def _from_the_front(index: Tensor, size: Size) -> Tensor:
    """Most operators refuse a negative index, which Treadle counts from the end. So those are moved out of range."""
    return (index < 0).where(index - size, index)


def _vector(x: Tensor) -> Tensor:
    """PyTorch indexes a 0-d tensor as one of a single element."""
    return x if x.ndim else x.reshape(1)


def _places(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The `index` of a gather or a scatter along `dim`, as Treadle takes it."""
    return _from_the_front(_vector(index), _vector(x).shape[dim])


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (dtypes.bool, dtypes.uint8)


def _positions(indices: Indices, x: Tensor) -> list[Tensor | None]:
    """Masks become the coordinates that they choose, and all get one shape, so that none is taken for an integer."""
    listed: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            listed.extend(index.nonzero().T)
        else:
            listed.append(index)
    given = iter(broadcast(*(each.to(x.device) for each in listed if each is not None)))
    return [None if each is None else next(given) for each in listed]


def _subscript(positions: Indices) -> tuple[object, ...]:
    return tuple(slice(None) if each is None else each for each in positions)


@operator("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[_subscript(_positions(indices, x))]


def _added_at(x: Tensor, positions: Indices, values: Tensor) -> Tensor:
    """The indexed axes are merged into a first one, along which the values are added."""
    indexed = [axis for axis, each in enumerate(positions) if each is not None]
    others = [axis for axis in range(x.ndim) if axis not in indexed]
    sizes, rest = [x.shape[axis] for axis in indexed], [x.shape[axis] for axis in others]
    rows = Tensor.arange(math.prod(sizes), device=x.device).reshape(sizes)[tuple(positions[axis] for axis in indexed)]
    values = values.expand(x[_subscript(positions)].shape)
    first = indexed[0]
    if indexed == list(range(first, first + len(indexed))):  # Neighbouring axes give their result in their own place.
        end = first + rows.ndim
        values = values.permute([*range(first, end), *range(first), *range(end, values.ndim)])
    table = x.permute([*indexed, *others]).reshape((math.prod(sizes), *rest))
    added = table.index_add(0, rows.flatten(), values.reshape((rows.numel(), *rest)))
    return added.reshape((*sizes, *rest)).permute([[*indexed, *others].index(axis) for axis in range(x.ndim)])


@operator("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values, mask = values.to(x.device), indices[0]
    is_one_value = all(type(size) is int and size == 1 for size in values.shape)
    if is_one_value and len(indices) == 1 and mask is not None and _is_mask(mask):
        # One value for every place needs no count of the places.
        chosen, value = mask.bool().reshape((*mask.shape, *[1] * (x.ndim - mask.ndim))), values.reshape(())
        return chosen.where(x + value if accumulate else value, x)
    positions = _positions(indices, x)
    return _added_at(x, positions, values) if accumulate else written(x, _subscript(positions), values)


@operator("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, _from_the_front(index, _vector(x).shape[dim]))


@operator("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    places = _places(x, dim, index)
    return _vector(x).index_add(dim, places, scaled(_vector(source), alpha)).reshape(x.shape)


@operator("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    return weight[_from_the_front(indices, weight.shape[0])]


@operator("embedding_dense_backward")
def embedding_backward(gradient: Tensor, indices: Tensor, count: Size, padding: Size, by_frequency: bool) -> Tensor:
    indices = indices.flatten()
    rows = gradient.reshape((indices.shape[0], gradient.shape[-1])).cast(gradient.dtype.arithmetic)
    if by_frequency:
        zeros = Tensor.zeros(count, dtype=rows.dtype, device=rows.device)
        rows = rows / zeros.index_add(0, indices, indices.ones_like(rows.dtype))[indices, None]
    if padding >= 0:
        rows = (indices == padding).unsqueeze(1).where(0, rows)
    return Tensor.zeros(count, rows.shape[1], dtype=rows.dtype, device=rows.device).index_add(0, indices, rows)


@operator("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, result: Result) -> Tensor:
    if index.numel() == 0:
        return result.full(index.shape, 0)
    return _vector(x).gather(dim, _places(x, dim, index)).reshape(index.shape)


@operator("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, source: Scalar, *, reduce: str | None = None) -> Tensor:
    if index.numel() == 0:
        return x
    source = _vector(source) if isinstance(source, Tensor) else x.dtype.convert(source)
    places = _places(x, dim, index)
    return _vector(x).scatter(dim, places, source, reduce).reshape(x.shape)


@operator("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, reduce="add")


@operator("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if index.numel() == 0:
        return x
    places = _places(x, dim, index)
    return _vector(x).scatter_reduce(dim, places, _vector(source), reduce, include_self).reshape(x.shape)


@operator("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    source = _vector(source)
    places = index.reshape((index.numel(), *[1] * (source.ndim - 1 - dim % source.ndim))).expand(source.shape)
    return scatter_reduce(x, dim, places, source, reduce, include_self=include_self)


operator("take")(lambda x, index: x.flatten()[index.flatten()].reshape(index.shape))


@operator("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().scatter(0, index.flatten(), source.flatten(), "add" if accumulate else None).reshape(x.shape)


@operator("embedding_renorm")
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, p: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = rows.norm(p, 1, keepdim=True)
    return written(weight, (indices.flatten(),), (norms > max_norm).where(rows * (max_norm / (norms + 1e-7)), rows))


@operator("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: Size | None = None) -> Tensor:
    numbers = Tensor.arange(repeats.shape[0], device=repeats.device)
    if output_size is None:
        return numbers.repeat_interleave(repeats)
    places = repeats.cumsum().searchsorted(Tensor.arange(output_size, device=repeats.device), right=True)
    # Counts that do not make up the size are an index out of range.
    is_valid = (repeats.sum() == output_size) & (repeats >= 0).all()
    return numbers[is_valid.where(places, repeats.shape[0])]


operator("nonzero")(Tensor.nonzero)
operator("nonzero_static")(lambda x, *, size, fill_value=-1: x.nonzero(size, fill_value))


@operator("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast(x, mask)
    return x.masked_select(mask)


@operator("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = broadcast(x, mask)
    chosen = mask.flatten()
    # Places that are not chosen read a spare first element, so too short a source is an index out of range.
    taken = source.flatten().pad((1, 0))[chosen.where(chosen.cumsum(0), 0)]
    return mask.where(taken.reshape(x.shape), x)


@operator("masked_scatter_backward")
def masked_scatter_backward(gradient: Tensor, mask: Tensor, sizes: Sizes) -> Tensor:
    return gradient.masked_select(mask, math.prod(sizes)).reshape(tuple(sizes))
