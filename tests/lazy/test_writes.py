"""Laziness never changes a result: a value is what it would be had every line run when it was written."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

from treadle import Tensor, WriteError, counters

BASE = normal(6, 6)
POSITIONS = np.arange(36).reshape(6, 6)
VIEWS = {
    "slice": (lambda x: x[1:5:2, ::-1],) * 2,
    "element": (lambda x: x[2, 3, ...],) * 2,
    "reshape": (lambda x: x.reshape(4, 9),) * 2,
    "reshaped transpose": (lambda x: x.T.reshape(4, 9)[1:, 2:7],) * 2,
    "flip": (lambda x: x.flip(0), lambda a: a[::-1]),
    "chunk": (lambda x: x.chunk(2, 1)[1].unsqueeze(0), lambda a: a[None, :, 3:]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_view_and_base_see_each_others_writes(name):
    base, expected, places = Tensor(BASE), BASE.flatten(), VIEWS[name][1](POSITIONS)
    view = VIEWS[name][0](base)
    view.realize()
    base *= 2
    expected *= 2
    assert_same(view, expected[places])
    view += 1
    expected[places] += 1
    assert_same(base, expected.reshape(6, 6))


def test_values_do_not_see_later_writes():
    base = Tensor(BASE)
    values = [base.clone(), base.detach(), base.contiguous(), base.float(), +base, base * 1, base[[0, 1, 2, 3, 4, 5]]]
    base.assign(0.0).realize()
    for value in values:
        assert_same(value, BASE)


def test_writing_a_value_leaves_its_source():
    base = Tensor(BASE)
    for value in (base.clone().realize(), base.contiguous().realize(), Tensor.zeros(6, 6).assign(base).realize()):
        value *= 2
        assert_same(value, BASE * 2)
        assert_same(base, BASE)


def test_expanded_view_sees_writes_and_refuses_them():
    base = Tensor([[1], [2]])
    view = base.expand(2, 3)
    base += 1
    assert view.tolist() == [[2] * 3, [3] * 3]
    with pytest.raises(WriteError, match="expand"):
        view[0] = 5
    assert base.tolist() == [[2], [3]]


@pytest.mark.parametrize("size", [7, 400])
def test_write_may_read_other_elements_of_its_target(size):
    expected = normal(size, size)
    x = Tensor(expected)
    x.assign(x.T).realize()
    expected = expected.T.copy()
    for each in (x, expected):
        each[1:] = each[:-1]
        np.asarray(each)
        each += each[::-1, ::-1]
        np.asarray(each)
        each -= each[0]
    assert_same(x, expected)


def test_update_by_a_product_that_reads_the_target():
    weights, inputs, errors = normal(70, 70), normal(1100, 70), normal(1100, 70, seed=1)
    w = Tensor(weights)
    w -= Tensor(inputs).T @ Tensor(errors)
    expected = weights - inputs.T.astype(float) @ errors
    assert_close(w, expected, atol=2e-4)
    w @= w
    assert_close(w, expected @ expected, atol=5e-2)


def test_swap_computed_together():
    a, b = Tensor(BASE), Tensor(-BASE)
    old = a.clone()
    a.assign(b * 2)
    b.assign(old * 3)
    del old
    Tensor.realize(a, b)
    assert_same(a, BASE * -2)
    assert_same(b, BASE * 3)


def test_versions_keep_their_values_in_any_order_of_reading():
    x, versions = Tensor([1, 2, 3]), []
    for _ in range(4):
        versions.append(x * 10)
        x += 1
    for step in (2, 0, 3, 1):
        x.realize()
        assert versions[step].tolist() == [10 * (each + step) for each in (1, 2, 3)]


def test_writes_to_constants_and_0_d_and_empty_tensors():
    zeros, scalar, empty = Tensor.zeros(3), Tensor(2.0), Tensor.zeros(0, 3)
    zeros[1] = scalar
    scalar[...] = 5
    empty[:, 1] = 1
    assert (zeros.tolist(), scalar.item(), empty.numpy().shape) == ([0, 2, 0], 5, (0, 3))


def test_replace_changes_the_dtype_for_views_too():
    x = Tensor([1.5, 2.5])
    view = x[1:]
    x.replace(x.int())
    assert (view.dtype, view.tolist()) == (x.dtype, [2])


def test_computed_history_is_freed():
    x = Tensor(normal(100, 100))
    before = counters.live_bytes
    for _ in range(20):
        x = (x * 0.5 + 1).realize()
    assert counters.live_bytes == before
