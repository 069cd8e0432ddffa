"""`ragged_dot`, against a product for each row."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor


def with_gradients(x, weights, sizes, upstream):
    result = x.ragged_dot(weights, sizes)
    return result, *(result * upstream).sum().gradient(x, weights)


def check(function, rows, sizes, terms=9, columns=17):
    x, weights, upstream = normal(rows, terms), normal(len(sizes), terms, columns), normal(rows, columns, seed=1)
    ends = np.cumsum(sizes)
    member = (np.arange(rows)[:, None] >= ends - sizes) & (np.arange(rows)[:, None] < ends)
    found = function(Tensor(x), Tensor(weights), Tensor(np.array(sizes, np.int32)), Tensor(upstream))
    assert_close(found[0], np.einsum("mg,mk,gkn->mn", member, x, weights), 1e-4, 1e-4)
    assert_close(found[1], np.einsum("mg,mn,gkn->mk", member, upstream, weights), 1e-4, 1e-4)
    assert_close(found[2], np.einsum("mg,mk,mn->gkn", member, x, upstream), 1e-4, 1e-4)


@pytest.mark.parametrize("settings", [{}, {"DEV": "SIM", "TARGET": "sm_80"}], ids=["cpu", "gpu"])
def test_new_group_sizes_compile_nothing(settings):
    function = td.jit(with_gradients)
    with Context(**settings):
        check(function, 50, [17, 17, 16])
        td.counters.reset()
        for sizes in ([0, 50, 0], [3, 0, 20], [40, 40, 40]):
            check(function, 50, sizes)
    assert td.counters.compiled == 0


def test_any_number_of_rows_and_groups():
    function = td.jit(with_gradients, dynamic=True)
    with Context(DEV="REF"):
        for rows, sizes in [(7, [1, 1, 5]), (9, [5, 0, 4]), (2, [0, 1, 0, 0, 1]), (0, [0, 0]), (3, []), (300, [299])]:
            check(function, rows, sizes)


def test_unsigned_sizes_need_no_check_and_are_cut_at_the_last_row():
    x, weights = normal(5, 3), normal(3, 3, 2)
    with Context(DEV="REF"):
        result = Tensor(x).ragged_dot(Tensor(weights), Tensor(np.array([2, 2**64 - 1, 1], np.uint64)))
        assert_close(result, np.r_[x[:2] @ weights[0], x[2:] @ weights[1]])
    sizes = Tensor.empty(3, dtype="uint32")
    assert "check_indices" not in str(td.plan(Tensor(x).ragged_dot(Tensor(weights), sizes)))


def test_values_that_are_not_finite_stay_in_their_group():
    x, weights = normal(12, 3), normal(3, 3, 2)
    x[0], x[11], weights[0], weights[2] = np.nan, np.nan, np.inf, np.inf
    with Context(DEV="REF"):
        result, rows, matrices = with_gradients(Tensor(x), Tensor(weights), Tensor([5, 6, 0]), 1)
    assert_close(result[5:], np.r_[x[5:11] @ weights[1], [[0, 0]]])
    assert_close(rows[5:], np.r_[np.ones((6, 2)) @ weights[1].T, [[0, 0, 0]]])
    assert_same(matrices[2], np.zeros((3, 2)))


def test_no_matrix_is_copied_for_a_tile():
    x, weights = Tensor.empty(2048, 512), Tensor.empty(8, 512, 512)
    with Context(TARGET="avx2", THREADS=64):
        plan = td.plan(*with_gradients(x, weights, Tensor.empty(8, dtype="int32"), Tensor.empty(2048, 512)))
    assert plan.scratch_bytes < 32 * weights[0].nbytes()  # There are at least 32 tiles.


def test_bad_operands_are_named():
    x, weights = Tensor(normal(5, 3)), Tensor(normal(2, 3, 4))
    for operands in [(x, weights, [1, 2, 2]), (x.T, weights, [1, 2]), (x, weights[0], [1, 2])]:
        with pytest.raises(td.ShapeError, match=r"ragged_dot needs rows \(m, k\)"):
            Tensor.ragged_dot(*operands)
    with pytest.raises(td.DTypeError, match="integer group sizes"):
        x.ragged_dot(weights, Tensor([2.0, 3.0]))
    with pytest.raises(td.ArgumentError, match="0 or more, got -1"):
        x.ragged_dot(weights, [-1, 3])
    with Context(DEV="REF"), pytest.raises(IndexError, match="index -1 "):
        Tensor(normal(5, 3)).ragged_dot(Tensor(normal(2, 3, 4)), Tensor([-1, 3])).realize()
