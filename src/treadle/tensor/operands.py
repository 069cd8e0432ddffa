"""Bringing the operands of an op to one device, dtype and shape. `name` is always the method that the user called."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from treadle.ir.dimensions import are_equal, at_least, hint_of, hints_in, is_dynamic
from treadle.ir.dtype import (
    DType,
    Number,
    complex_type,
    dtype_of_number,
    dtypes,
    index_dtype,
    kind_rank,
    promote,
    require_real,
)
from treadle.ir.index import Affine, Index, Shape, high, product
from treadle.ir.node import with_size
from treadle.ir.ops import Op, Span
from treadle.ir.sharding import is_group
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DeviceError, ShapeError

Scalar: TypeAlias = Number | Affine
Operand: TypeAlias = Value | Scalar | complex


def float_type(dtype: DType) -> DType:
    """The type of a result that cannot be an integer."""
    return dtype if dtype.is_float else dtypes.default_float


def inexact_type(dtype: DType) -> DType:
    """As `float_type`, for a result that may be complex."""
    return dtype if dtype.is_complex else float_type(dtype)


def accumulator_type(dtype: DType) -> DType:
    """The type that sums and products are kept in: at least 32 bits wide."""
    if dtype.is_float or dtype.itemsize >= 4:
        return dtype.arithmetic
    return dtypes.uint32 if dtype.kind == "unsigned" else dtypes.int32


def own_type(operand: Operand) -> DType:
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, Affine):
        return promote(index_dtype(operand), index_dtype(-operand))
    return dtype_of_number(operand)


def result_type(operands: Sequence[Operand]) -> DType:
    """The promoted type of the tensors. A scalar changes it only by being of a higher kind, and keeps its precision."""
    dtype = None
    for operand in operands:
        if isinstance(operand, Value) and operand.dtype is not dtype:
            dtype = operand.dtype if dtype is None else promote(dtype, operand.dtype)
    dtype = dtype or dtypes.bool
    for operand in operands:
        if not isinstance(operand, Value) and kind_rank(weak := own_type(operand)) > kind_rank(dtype):
            dtype = complex_type(dtype) if weak.is_complex else weak
    return dtype


def fits(operand: Operand, dtype: DType) -> bool:
    """False for a Python number that an integer type has no room for."""
    if isinstance(operand, Value) or not dtype.is_integer:
        return True
    if isinstance(operand, complex):
        return False
    if isinstance(operand, Affine):
        return not is_dynamic(operand) or (at_least(operand, int(dtype.min)) and at_least(int(dtype.max), operand))
    return dtype.min - 1 < operand < dtype.max + 1


def require_fit(name: str, operand: Operand, dtype: DType) -> None:
    if isinstance(operand, complex) and not dtype.is_complex:
        require_real(own_type(operand), f"{name} of {dtype}")
    if not fits(operand, dtype):
        given = hints_in(operand)
        raise ArgumentError(f"{name} needs a value that {dtype} holds ({dtype.min} to {dtype.max}), got {given}.")


def comparable(operand: Operand, dtype: DType, device: str) -> Operand:
    """An integer beyond the range of `dtype` must compare as itself, not as what it would wrap to."""
    if isinstance(operand, Affine) and not (fits(operand.low, dtype) and fits(operand.high, dtype)):
        return scalar_value(operand, (), own_type(operand), device)
    if isinstance(operand, int) and not fits(operand, dtype):
        return math.inf if operand > 0 else -math.inf
    return operand


def scalar_value(scalar: Scalar | complex, shape: Shape, dtype: DType, device: str) -> Value:
    if isinstance(scalar, complex):
        real, imag = (
            Value.constant(part, shape, complex_type(dtype).real, device) for part in (scalar.real, scalar.imag)
        )
        return real.with_imag(imag).cast(dtype)
    if isinstance(scalar, Affine):
        return Value.from_index(scalar, (), own_type(scalar), device).cast(dtype).expand(shape)
    return Value.constant(scalar, shape, dtype, device)


def common_device(name: str, values: Sequence[Value]) -> str:
    device = values[0].device
    for value in values:
        if value.device != device:
            raise DeviceError(
                f"{name} needs tensors on one device, got {device} and {value.device}. "
                f"Move one with {'shard()' if is_group(device) or is_group(value.device) else 'to()'}."
            )
    return device


def common_size(first: Index, second: Index, problem: str, *shapes: Shape) -> Index:
    """The size that two sizes must both be. `problem` is the message otherwise, with a `{}` for each shape."""
    if first == second:
        return first
    if not are_equal(first, second):
        for margin in (first - second, second - first):
            require(margin, lambda at: ShapeError(problem.format(*(tuple(map(at, shape)) for shape in shapes))))
    # The better known of the two: a constant, or else the one with the lower bound.
    return min(first, second, key=lambda size: (isinstance(size, Affine), high(size)))


def require_shape(given: Shape, wanted: Shape, problem: str, *shapes: Shape) -> None:
    """Demands that the two be equal at run time. `problem` and `shapes` are as for `common_size`."""
    if len(given) != len(wanted):
        raise ShapeError(problem.format(*hints_in(shapes)))
    for size, own in zip(wanted, given):
        common_size(size, own, problem, *shapes)


def has_type_of(given: Value, wanted: Value) -> bool:
    """Whether the two have one dtype, device and shape. Sizes that only a run can compare are demanded to be equal."""
    if given.type[1:] != wanted.type[1:]:
        return False
    try:
        problem = "a gradient needs the shape {}, got {}."
        require_shape(given.shape, wanted.shape, problem, wanted.shape, given.shape)
    except ShapeError:
        return False
    return True


def along(vector: Value, axis: int, rank: int) -> Value:
    """The elements of `vector` along `axis`, among `rank` axes whose others have size 1."""
    return vector.reshape(with_size((1,) * rank, axis, product(vector.shape)))


def resized(value: Value, shape: Shape) -> Value:
    """`value`, under other expressions for the sizes that it has at run time."""
    return value if value.shape == shape else value.apply(Op.SLICE, arg=tuple(Span(0, size) for size in shape))


def is_stretched(size: Index, other: Index) -> bool:
    """Whether `size` is 1, and is to be repeated along `other`. Sizes that vary and are both 1 count as equal."""
    if type(size) is int:
        return size == 1
    return hint_of(size) == 1 and hint_of(other) != 1 and are_equal(size, 1)


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes:
        if shape != result:
            problem = name + " needs shapes that broadcast, got {} and {}."
            rank, sizes = max(len(shape), len(result)), []
            for old, new in zip(with_rank(result, rank), with_rank(shape, rank)):
                if old == new or is_stretched(old, new):
                    sizes.append(new)
                elif is_stretched(new, old):
                    sizes.append(old)
                else:
                    sizes.append(common_size(old, new, problem, result, shape))
            result = tuple(sizes)
    return result


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape`, with axes of size 1 in front to make up `rank`."""
    return (1,) * (rank - len(shape)) + shape


