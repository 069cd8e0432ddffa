"""The simulator gives a nest its meaning, and refuses races and stray accesses."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz.programs import failure
from tensor.oracle import normal

import treadle as td
from treadle import AxisType, Opt, OptOps, Tensor, dtypes
from treadle.backends.reference import simulator
from treadle.backends.reference.simulator import simulate
from treadle.ir.index import Symbol
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import IndexValue, Reduce, Space, Storage, const, load
from treadle.kernel.ir.nest import Assign, Barrier, For, If, Nest
from treadle.kernel.ir.stages import Axis, Store
from treadle.kernel.lower.lowering import lower
from treadle.support.errors import VerificationError

TASK, THREAD = Axis("g", 3, AxisType.GLOBAL), Axis("t", 4, AxisType.LOCAL)
COPY, LANE = Axis("u", 4, AxisType.UPCAST), Axis("v", 4, AxisType.VECTOR)
g, t, u, v = (axis.index for axis in (TASK, THREAD, COPY, LANE))
OUT, IN = (Storage(name, dtypes.float32, 12, Space.GLOBAL) for name in ("out0", "in0"))
SHARED, OWN = Storage("row", dtypes.float32, 4, Space.LOCAL), Storage("own", dtypes.float32, 1, Space.PRIVATE)
VALUES, ONE = normal(12), const(1, dtypes.float32)
ROWS = VALUES.reshape(3, 4)


def put(storage, address, value, tile=(THREAD,), guards=()):
    return Assign(tile, (Store(storage, address, value),), guards)


def run(*body, grid=(TASK,)):
    result = np.zeros(12, np.float32)
    simulate(Nest((OUT, IN), (), grid, body), [result, VALUES.copy()], [])
    return result.reshape(3, 4)


FILL, REVERSE = put(SHARED, t, load(IN, 4 * g + t)), put(OUT, 4 * g + t, load(SHARED, 3 - t))


def test_threads_see_each_other_after_a_barrier():
    np.testing.assert_array_equal(run(FILL, Barrier(), REVERSE), ROWS[:, ::-1])


def test_a_thread_needs_no_barrier_for_its_own_elements():
    np.testing.assert_array_equal(run(FILL, put(OUT, 4 * g + t, load(SHARED, t))), ROWS)


RACES = {
    "read after write": ([FILL, REVERSE], "thread 0 reads element 3 of row.* another thread wrote"),
    "write after read": ([FILL, Barrier(), REVERSE, FILL], "writes element 0 of row.* another thread read"),
    "write after write": ([FILL, put(SHARED, 3 - t, ONE)], "writes element 3 of row.* another thread wrote"),
    "writes at once": ([put(SHARED, 0, ONE)], "another thread wrote"),
    "one of several readers writes": (
        [put(OWN, 0, load(SHARED, 0)), put(SHARED, t, ONE, guards=(-t,))],
        "thread 0 writes .* another thread read",
    ),
    "within a statement": ([FILL, Barrier(), put(SHARED, t, load(SHARED, 3 - t))], "another thread read"),
    "global memory": ([put(OUT, 4 * g + t, ONE), put(OWN, 0, load(OUT, 4 * g))], "of out0.* another thread wrote"),
    "the next iteration": (
        [For(Axis("i", 2), IndexValue(0), IndexValue(2), (FILL, Barrier(), REVERSE))],
        "another thread read",
    ),
    "a barrier in one task alone": ([FILL, If((-g,), (Barrier(),)), REVERSE], "another thread wrote"),
    "tasks write": ([put(OUT, t, ONE)], "another task wrote"),
    "a barrier does not order tasks": (
        [put(OUT, 4 * g + t, ONE), Barrier(), put(OWN, 0, load(OUT, t))],
        "task 1 reads element 0 of out0.* another task wrote",
    ),
}


@pytest.mark.parametrize("batch", [1, 1 << 22])
@pytest.mark.parametrize("name", RACES)
def test_race_is_refused(name, batch, monkeypatch):
    monkeypatch.setattr(simulator, "BATCH_ELEMENTS", batch)
    body, message = RACES[name]
    with pytest.raises(VerificationError, match=message):
        run(put(SHARED, t, ONE), Barrier(), *body)


def test_races_are_found_through_overlapping_buffers():
    memory = normal(13)
    nest = Nest((OUT, IN), (), (TASK,), (put(OUT, 4 * g + t, load(IN, 4 * g + t) * 2),))
    simulate(nest, [memory[:12], memory[:12]], [])
    np.testing.assert_array_equal(memory[:12], 2 * normal(13)[:12])
    with pytest.raises(VerificationError, match="a race"):
        simulate(nest, [memory[:12], memory[1:]], [])


def test_the_fault_record_may_race():
    fault, words = Storage("fault0", dtypes.int64, 4, Space.GLOBAL), np.zeros(4, np.int64)
    simulate(Nest((fault,), (), (TASK,), (put(fault, 0, const(1, dtypes.int64)),)), [words], [])
    assert words.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (put(OUT, 4 * g + t + 1, ONE), "writes element 12 of out0"),
        (put(OUT, 4 * g + t, load(IN, t - 1)), "reads element -1 of in0"),
        (put(SHARED, t + 1, ONE), "writes element 4 of row"),
        (put(OWN, t, ONE), "writes element 1 of own"),
    ],
)
def test_stray_access_is_refused(statement, message):
    with pytest.raises(VerificationError, match=f"{message}.*out of range"):
        run(statement)


def test_guards_spare_memory():
    shifted = run(put(OUT, 4 * g + t, load(IN, 4 * g + t - 1, [t - 1]) + 1))
    np.testing.assert_array_equal(shifted, np.pad(ROWS[:, :3], ((0, 0), (1, 0))) + 1)
    shifted = run(put(OUT, 4 * g + t + 1, load(IN, 4 * g + t), guards=(2 - t,)))
    np.testing.assert_array_equal(shifted, np.pad(ROWS[:, :3], ((0, 0), (1, 0))))


def test_each_task_starts_with_garbage():
    result = run(If((-g,), (FILL,)), put(OUT, 4 * g + t, load(SHARED, t)))
    np.testing.assert_array_equal(result, [ROWS[0], [np.nan] * 4, [np.nan] * 4])


def test_private_memory_follows_the_number_of_the_thread():
    slow, fast = Axis("a", 2, AxisType.LOCAL), Axis("b", 2, AxisType.WARP)
    keep = put(OWN, 0, load(IN, 4 * g + t))
    transposed = run(keep, put(OUT, 4 * g + slow.index + 2 * fast.index, load(OWN, 0), (slow, fast)))
    np.testing.assert_array_equal(transposed, ROWS[:, [0, 2, 1, 3]])
    np.testing.assert_array_equal(run(keep, put(OUT, 4 * g, load(OWN, 0), ())), ROWS * [1, 0, 0, 0])


@pytest.mark.parametrize("axis", [COPY, LANE])
def test_copies_run_in_turn_and_lanes_at_once(axis):
    at = 4 * g + axis.index
    result = run(
        put(OUT, at, load(IN, at), (axis,)), put(OUT, at, load(OUT, at) + load(OUT, at - 1, [axis.index - 1]), (axis,))
    )
    expected = ROWS.cumsum(1) if axis is COPY else ROWS + np.pad(ROWS[:, :3], ((0, 0), (1, 0)))
    np.testing.assert_array_equal(result, expected)


def test_a_total_combines_lanes():
    result = run(put(OUT, u, Reduce(Op.MAX, load(IN, 2 * u + v)), (COPY, LANE)), grid=())
    np.testing.assert_array_equal(result[0], [VALUES[2 * each :][:4].max() for each in range(4)])


def test_loop_bounds_differ_among_tasks_and_with_variables():
    count, loop, result = Symbol("v0", 0, 3), Axis("i", 4), np.zeros(12, np.float32)
    grid = replace(TASK, extent=count.index)
    copy = put(OUT, 4 * grid.index + loop.index, load(IN, 4 * grid.index + loop.index), ())
    nest = Nest((OUT, IN), (count,), (grid,), (For(loop, IndexValue(grid.index), IndexValue(4), (copy,)),))
    simulate(nest, [result, VALUES], [2])
    np.testing.assert_array_equal(result.reshape(3, 4), np.triu(ROWS) * [[1], [1], [0]])


def _with_one_barrier_less(block):
    for place, statement in enumerate(block):
        if isinstance(statement, Barrier):
            yield block[:place] + block[place + 1 :]
        elif isinstance(statement, For):
            for body in _with_one_barrier_less(statement.body):
                yield (*block[:place], replace(statement, body=body), *block[place + 1 :])


def test_a_tiled_matmul_needs_each_of_its_barriers():
    left, right, result = normal(8, 12), normal(12, 8), np.zeros(64, np.float32)
    opts = [Opt(OptOps.SPLIT, axis, (4, AxisType.LOCAL)) for axis in ("i0", "i1")]
    opts += [Opt(OptOps.SPLIT, "r0", (4, AxisType.REDUCE)), Opt(OptOps.STAGE, "r0", "in0")]
    with td.Context(DEV="SIM", TARGET="sm_80"):
        (call,) = td.plan((Tensor(left) @ Tensor(right)).contiguous(opts=opts)).calls
    nest, arrays = lower(call._kernel), [result, left.ravel(), right.ravel()]
    simulate(nest, arrays, [])
    np.testing.assert_allclose(result.reshape(8, 8), left @ right, atol=1e-5)
    bodies = list(_with_one_barrier_less(nest.body))
    assert len(bodies) == 2
    for body in bodies:
        with pytest.raises(VerificationError, match="no barrier between"):
            simulate(replace(nest, body=body), arrays, [])


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize("seed", range(300, 310))
def test_random_program_matches_numpy(seed, target):
    with td.Context(DEV="SIM", TARGET=target):
        assert not (report := failure(seed)), report
