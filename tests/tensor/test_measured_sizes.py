"""Ops whose size depends on data, against PyTorch: in plain code, and from one trace of a jitted function."""

import itertools
import math

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, assert_same
from tensor.varying import listed

import treadle as td
from treadle import ArgumentError, DTypeError, ShapeError, Tensor, TraceError


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].cumsum(0)
    y[x > 0] += 1
    return y


def counts(x):
    return (x[:, 0] * 2).clamp(0).long()


CASES = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "masked_select": lambda x: x.masked_select(x > 0),
    "mask": lambda x: (x[x > 0], x[x > 0].sum(), x[x > 0].flip(0)),
    "mask of rows": lambda x: (x[x[:, 0] > 0], x[:, x[0] > 0], x[x[:, 0] > 0, 1:]),
    "mask beside positions": lambda x: x[None][[0], x > 0],
    "mask of one element": lambda x: x[x[0, 0] > 0],
    "assignment": assigned,
    "repeat_interleave": lambda x: (x.repeat_interleave(counts(x), 0), x.repeat_interleave(counts(x)[0])),
    "unique": lambda x: x.clamp(0).ceil().int().unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: (x > 0).int().unique(return_inverse=True, return_counts=True, dim=0),
    "unique columns": lambda x: (x[:, None] > 0).int().unique(return_inverse=True, return_counts=True, dim=-1),
}


def inputs(shapes):
    """With some, none, one and all of the elements positive."""
    rng = np.random.default_rng(0)
    for shape, positives in zip(shapes, (7, 0, 1, 99)):
        signs = np.where(np.arange(math.prod(shape)) < positives, 1, -1)
        signs[1:] = rng.permutation(signs[1:])
        yield (rng.uniform(0.6, 2, shape) * signs.reshape(shape)).astype(np.float32)


def compare(function, ours, values):
    """`ours` gives the results and the gradient of their squares."""
    x, leaf = Tensor(values, requires_grad=True), torch.from_numpy(values).requires_grad_()
    (results, inside), expected = ours(x), listed(function(leaf))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted.detach().numpy())
    (wanted,) = torch.autograd.grad(squares(expected, leaf), leaf)
    assert_close(inside, wanted.numpy())
    assert_close(squares(results, x).gradient(x)[0], wanted.numpy())


def squares(results, x):
    return sum((each * each).sum() for each in (x, *results) if each.requires_grad)


@pytest.mark.parametrize(
    ("name", "mode"), [*itertools.product(CASES, ["plain", "dynamic"]), ("assignment", "jit"), ("unique", "jit")]
)
def test_against_pytorch(name, mode, on_ref):
    calls = []

    def ours(x):
        calls.append(None)
        results = listed(CASES[name](x))
        return results, squares(results, x).gradient(x)[0]

    function = ours if mode == "plain" else td.jit(ours, dynamic=mode == "dynamic")
    for values in inputs([(5, 3)] * 4 if mode == "jit" else [(5, 3), (3, 3), (2, 4), (7, 2)]):
        compare(CASES[name], function, values)
    assert len(calls) == (4 if mode == "plain" else 1)


def test_compiled():
    f = td.jit(lambda x: x[x > 0] * 2, dynamic=True)
    for values in inputs([(5, 3), (3, 3), (2, 4)]):
        assert_same(f(Tensor(values)), values[values > 0] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_unique_of_many_values_that_share_hash_slots(dtype, on_ref):
    values = np.random.default_rng(0).integers(-30_000, 30_000, 140_000).astype(dtype)
    if dtype is np.float32:
        values[[3, 5, 70_000, 90_000]] = -0.0, np.nan, np.nan, 0.0
    x = Tensor(values)
    expected = np.unique(values, return_index=True, return_inverse=True, return_counts=True, equal_nan=False)
    distinct, inverse, counts = x.unique(return_inverse=True, return_counts=True)
    assert distinct.numpy().tobytes() == values[expected[1]].tobytes()
    np.testing.assert_array_equal(inverse.numpy(), expected[2])
    np.testing.assert_array_equal(counts.numpy(), expected[3])


def test_unique_of_special_values(on_ref):
    values = np.array([math.nan, 2, -0.0, math.inf, 0, 2, math.nan, -1], np.float32)
    for given in (values[1:6], values[:0], values[1], values > 0):
        expected = torch.from_numpy(np.asarray(given)).unique(return_counts=True)
        for result, wanted in zip(Tensor(given).unique(return_counts=True), expected):
            assert_same(result, wanted.numpy())
    distinct, inverse = Tensor(values).unique(return_inverse=True)
    assert_same(distinct, np.unique(values, equal_nan=False))
    assert_same(distinct[inverse], values)


def test_the_gradient_of_unique_goes_to_the_first(on_ref):
    x = Tensor([3.0, 1.0, 3.0, 2.0, 1.0], requires_grad=True)
    assert (x.unique() * [10, 20, 30]).sum().gradient(x)[0].tolist() == [30, 10, 0, 20, 0]


def test_a_mask_that_is_the_same_in_every_call_serves_in_vmap(on_ref):
    values = np.arange(6).reshape(2, 3)
    assert_same(td.vmap(lambda row: row[Tensor([1, 0, 1]) > 0])(Tensor(values)), values[:, ::2])
    with pytest.raises(TraceError, match="depends on data"):
        td.vmap(lambda row: row[row > 0])(Tensor(values))


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit])
def test_bad_input(wrap, on_ref):
    repeat, x = wrap(lambda x, counts: x.repeat_interleave(counts)), Tensor([1, 2, 3])
    assert repeat(x, Tensor([2, 0, 1])).tolist() == [1, 1, 3]
    with pytest.raises(ArgumentError, match="counts of 0 or more"):
        repeat(x, Tensor([2, -1, 1]))
    with pytest.raises(ShapeError, match=r"shape \(2,\) to \(3,\)"):
        repeat(x, Tensor([2, 1]))
    with pytest.raises(DTypeError, match="integer counts"):
        repeat(x, x.float())
    with pytest.raises(ShapeError, match="elements along the others"):
        wrap(lambda x: x.unique(dim=0))(Tensor.zeros(3, 0))

    def assign(x):
        x[x > 1] = Tensor([7, 8, 9])

    with pytest.raises(ShapeError, match=r"shape \(3,\) to \(2,\)"):
        wrap(assign)(x)