def broadcast_to(name: str, value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    problem = name + " cannot broadcast shape {} to {}."
    if len(value.shape) > len(shape):
        raise ShapeError(problem.format(*hints_in((value.shape, shape))))
    narrow: list[Index] = []
    for own, wanted in zip(value.shape, shape[len(shape) - len(value.shape) :]):
        if own == wanted:
            narrow.append(own)
        elif is_stretched(own, wanted):
            narrow.append(1)
        else:
            common_size(own, wanted, problem, value.shape, shape)
            narrow.append(wanted)
    return resized(value, tuple(narrow)).expand(shape)


def conformed(name: str, operand: Operand, like: Value) -> Value:
    """`operand`, with the shape and dtype of `like`."""
    if isinstance(operand, Value):
        common_device(name, (like, operand))
        return broadcast_to(name, operand.cast(like.dtype), like.shape)
    require_fit(name, operand, like.dtype)
    return scalar_value(operand, like.shape, like.dtype, like.device)


def aligned(name: str, operands: Sequence[Operand], dtype: DType, beside: Sequence[Value] = ()) -> list[Value]:
    """The operands as `dtype`, broadcast with each other and with the values `beside` them."""
    values = [operand for operand in (*beside, *operands) if isinstance(operand, Value)]
    shape, device = values[0].shape, values[0].device
    for value in values:
        if value.shape != shape or value.device != device:
            shape, device = broadcast_shape(name, [each.shape for each in values]), common_device(name, values)
            break
    results = []
    for operand in operands:
        if not isinstance(operand, Value):
            operand = scalar_value(operand, shape, dtype, device)
        elif operand.dtype is not dtype or operand.shape != shape:
            operand = broadcast_to(name, operand.cast(dtype), shape)
        results.append(operand)
    return results
