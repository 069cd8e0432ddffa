"""How much a kernel, as the planner made it, computes and touches: the numerators of GFLOP/s and GB/s."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from treadle.ir.index import Symbol, evaluate, symbols
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Reduce, Space, Storage, loads, walk
from treadle.kernel.ir.stages import Axis, Kernel, expressions_of

_OPERATIONS = {Op.FMA: 2, Op.CAST: 0, Op.BITCAST: 0}


def _points(axes: Iterable[Axis], values: Mapping[Symbol, int]) -> int:
    return math.prod(evaluate(axis.extent, values) for axis in axes)


def operations(kernel: Kernel, values: Mapping[Symbol, int]) -> int:
    """Each op counts once for every point of the loops that it varies along; a maths function counts as one."""
    count = 0
    for stage in kernel.stages:
        in_term = set(walk([stage.reduction])) if stage.reduction else set()
        for expr in walk(expressions_of(stage.stores)):
            if not isinstance(expr, Apply | Reduce):
                continue
            around = stage.axes if expr in in_term else stage.output_axes
            # A staged value changes with the shared loops, though they are not in its address.
            shared = filter(kernel.is_shared, around) if loads([expr]) else ()
            axes = {*shared, *(axis for axis in around if axis.symbol in expr.symbols)}
            weight = _OPERATIONS.get(expr.op, 1) if isinstance(expr, Apply) else 1
            count += weight * _points(axes, values)
    return count


def bytes_touched(kernel: Kernel, values: Mapping[Symbol, int]) -> int:
    """Each element of a tensor counts once, however often it is read."""
    elements: dict[Storage, int] = {}
    for stage in kernel.stages:
        for access in stage.accesses:
            if (storage := access.storage).space is Space.GLOBAL:
                points = _points((axis for axis in stage.axes if axis.symbol in symbols(access.address)), values)
                elements[storage] = max(elements.get(storage, 0), min(points, storage.size))
    return sum(count * storage.dtype.itemsize for storage, count in elements.items())
