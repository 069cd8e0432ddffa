"""Estimates in cycles, for a core that starts two vector operations and two loads in each."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from treadle.ir.dtype import dtypes
from treadle.ir.index import Affine, Index, likely, run_time_stride, stride
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import pieces, power_above
from treadle.kernel.ir.expression import Apply, Dot, Expr, IndexValue, Load, Reduce, Rewriter, const, loads, walk
from treadle.kernel.ir.records import field_runs
from treadle.kernel.ir.stages import Axis, Stage, expressions_of
from treadle.support.traversal import postorder
from treadle.targets.target import Target

PORTS = 2
LATENCY = 4
"""The cycles of a multiply-add. `PORTS * LATENCY` independent sums keep a core busy."""
ACROSS_LANES = 6
TRANSPOSED = 3.5
"""For each vector: the short loads or stores, and one shuffle for each halving of the lanes."""
SINGLE_LANE = 1.5
"""Loading one element, and putting it into its lane."""
BFLOAT16_ROUNDING = 4
"""Most processors round to bfloat16 with seven integer instructions, which have more ports than multiply-adds do."""
SHORTEST_HOISTING_LOOP = 8
THREADED_CYCLES = 12_000
"""Handing a kernel to the pool, and moving its data between caches, costs a microsecond or two."""
SEAT_CYCLES = 300
"""The caller hands each thread its work in turn, through a cache line that the other core holds."""
MEMORY_BYTES_PER_CYCLE = 16
PREFETCHED_RUN_BYTES = 1024
"""Runs of memory shorter than this end before the hardware prefetcher has caught up."""


def likely_stride(address: Index, axis: Axis) -> int | None:
    """The stride along `axis`. One that is known only at run time counts as a power of two, which is the worst."""
    step = run_time_stride(address, axis.symbol)
    return power_above(max(abs(likely(step)), 4)) if isinstance(step, Affine) else step


def useful_threads(cycles: float, target: Target) -> int:
    """The count n for which `cycles / n + n * SEAT_CYCLES` is least, if the target has so many."""
    return min(target.threads, max(math.isqrt(int(cycles) // SEAT_CYCLES), 2))


def even_piece(size: int, most: int) -> int:
    """The length of the fewest equal pieces, none above `most`, that cover `size`."""
    return pieces(size, pieces(size, max(most, 1)))


def lane_count(roots: Iterable[Expr], target: Target) -> int:
    """How many of the widest values fill a register. Indices do not count, since most are narrowed at once. Nor does
    what a matrix unit's words are made from."""
    values = postorder(roots, lambda expr: () if isinstance(expr, Load | Dot) else expr.operands)
    typed = (
        expr for expr in values if isinstance(expr, Load | Reduce) or (isinstance(expr, Apply) and expr.dtype.is_float)
    )
    return target.vector_bytes // max((expr.dtype.arithmetic.itemsize for expr in typed), default=4)


def width_for(axis: Axis, lanes: int) -> int:
    return min(lanes, power_above(axis.likely))


def transposing_partner(address: Index, lane: Axis, others: Sequence[Axis]) -> Axis | None:
    """An axis that is contiguous where the lanes are not, so that a tile of both can be transposed in registers."""
    if (step := likely_stride(address, lane)) in (None, 0, 1, -1):
        return None
    usable = (axis for axis in others if axis != lane and axis.likely > 1)
    # Every other element is picked from two loads, which beats transposing rows that overlap.
    usable = (axis for axis in usable if step != 2 or axis.likely == 2)
    return next((axis for axis in usable if stride(address, axis.symbol) == 1), None)


def access_cycles(address: Index, lane: Axis | None, width: int, others: Sequence[Axis] = ()) -> float:
    step = likely_stride(address, lane) if lane else 0
    if lane is None or step in (0, 1, -1):
        return 1 / PORTS
    if partner := transposing_partner(address, lane, others):
        return TRANSPOSED if step == partner.likely else max(TRANSPOSED, width / partner.likely)
    return 1.5 if step == 2 else SINGLE_LANE * width


def _instructions(expr: Apply) -> int:
    return BFLOAT16_ROUNDING if expr.op is Op.CAST and expr.dtype is dtypes.bfloat16 else expr.op.cost


def compute_cycles(roots: Sequence[Expr], lane: Axis | None, width: int, others: Sequence[Axis] = ()) -> float:
    """For one vector of each of `roots`."""
    computed = (expr for expr in walk(roots) if isinstance(expr, Apply | IndexValue))
    operations = sum(_instructions(expr) if isinstance(expr, Apply) else 1 for expr in computed)
    return operations / PORTS + sum(access_cycles(each.address, lane, width, others) for each in loads(roots))


def inner_work(value: Expr, stage: Stage) -> Expr:
    """`value` without what is worked out before the innermost loop over terms, such as the scale of a block."""
    inner = [axis for axis in stage.reduced_axes if axis.type is AxisType.REDUCE][-1:]
    if not inner or inner[0].symbol not in value.symbols or inner[0].likely < SHORTEST_HOISTING_LOOP:
        return value
    outer = (expr for expr in walk([value]) if inner[0].symbol not in expr.symbols and loads([expr]))
    hoisted = {expr: const(1, expr.dtype) for expr in outer}
    return Rewriter(replaced=hoisted)(value) if len(stage.reduced) > 1 else value


@functools.lru_cache(64)
def epilogue_of(stage: Stage) -> list[Expr]:
    """The stage's expressions, without the terms of its reduction."""
    rewriter = Rewriter(replaced={stage.reduction: const(0, stage.reduction.dtype)} if stage.reduction else {})
    return [rewriter(expr) for expr in expressions_of(stage.stores)]


def _storing_cycles(address: Index, lane: Axis | None, width: int, others: Sequence[Axis]) -> float:
    """Every other element can be picked from two loads, but must be stored by itself."""
    if lane and likely_stride(address, lane) == 2 and not transposing_partner(address, lane, others):
        return 2 * SINGLE_LANE * width
    return 2 * access_cycles(address, lane, width, others)


def store_cycles(stage: Stage, lane: Axis | None, width: int, others: Sequence[Axis] = ()) -> float:
    """For one vector of the stage's outputs, apart from its reduction."""
    fields = {place for run in field_runs(stage.stores, lane.symbol, width) for place in run} if lane else set()
    stores = sum(
        TRANSPOSED if place in fields else _storing_cycles(store.address, lane, width, others)
        for place, store in enumerate(stage.stores)
    )
    return stores + compute_cycles(epilogue_of(stage), lane, width, others)
