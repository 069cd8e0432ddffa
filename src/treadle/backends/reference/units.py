"""What the instructions of matrix units compute, in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.support.memory import Array
from treadle.targets.dot_units import DotUnit
from treadle.targets.matrix_units import Layout, MatrixUnit


@functools.cache
def _coordinates(layout: Layout, dimensions: str) -> Any:
    """The index, into matrices with these last dimensions, of where each register of each lane lies."""
    lanes, registers = range(1 << len(layout.lanes)), range(layout.elements)

    def along(dimension: str) -> Array:
        return np.array([[layout.coordinate(dimension, lane, register) for register in registers] for lane in lanes])

    return ..., *map(along, dimensions)


def _rounded(values: Array, mantissa: int) -> Array:
    """Float32s with only this many bits of mantissa. Ties go away from zero, as in `cvt.rna.tf32`."""
    dropped = np.finfo(np.float32).nmant - mantissa
    bits = (values.view(np.uint32) + (1 << (dropped - 1))) >> dropped << dropped
    return np.where(np.isfinite(values), bits.view(np.float32), values)


def _assembled(unit: MatrixUnit, layout: Layout, dimensions: str, held: Array) -> Array:
    """Each warp's matrix, from what it holds. The last axes of `held` are its lanes and their registers."""
    wide = np.float64 if unit.sum_dtype.is_float else np.int64
    matrices = np.empty((*held.shape[:-2], *map(unit.size, dimensions)), wide)
    matrices[_coordinates(layout, dimensions)] = held
    return matrices


def warp_product(unit: MatrixUnit, operands: Sequence[Array], thread_axis: int) -> list[Array]:
    """The registers of left @ right + sums, from the registers of those three. Each is an array over the threads."""
    held = np.moveaxis(np.stack([each.astype(unit.sum_dtype.numpy) for each in operands], -1), thread_axis, -2)
    held = held.reshape(*held.shape[:-2], -1, 1 << len(unit.sums.lanes), len(operands))  # Warps, lanes, registers.
    left, right, sums = np.split(held, [unit.left.elements, unit.left.elements + unit.right.elements], -1)
    if unit.mantissa:
        left, right = _rounded(left, unit.mantissa), _rounded(right, unit.mantissa)
    product = _assembled(unit, unit.left, "mk", left) @ _assembled(unit, unit.right, "kn", right)
    result = (product + _assembled(unit, unit.sums, "mn", sums))[_coordinates(unit.sums, "mn")]
    result = np.moveaxis(result.reshape(*result.shape[:-3], -1, unit.sums.elements), -2, thread_axis)
    return list(np.moveaxis(result, -1, 0))


def dot_product(unit: DotUnit, left: Array, right: Array, sums: Array) -> Array:
    """As the instruction computes it: with its saturation, and for floats with subnormal numbers taken as zero."""

    def flushed(values: Array) -> Array:
        return np.where(abs(values) < np.finfo(np.float32).tiny, 0, values) if unit.sums.is_float else values

    fields = [np.array(left)[..., None].view(unit.left.numpy), np.array(right)[..., None].view(unit.right.numpy)]
    first, second = (flushed(each.astype(np.float64 if unit.sums.is_float else np.int64)) for each in fields)
    products = first * second
    pairs = products[..., ::2] + products[..., 1::2]
    if unit.greatest_pair:
        pairs = pairs.clip(-unit.greatest_pair - 1, unit.greatest_pair)
    return flushed(sums + pairs.sum(-1)).astype(unit.sums.numpy)
