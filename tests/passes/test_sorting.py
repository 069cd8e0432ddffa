"""Sorts, selections and searches against NumPy, and the kernels that they become."""

from dataclasses import replace

import numpy as np
import pytest
from tensor.oracle import EVERY_DTYPE, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable
from treadle.backends.reference.evaluator import evaluate_graph
from treadle.ir.node import parameter, topological_order, verify_graph
from treadle.ir.ops import Op, Ordering, Searching, Span
from treadle.passes.sorting.lowering import lower_sorts
from treadle.targets.target import target_for

AVX2 = target_for("avx2", 1)


def awkward(shape, dtype=td.dtypes.float32):
    """Random values, of which half are the dtype's edge cases, so that there are many ties."""
    rng = np.random.default_rng(sum(shape))
    if dtype.is_float:
        values, edges = rng.normal(size=shape), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]
    else:
        values = rng.integers(dtype.min, dtype.max, shape, dtype.numpy, endpoint=True)
        edges = [dtype.min, dtype.max, 0, 1]
    edges = np.array(edges, dtype.numpy)
    return np.where(rng.random(shape) < 0.5, values.astype(dtype.numpy), edges[rng.integers(len(edges), size=shape)])


def stable_order(values, descending=False):
    ranks = np.unique(values if values.dtype.kind in "biu" else values.astype(float), return_inverse=True)[1]
    return np.argsort(-ranks if descending else ranks, kind="stable")


def in_numpy(node, *arrays, target=AVX2):
    """What the ops that `node` is lowered to give. It takes no compilation, so many sizes can be tried."""
    lowered = lower_sorts([node], target)
    verify_graph(lowered)
    assert not {each.op for each in topological_order(lowered)} & {Op.SORT, Op.SEARCH}
    return evaluate_graph(lowered, lambda each: arrays[each.arg], {})[0]


def check_lowering(shape, count, dtype=td.dtypes.float32, descending=False):
    values = awkward(shape, dtype)
    order = parameter(shape, dtype, "CPU", 0).apply(Op.SORT, arg=Ordering(1, descending, td.dtypes.int32))
    found = in_numpy(order.slice(1, Span(0, count)), values)
    np.testing.assert_array_equal(found, stable_order(values, descending)[:, :count])


def kernels_of(calls):
    return [each for call in calls for each in (kernels_of(call.calls) if hasattr(call, "calls") else [call])]


@pytest.mark.parametrize("shape", [(2, 2), (3, 128), (1, 129), (2, 512), (17, 130), (16, 513)], ids=str)
def test_a_sort_is_stable(shape):
    check_lowering(shape, shape[1])


@pytest.mark.parametrize(
    ("shape", "l2_bytes", "chunks"), [((131, 129), 64 << 10, 9), ((1, 4097), 32 << 10, 8)], ids=str
)
def test_many_rows_or_a_long_one_are_sorted_in_chunks_that_fit_the_cache(shape, l2_bytes, chunks):
    values, small = awkward(shape), replace(AVX2, l2_bytes=l2_bytes)
    order = parameter(shape, td.dtypes.float32, "CPU", 0).apply(Op.SORT, arg=Ordering(1, False, td.dtypes.int32))
    loops = [node.arg for node in topological_order(lower_sorts([order], small)) if node.op is Op.LOOP]
    assert loops[0].trips == chunks
    np.testing.assert_array_equal(in_numpy(order, values, target=small), stable_order(values))


@pytest.mark.parametrize(("size", "count"), [(9, 1), (30, 7), (64, 2), (300, 50), (3001, 3), (4100, 50), (1100, 130)])
def test_a_selection_is_the_start_of_the_sort(size, count):
    check_lowering((3, size), count, descending=True)


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_every_dtype_is_ordered_to_its_extremes(dtype):
    check_lowering((2, 40), 40, dtype)
    check_lowering((2, 40), 3, dtype, descending=True)
    if dtype.itemsize == 8:  # These do not fit in a word beside their positions.
        check_lowering((16, 129), 129, dtype, descending=True)


@pytest.mark.parametrize("size", [0, 1, 15, 16, 300])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_follows_the_order_of_the_sort(size, side):
    row, values = np.sort(awkward((size,))), awkward((50,))
    operands = [parameter(each.shape, td.dtypes.float32, "CPU", number) for number, each in enumerate([row, values])]
    search = operands[0].apply(Op.SEARCH, operands[1], arg=Searching(side == "right", td.dtypes.int32))
    np.testing.assert_array_equal(in_numpy(search, row, values), np.searchsorted(row, values, side))


@pytest.mark.parametrize(
    ("shape", "count", "most"), [((1 << 24,), 1 << 24, 23), ((1024, 1000), 1000, 9), ((16, 1 << 22), 50, 20)], ids=str
)
def test_the_kernels_are_few_whatever_the_size(shape, count, most):
    with Context(NOOPT=1):
        assert len(kernels_of(td.plan(Tensor.empty(*shape).topk(count)[1]).calls)) <= most


def test_one_trace_sorts_every_length():
    traces = []

    @td.jit(dynamic=True)
    def order(x):
        traces.append(x)
        return x.argsort(descending=True)

    for size in (300, 512, 513, 1024):
        values = awkward((size,))
        assert_same(order(Tensor(values)), stable_order(values, descending=True))
    assert len(traces) == 1


def test_a_selection_from_a_row_whose_length_varies():
    values, best = awkward((2, 3000)), td.jit(lambda x, size: x[:, :size].topk(9)[1])
    for size in (9, 10, 1024, 3000):
        found = best(Tensor(values), Variable("size", 0, 3000).bind(size))
        assert_same(found, stable_order(values[:, :size], descending=True)[:, :9])


def test_the_length_of_a_sort_may_depend_on_the_index_of_a_loop():
    values = normal(16, 300)
    x = Tensor(values)

    def median(i):
        return x[:, : 100 * i + 100].argsort()[:, 50 * i + 50]

    expected = [stable_order(values[:, :size])[:, size // 2] for size in (100, 200, 300)]
    assert_same(td.loop(3, median), expected)


def test_a_gpu_sorts_without_races():
    values = awkward((16, 130))
    with Context(DEV="SIM", TARGET="sm_80"):
        assert_same(Tensor(values).argsort(), stable_order(values))


def test_sorts_and_searches_under_vmap_and_on_shards():
    values, sought = normal(4, 6).round(), normal(4, 5, seed=1).round()
    rows = np.sort(values)
    places = np.stack([np.searchsorted(row, own) for row, own in zip(rows, sought)])
    with Context(DEV="REF"):
        assert_same(td.vmap(Tensor.argsort)(Tensor(values)), stable_order(values))
        assert_same(td.vmap(Tensor.searchsorted)(Tensor(rows), Tensor(sought)), places)
        for axis in range(2):
            x, y, z = (Tensor(each).shard(("REF:0", "REF:1"), axis) for each in (values, rows, sought))
            assert_same(x.argsort(), stable_order(values))
            assert_same(y.searchsorted(z), places)
