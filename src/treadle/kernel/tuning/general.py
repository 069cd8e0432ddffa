"""Schedules for maps, for reductions that reuse at most one operand, and for kernels of several stages."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.index import Index, Symbol, likely, stride
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import pieces, power_below
from treadle.kernel.ir.expression import Expr, IndexValue, cost, loads, lookups, walk
from treadle.kernel.ir.stages import SERIAL, TILE, Axis, Kernel, Stage, expressions_of, likely_volume, of_type, volume
from treadle.kernel.ir.work import bytes_touched
from treadle.kernel.tuning.costs import (
    ACROSS_LANES,
    LATENCY,
    MEMORY_BYTES_PER_CYCLE,
    PREFETCHED_RUN_BYTES,
    THREADED_CYCLES,
    compute_cycles,
    epilogue_of,
    even_piece,
    inner_work,
    lane_count,
    likely_stride,
    store_cycles,
    transposing_partner,
    useful_threads,
    width_for,
)
from treadle.kernel.tuning.tuner import Tuner
from treadle.targets.target import Target

LARGEST_BODY = 600
"""Instructions in all the copies of one body."""
LONG_CHAIN = 14
CHAINED_COPIES = (16, 8)
"""Steps of an ordered loop between which its running value stays in a register: the most that fit."""
MOST_FIELDS = 4
SHORTEST_TASK_CYCLES = 1500
SHORTEST_RUN = 16
"""Elements of 32 bits in a cache line."""
TASKS_PER_THREAD = 8
STREAMS = 8
"""Rows that are read side by side. Prefetchers follow about twice as many."""


def _own_axes(kernel: Kernel, stage: Stage) -> list[Axis]:
    """The loops that a tile may take pieces of. An ordered one gives copies, but only to a lone stage with no sum."""
    is_plain = len(kernel.stages) == 1 and stage.reduction is None
    return [axis for axis in of_type(kernel.own_axes(stage), *SERIAL) if is_plain or not axis.ordered]


def _lanes(stage: Stage, target: Target) -> int:
    return lane_count([store.value for store in stage.stores], target)


def _cycles(stage: Stage, lane: Axis | None, own: Sequence[Axis], target: Target) -> float:
    width = width_for(lane, _lanes(stage, target)) if lane else 1
    share = pieces(lane.likely, width) / lane.likely if lane else 1
    outputs = stage.output_axes
    if lane is not None and stage.reduces(lane):
        cycles = likely_volume(outputs) * (ACROSS_LANES + store_cycles(stage, None, 1))
    else:
        cycles = likely_volume(outputs) * share * store_cycles(stage, lane, width, own)
    if stage.reduction:
        cycles += likely_volume(stage.axes) * share * (0.5 + compute_cycles([stage.reduction.term], lane, width, own))
    return cycles


def _best_lane(stage: Stage, own: Sequence[Axis], target: Target) -> tuple[float, Axis | None]:
    """Inner axes win ties. Lanes that scatter each to a place of its own are slower than a scalar loop."""
    scattered: set[Symbol] = set()
    if any(axis.ordered for axis in stage.axes):
        scattered.update(*(each.symbols for each in lookups(store.address for store in stage.stores)))
    free = [axis for axis in reversed(own) if not axis.ordered and axis.symbol not in scattered]
    candidates = [*(axis for axis in free if axis.likely > 1), None]
    return min(((_cycles(stage, lane, own, target), lane) for lane in candidates), key=lambda pair: pair[0])


def _widest(axis: Axis, lanes: int, registers: int) -> int:
    """Up to `registers` vectors side by side, so that a sum does not wait for itself; unless padding wastes them."""
    widths = [lanes * count for count in (8, 4, 2) if count <= registers and lanes * count <= 128]
    fitting = (
        width for width in widths if pieces(axis.likely, width) * width <= 1.1 * pieces(axis.likely, lanes) * lanes
    )
    return next(fitting, width_for(axis, lanes))


def _copy(tuner: Tuner, stage: Stage, axis: Axis, amount: int) -> None:
    tuner.take(axis.name, amount, AxisType.UNROLL if stage.reduces(axis) else AxisType.UPCAST)


def _addresses(stage: Stage) -> list[Index]:
    return [each.address for each in reversed(stage.accesses)]


def _transpose(tuner: Tuner, stage: Stage, lane: Axis, width: int, own: Sequence[Axis]) -> bool:
    """Adds the register copies that turn strided accesses into transposed ones, if there are any."""
    partners = (transposing_partner(address, lane, own) for address in _addresses(stage))
    if (partner := next(filter(None, partners), None)) is None:
        return False
    body = max(cost(expressions_of(stage.stores)), 1)  # Storing a constant has no cost but the store.
    affordable = power_below(LARGEST_BODY // body)
    _copy(tuner, stage, partner, min(partner.likely, width, affordable, 16))
    return True


def _slides(term: Expr, axis: Axis, taps: Sequence[Axis]) -> bool:
    """Whether neighbours along `axis` read overlapping windows, so that their copies share loads."""
    steps = (
        (stride(each.address, axis.symbol), stride(each.address, tap.symbol), tap.likely)
        for each in loads([term])
        for tap in taps
    )
    return any(own and other and own % other == 0 and abs(own // other) < size for own, other, size in steps)


def _tile_along_terms(tuner: Tuner, stage: Stage, term: Expr, lane: Axis, own: Sequence[Axis], sums: int) -> None:
    """Lanes along a reduced axis. Rows share the loads of an operand that they all read."""
    along = [each for each in loads([term]) if lane.symbol in each.symbols]
    outputs = (axis for axis in own if not stage.reduces(axis) and axis.likely > 1)
    sharing = [axis for axis in outputs if any(axis.symbol not in each.symbols for each in along)]
    rows = even_piece(sharing[-1].likely, sums) if sharing and cost(epilogue_of(stage)) < LARGEST_BODY // 4 else 1
    tuner.take(lane.name, _widest(lane, _lanes(stage, tuner.target), sums // rows), AxisType.VECTOR)
    if rows == 1:
        return
    *outer, last = sharing
    if isinstance(last.extent, int) and last.likely > rows:
        # Rows from far apart make long streams. Short neighbours, read side by side, defeat the prefetcher.
        tuner.split(last.name, rows, AxisType.UPCAST, top=True)
        return
    is_window = outer and rows == last.likely and isinstance(outer[-1].extent, int)
    if is_window and rows * outer[-1].likely < tuner.target.registers - 2:
        _copy(tuner, stage, outer[-1], outer[-1].likely)  # A window is short, so all its taps fit in registers.
        for axis in (axis for axis in own if stage.reduces(axis) and axis != lane and axis.extent % 2 == 0):
            _copy(tuner, stage, axis, 2 if _slides(term, axis, sharing) else 1)
    _copy(tuner, stage, last, rows)


def _tile_along_outputs(tuner: Tuner, stage: Stage, term: Expr, lane: Axis, own: Sequence[Axis], sums: int) -> None:
    """Lanes along an output axis. Short reductions are unrolled."""
    lanes, reduced = _lanes(stage, tuner.target), [axis for axis in own if stage.reduces(axis)]
    others = [axis for axis in own if axis != lane and axis not in reduced and axis.likely > 1]
    sliding = [tap for tap in reduced if others and _slides(term, others[-1], [tap])]
    taps, largest = reduced[::-1], LARGEST_BODY // 2
    if sliding:
        # Rows of windows share their loads, if the taps that they slide along are the innermost copies.
        vectors = min(sums, 2)
        is_long = likely_volume(reduced) > LONG_CHAIN  # Then a second chain of sums is worth some padding.
        width = width_for(lane, lanes * vectors) if is_long else _widest(lane, lanes, vectors)
        rows = sums if width > lanes else 2 * sums - 1
        taps, largest = sorted(taps, key=lambda tap: tap not in sliding), LARGEST_BODY
    else:
        width = _widest(lane, lanes, sums)
        rows = sums // pieces(width, lanes)
    tuner.take(lane.name, width, AxisType.VECTOR)
    copies = even_piece(others[-1].likely, rows) if others else 1
    if others:
        _copy(tuner, stage, others[-1], copies)
    for axis in taps:
        copies *= axis.likely
        if not isinstance(axis.extent, int) or axis.likely > 7 or copies * cost([term]) > largest:
            break
        _copy(tuner, stage, axis, axis.likely)


def _unroll_fields(tuner: Tuner, stage: Stage, term: Expr, lane: Axis) -> list[str]:
    """Short loops over the fields of a code, such as the halves of a byte. Unrolled, they share its load, and their
    shifts are constants. Gives their names."""
    shifts = {symbol for expr in walk([term]) if isinstance(expr, IndexValue) for symbol in expr.symbols}
    codes = [each for each in loads([term]) if each.dtype.is_integer]
    names, copies = [], 1
    for axis in reversed([axis for axis in _own_axes(tuner.kernel, stage) if stage.reduces(axis)]):
        is_field = axis.symbol in shifts and any(axis.symbol not in each.symbols for each in codes)
        if is_field and isinstance(axis.extent, int) and axis != lane and copies * axis.extent <= MOST_FIELDS:
            tuner.convert(axis.name, AxisType.UNROLL)
            names.append(axis.name)
            copies *= axis.extent
    return names


def _tile_reduction(tuner: Tuner, stage: Stage, term: Expr, lane: Axis, own: Sequence[Axis]) -> None:
    fields = _unroll_fields(tuner, stage, term, lane)
    own = [axis for axis in own if axis.name not in fields]
    most = LATENCY if tuner.target.has_fma else 2  # Without FMA, products need registers of their own.
    # Each field may have a sum of its own.
    sums = max(min(most, 64 // max(cost([term]), 1), 2 * LATENCY // volume(map(tuner.__getitem__, fields))), 1)
    tile = _tile_along_terms if stage.reduces(lane) else _tile_along_outputs
    tile(tuner, stage, term, lane, own, sums)


def _unroll_chain(tuner: Tuner, stage: Stage, loops: Sequence[Axis]) -> None:
    """If a scan's loop is the innermost, each step would wait for the last one's result to come back from memory."""
    if not loops or not loops[-1].ordered or lookups(store.address for store in stage.stores):
        return
    for copies in CHAINED_COPIES:
        if loops[-1].likely >= 4 * copies and copies * cost(expressions_of(stage.stores)) < LARGEST_BODY // 2:
            return _copy(tuner, stage, loops[-1], copies)


def tile_stage(tuner: Tuner, place: int) -> None:
    stage = tuner.kernel.stages[place]
    own = _own_axes(tuner.kernel, stage)
    if (lane := _best_lane(stage, own, tuner.target)[1]) is None:
        _unroll_chain(tuner, stage, own)
        return
    width = width_for(lane, _lanes(stage, tuner.target))
    if _transpose(tuner, stage, lane, width, own):
        tuner.take(lane.name, width, AxisType.VECTOR)
    elif stage.reduction is None:
        # A long chain of dependent steps fills the core's queues before the next iteration can start beside it.
        is_long = LONG_CHAIN <= cost(expressions_of(stage.stores)) < LARGEST_BODY // 4
        is_long &= all(stride(address, lane.symbol) in (0, 1) for address in _addresses(stage))
        # Every value is computed before any is stored, so each copy takes a register for each store.
        copies = min(4, (tuner.target.registers - 1) // len(stage.stores)) if is_long else 1
        width = _widest(lane, _lanes(stage, tuner.target), copies)
        # A vector of just the axis's length is moved in pieces, which is quicker than under a mask.
        tuner.take(lane.name, min(width, lane.likely) if isinstance(lane.extent, int) else width, AxisType.VECTOR)
        if lane.likely <= width:
            _unroll_chain(tuner, stage, [axis for axis in own if axis != lane])
    else:
        _tile_reduction(tuner, stage, inner_work(stage.reduction.term, stage), lane, own)


def _fill_cache_lines(tuner: Tuner, place: int) -> None:
    """If the innermost loop deals short runs out to distant strips, each would lose its line before the next run came.
    So several runs of a strip are copied together."""
    stage = tuner.kernel.stages[place]
    loops, store = _own_axes(tuner.kernel, stage), stage.stores[0]
    run = volume(of_type(stage.axes, *TILE))
    steps = [likely_stride(store.address, axis) or 0 for axis in loops if axis.likely > 1]
    if len(steps) < 2 or run >= SHORTEST_RUN or steps[-1] * store.storage.dtype.itemsize < PREFETCHED_RUN_BYTES:
        return
    for axis in loops:
        if likely_stride(store.address, axis) == run and axis.extent % STREAMS == 0:
            return _copy(tuner, stage, axis, STREAMS)


def tile_copy(tuner: Tuner, place: int) -> None:
    """Schedules a stage that packs an operand: its loops follow the memory that it reads."""
    stage = tuner.kernel.stages[place]
    own = _own_axes(tuner.kernel, stage)
    source = max(reversed(stage.loads), key=lambda each: likely_volume(a for a in own if a.symbol in each.symbols))
    loops = sorted(own, key=lambda axis: -abs(likely_stride(source.address, axis) or 0))
    tuner.reorder([axis.name for axis in loops])
    if stage.axes[-1].type is not AxisType.VECTOR:
        tile_stage(tuner, place)
        _fill_cache_lines(tuner, place)
    elif not _transpose(tuner, stage, stage.axes[-1], stage.axes[-1].likely, own) and len(stage.loads) > 1:
        # With the short loops over a code's fields and columns unrolled, its scale is worked out once for a block.
        while loops and isinstance(loops[-1].extent, int) and volume(own) <= 2 * MOST_FIELDS * volume(loops[:-1]):
            axis = loops.pop()
            _copy(tuner, stage, axis, axis.size)


def _stream_rows(tuner: Tuner, is_threaded: bool) -> bool:
    """Column sums walk a few whole rows at a time, since a walk down each column would defeat the prefetcher."""
    stage, target = tuner.kernel.stages[0], tuner.target
    serial, lane = of_type(stage.axes, *SERIAL), stage.axes[-1]
    if stage.reduction is None or len(serial) < 2 or lane.type is not AxisType.VECTOR or stage.reduces(lane):
        return False
    if any(axis.ordered for axis in serial):
        return False
    *outer, columns, rows = serial
    if stage.reduces(columns) or not stage.reduces(rows) or rows.likely < 4 * STREAMS or columns.likely < 2:
        return False
    steps = [abs(likely_stride(each.address, rows) or 0) * each.dtype.itemsize for each in stage.term_loads]
    if max(steps, default=0) < PREFETCHED_RUN_BYTES or max(steps) * rows.likely <= target.l2_bytes // 2:
        return False
    blocks = pieces(target.threads, likely_volume(outer)) if is_threaded else 1
    most = target.l1_bytes // 2 // (likely_volume(of_type(stage.axes, *TILE)) * stage.reduction.dtype.itemsize)
    blocks *= pieces(pieces(columns.likely, blocks), max(most, 1))
    inner = tuner.split(columns.name, pieces(columns.likely, blocks), AxisType.LOOP)
    tuner.split(rows.name, STREAMS, AxisType.UNROLL)
    tuner.reorder([rows.name, *inner])
    if is_threaded:
        tuner.share_out([axis.name for axis in (*outer, columns)])
    return True


def _share_out(tuner: Tuner, cycles: float) -> None:
    """Takes outer loops until there are tasks enough, and cuts the last into chunks if its iterations are short."""
    around, wanted = tuner.kernel.outer_axes, TASKS_PER_THREAD * tuner.target.threads
    # If only the larger of the run-time sizes pay for threads, the others must come to a single task.
    tasks, shortest = 1, SHORTEST_TASK_CYCLES if cycles > THREADED_CYCLES else THREADED_CYCLES // 3
    if cycles > THREADED_CYCLES and 2 * (useful := useful_threads(cycles, tuner.target)) <= tuner.target.threads:
        wanted, shortest = useful, int(cycles / useful)  # The pool calls on no more threads than there are tasks.
    for axis in (axis for axis in around if axis.type is AxisType.LOOP and not axis.ordered and axis.likely > 1):
        chunk = int(shortest * tasks * axis.likely // cycles)
        if any(each.ordered for each in around[: around.index(axis)]):
            # Each task walks the whole ordered loop, and two that wrote the same cache line would fight at every step.
            tile = likely_volume(of_type(tuner.kernel.stages[-1].axes, *TILE))
            chunk = max(chunk, axis.likely * tasks // tuner.target.threads, SHORTEST_RUN // tile)
        if tasks >= wanted or chunk >= axis.size:
            return
        if chunk > 1:
            chunk = next((each for each in range(chunk, 2 * chunk) if axis.extent % each == 0), chunk)
            tuner.split(axis.name, chunk, AxisType.LOOP)
        tuner.share_out([axis.name])
        tasks *= tuner[axis.name].likely


def schedule_general(tuner: Tuner) -> None:
    kernel, target = tuner.kernel, tuner.target
    cycles = sum(_best_lane(stage, _own_axes(kernel, stage), target)[0] for stage in kernel.stages)
    shared = next(filter(kernel.is_shared, reversed(kernel.axes)), None)  # Lanes along it would serve every stage.
    together = sum(_cycles(stage, shared, (), target) for stage in kernel.stages) if shared else cycles
    if shared and together < cycles and shared.likely > 1:
        lanes = min(_lanes(stage, target) for stage in kernel.stages)
        is_contiguous = stride(kernel.stages[-1].stores[0].address, shared.symbol) == 1
        most = power_below(4 * (target.l2_bytes // kernel.staged_bytes))
        tuner.take(shared.name, min(_widest(shared, lanes, LATENCY if is_contiguous else 1), most), AxisType.VECTOR)
        cycles = together
    else:
        for place in range(len(kernel.stages)):
            tile_stage(tuner, place)
    cycles += bytes_touched(kernel, {each: likely(each.index) for each in kernel.variables}) / MEMORY_BYTES_PER_CYCLE
    busiest = max(kernel.stages, key=lambda stage: volume(stage.axes), default=None)
    growth = volume(busiest.axes) / max(likely_volume(busiest.axes), 1) if busiest else 1
    is_threaded = target.threads > 1 and cycles * growth > THREADED_CYCLES
    if len(kernel.stages) == 1 and kernel.axes and _stream_rows(tuner, is_threaded):
        return
    if is_threaded:
        _share_out(tuner, cycles)
