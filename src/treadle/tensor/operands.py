"""Bringing the operands of an op to one device, dtype and shape. `name` is always the method that the user called."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from treadle.ir.dtype import DType, Number, dtype_of_number, dtypes, index_dtype, kind_rank, promote
from treadle.ir.index import Affine, Index, Shape, high
from treadle.ir.ops import Op, Span
from treadle.ir.sharding import is_group
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DeviceError, ShapeError

Scalar: TypeAlias = Number | Affine
Operand: TypeAlias = Value | Scalar


def float_type(dtype: DType) -> DType:
    """The type of a result that cannot be an integer."""
    return dtype if dtype.is_float else dtypes.default_float


def accumulator_type(dtype: DType) -> DType:
    """The type that sums and products are kept in: at least 32 bits wide."""
    if dtype.is_float or dtype.itemsize >= 4:
        return dtype.arithmetic
    return dtypes.uint32 if dtype.kind == "unsigned" else dtypes.int32


def own_type(operand: Operand) -> DType:
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, Affine):
        return index_dtype(max(operand.high, -operand.low))
    return dtype_of_number(operand)


def result_type(operands: Sequence[Operand]) -> DType:
    """The promoted type of the tensors. A scalar changes it only by being of a higher kind."""
    strong = [operand.dtype for operand in operands if isinstance(operand, Value)]
    dtype = functools.reduce(promote, strong) if strong else dtypes.bool
    for operand in operands:
        if not isinstance(operand, Value) and kind_rank(weak := own_type(operand)) > kind_rank(dtype):
            dtype = weak
    return dtype


def fits(operand: Operand, dtype: DType) -> bool:
    """False for a Python number that an integer type has no room for."""
    if isinstance(operand, Value | Affine) or not dtype.is_integer:
        return True
    return dtype.min - 1 < operand < dtype.max + 1


def require_fit(name: str, operand: Operand, dtype: DType) -> None:
    if not fits(operand, dtype):
        raise ArgumentError(f"{name} needs a value that {dtype} holds ({dtype.min} to {dtype.max}), got {operand}.")


def comparable(operand: Operand, dtype: DType, device: str) -> Operand:
    """An integer beyond the range of `dtype` must compare as itself, not as what it would wrap to."""
    if isinstance(operand, Affine) and not (fits(operand.low, dtype) and fits(operand.high, dtype)):
        return scalar_value(operand, (), own_type(operand), device)
    if isinstance(operand, int) and not fits(operand, dtype):
        return math.inf if operand > 0 else -math.inf
    return operand


def scalar_value(value: Scalar, shape: Shape, dtype: DType, device: str) -> Value:
    if isinstance(value, Affine):
        return Value(Op.SIZE, (), value, (), own_type(value), device).cast(dtype).expand(shape)
    return Value.constant(value, shape, dtype, device)


def common_device(name: str, nodes: Sequence[Value]) -> str:
    device = nodes[0].device
    for node in nodes:
        if node.device != device:
            raise DeviceError(
                f"{name} needs tensors on one device, got {device} and {node.device}. "
                f"Move one with {'shard()' if is_group(device) or is_group(node.device) else 'to()'}."
            )
    return device


def common_size(first: Index, second: Index, problem: str, *shapes: Shape) -> Index:
    """The size that two sizes must both be. `problem` is the message otherwise, with a `{}` for each shape."""
    if first == second:
        return first
    for margin in (first - second, second - first):
        require(margin, lambda at: ShapeError(problem.format(*(tuple(map(at, shape)) for shape in shapes))))
    return min(first, second, key=lambda size: (isinstance(size, Affine), high(size)))


def resized(node: Value, shape: Shape) -> Value:
    """`node`, under other expressions for the sizes that it has at run time."""
    return node if node.shape == shape else node.apply(Op.SLICE, arg=tuple(Span(0, size) for size in shape))


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes:
        if shape != result:
            rank = max(len(shape), len(result))
            problem = name + " needs shapes that broadcast, got {} and {}."
            result = tuple(
                new if old == 1 else old if new == 1 else common_size(old, new, problem, result, shape)
                for old, new in zip(_with_rank(result, rank), _with_rank(shape, rank))
            )
    return result


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_to(name: str, node: Value, shape: Shape) -> Value:
    if node.shape == shape:
        return node
    problem = name + " cannot broadcast shape {} to {}."
    if len(node.shape) > len(shape):
        raise ShapeError(problem.format(node.shape, shape))
    pairs = list(zip(node.shape, shape[len(shape) - len(node.shape) :]))
    for own, wanted in pairs:
        if own != 1:
            common_size(own, wanted, problem, node.shape, shape)
    return resized(node, tuple(1 if own == 1 else wanted for own, wanted in pairs)).expand(shape)


def conformed(name: str, operand: Operand, like: Value) -> Value:
    """`operand`, with the shape and dtype of `like`."""
    if isinstance(operand, Value):
        common_device(name, (like, operand))
        return broadcast_to(name, operand.cast(like.dtype), like.shape)
    require_fit(name, operand, like.dtype)
    return scalar_value(operand, like.shape, like.dtype, like.device)


def aligned(name: str, operands: Sequence[Operand], dtype: DType, beside: Sequence[Value] = ()) -> list[Value]:
    """The operands as `dtype`, broadcast with each other and with the nodes `beside` them."""
    nodes = [operand for operand in (*beside, *operands) if isinstance(operand, Value)]
    shape, device = nodes[0].shape, nodes[0].device
    if len(nodes) > 1:
        shape, device = broadcast_shape(name, [node.shape for node in nodes]), common_device(name, nodes)
    return [
        broadcast_to(name, operand.cast(dtype), shape)
        if isinstance(operand, Value)
        else scalar_value(operand, shape, dtype, device)
        for operand in operands
    ]
