"""Before a CPU's matrix unit is first used, it must get one small product right."""

from __future__ import annotations

import functools
import warnings

import numpy as np

from treadle.ir.dtype import DType
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.kernel.ir.expression import Dot, Reduce, Storage, load, walk
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store, expressions_of
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.opts.padding import ONE_REDUCTION_AXIS
from treadle.kernel.opts.tensor_cores import WITH_INSTRUCTION
from treadle.runtime.search.bench import Arguments, CpuBench
from treadle.support.memory import Array
from treadle.targets.dot_units import TILE_SIDE, DotUnit
from treadle.targets.target import Target, runs_here

SIDE, TERMS = 2 * TILE_SIDE, 128
SEVEN_BITS = 127
"""No pair of products of such a value with a byte saturates."""


def _product(unit: DotUnit, target: Target) -> Kernel:
    rows, columns, terms = Axis("i0", SIDE), Axis("i1", SIDE), Axis("r0", TERMS, AxisType.REDUCE)
    out = Storage.of("out0", unit.sums, SIDE * SIDE)
    a, b = Storage.of("in0", unit.left, SIDE * TERMS), Storage.of("in1", unit.right, TERMS * SIDE)
    left = load(a, rows.index * TERMS + terms.index).cast(unit.sums)
    right = load(b, terms.index * SIDE + columns.index).cast(unit.sums)
    total = Reduce(Op.ADD, (left & SEVEN_BITS if unit.greatest_pair else left) * right)
    stage = Stage((rows, columns, terms), (Store(out, rows.index * SIDE + columns.index, total),), frozenset(["r0"]))
    opts = [Opt(OptOps.TC, 0, (target.dot_units.index(unit), ONE_REDUCTION_AXIS, WITH_INSTRUCTION))]
    if unit.is_tiled:
        opts.append(Opt(OptOps.STAGE, "i1", "in1"))
    else:
        opts.append(Opt(OptOps.SPLIT, "i1", (unit.lanes, AxisType.VECTOR)))
    return apply_opts(Kernel((stage,), (out, a, b)), opts, target)


def _numbers(dtype: DType, greatest: int, generator: np.random.Generator) -> Array:
    """Whole numbers, which 16-bit floats hold exactly too."""
    return generator.integers(int(max(dtype.min, -greatest - 1)), greatest + 1, SIDE * TERMS).astype(dtype.numpy)


@functools.cache
def _is_right(unit: DotUnit, target: Target) -> bool:
    generator, bench = np.random.default_rng(0), CpuBench(target)
    a = _numbers(unit.left, SEVEN_BITS if unit.greatest_pair else int(min(unit.left.max, 255)), generator)
    b = _numbers(unit.right, int(min(unit.right.max, 255)), generator)
    bench.hold(Arguments([np.zeros(SIDE * SIDE, unit.sums.numpy), a, b], [0, 0, 0], []))
    bench.build(_product(unit, target))()
    expected = a.astype(np.int64).reshape(SIDE, TERMS) @ b.astype(np.int64).reshape(TERMS, SIDE)
    is_right = np.array_equal(bench.read(0), expected.ravel())
    if not is_right:
        warnings.warn(f"this processor's {unit} gave a wrong product in a check, so it is not used.", stacklevel=1)
    return is_right


def faulty_units(kernel: Kernel, target: Target) -> set[DotUnit]:
    """The units that `kernel` uses and that fail their check. Code for another machine cannot be checked."""
    if not target.dot_units or not any(opt.op is OptOps.TC for opt in kernel.opts) or not runs_here(target):
        return set()
    roots = [expr for stage in kernel.stages for expr in expressions_of(stage.stores)]
    return {expr.unit for expr in walk(roots) if isinstance(expr, Dot) and not _is_right(expr.unit, target)}
