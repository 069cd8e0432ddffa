"""Long scatters and long checks of indices."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor
from treadle.kernel.ir.stages import GRID, of_type, volume


def positions(count, size):
    return np.random.default_rng(0).integers(-size, size, count).astype(np.int32)


def test_a_segment_sum_is_shared_out_and_does_not_depend_on_the_threads():
    base, index, values = normal(50), positions(70_001, 50), normal(70_001)
    expected, found = base.astype(np.float64), []
    np.add.at(expected, index, values)
    for threads in (1, 3):
        with Context(THREADS=threads):
            found.append(Tensor(base).scatter_reduce(0, Tensor(index), Tensor(values), "sum").realize())
    assert_close(found[0], expected, 1e-5, 1e-4)
    assert_same(found[0], found[1].numpy())


def test_a_long_scatter_of_rows_finds_their_maxima():
    base, index, values = normal(900, 9), positions(8003, 900), normal(8003, 9)
    expected = base.copy()
    np.maximum.at(expected, index, values)
    assert_same(Tensor(base).scatter_reduce(0, Tensor(index)[:, None].expand(-1, 9), Tensor(values), "amax"), expected)


@pytest.mark.parametrize(("count", "table"), [(1 << 20, (1000,)), (1 << 17, (500, 64))])
def test_a_long_scatter_fills_the_cores_and_stores_no_positions(count, table):
    index, values = Tensor.empty(count, dtype="int32"), Tensor.empty(count, *table[1:])
    with Context(TARGET="avx2", THREADS=64):
        plan = td.plan(Tensor.empty(*table).index_add(0, index, values))
        (scatter,) = (call for call in plan.calls if "scatter" in call.name)
        assert volume(of_type(scatter._kernel.axes, *GRID)) >= 64 and plan.scratch_bytes < values.nbytes() // 2


def test_a_long_check_names_the_index_at_fault():
    table, index = normal(50), positions(40_000, 50)
    assert_same(Tensor(table)[Tensor(index)], table[index])
    for wrong in (50, -51):
        index[31_234] = wrong
        with pytest.raises(IndexError, match=f"index {wrong} is out of range for an axis of size 50"):
            Tensor(table)[Tensor(index)].realize()


def test_index_add_names_what_is_wrong():
    x = Tensor(normal(4, 3))
    with pytest.raises(td.ShapeError, match=r"source of shape \(2, 3\).* got \(4, 3\)"):
        x.index_add(0, Tensor([0, 1]), x)
    with pytest.raises(td.ShapeError, match="vector as its index"):
        x.index_add(0, Tensor([[0, 1]]), x[:2])
    with pytest.raises(td.DTypeError, match="cannot add float32 values to a int32"):
        x.int().index_add(0, Tensor([0, 1]), x[:2])
