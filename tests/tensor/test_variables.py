"""Run-time integers as indices, slice bounds and sizes."""

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor, Variable

BASE = normal(20, 20)
N = Variable("n", 1, 19)
EXPRESSIONS = {
    "index": lambda x, n: x[n] + x[-n] + x[:, n - 10],
    "moving slice": lambda x, n: x[n - 1 : n + 1],
    "strided size": lambda x, n: x[n::2, :n] * 2,
    "arithmetic": lambda x, n: x[0] * n + (2 * n + 1),
    "sum": lambda x, n: x[:n].sum(0),
    "mean": lambda x, n: x[:n, :n].mean(),
    "softmax": lambda x, n: x[:, :n].softmax(1),
    "argmax": lambda x, n: x[:, :n].argmax(1),
    "cumsum": lambda x, n: x[:, :n].cumsum(1),
    "inner size": lambda x, n: x[:, :n] @ x[:n],
    "outer sizes": lambda x, n: x[:n] @ x[:, n:],
    "reshape": lambda x, n: x[:, :n].contiguous().reshape(n, 20),
    "flip": lambda x, n: x[:n].flip(0),
    "roll": lambda x, n: x.roll(n, 1),
    "tril": lambda x, n: x.tril(n - 10),
    "expand": lambda x, n: x[:1].expand(n, 20).sum(0),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_one_compilation_serves_every_value(name):
    compiled = set()
    for value in (7, 1, 19, 16):
        expected = EXPRESSIONS[name](torch.from_numpy(BASE).double(), value)
        assert_close(EXPRESSIONS[name](Tensor(BASE), N.bind(value)), expected)
        compiled.add(td.counters.compiled)
    assert len(compiled) == 1


@pytest.mark.parametrize("value", [0, 5, 20])
def test_sizes_in_creation_joining_and_padding(value):
    n, x = Variable("n", 0, 20).bind(value), Tensor(BASE[0])
    assert_same(Tensor.arange(n) + Tensor.ones(n), np.arange(value) + 1)
    assert_same(x[n:].cat(x[:n]), np.roll(BASE[0], -value))
    assert_same(x[:n].pad((1, 20 - n)), np.pad(BASE[0, :value], (1, 20 - value)))
    assert_close(x[:n].sum(), BASE[0, :value].sum())
    assert len(x[:n]) == value


def test_each_bind_is_a_separate_value():
    x = Tensor(BASE)
    assert_same(x[N.bind(3)] - x[N.bind(5)], BASE[3] - BASE[5])
    assert_same(x[: N.bind(4)] + x[1 : N.bind(5)], BASE[:4] + BASE[1:5])


def test_writes_at_variable_places():
    x, expected = Tensor(BASE), BASE.copy()
    for value in (3, 19):
        for each, n in ((x, N.bind(value)), (expected, value)):
            each[n] = 1.0
            each[:n, 2] += each[:n, 0]
        assert_same(x, expected)


def test_what_lies_beyond_the_size_is_never_seen():
    values = np.where(np.arange(20) < 6, BASE, np.nan)
    x = Tensor(values)[:, : N.bind(6)]
    assert_close(x @ x.T, BASE[:, :6] @ BASE[:, :6].T)
    assert_same(x.max(1), BASE[:, :6].max(1))
    with pytest.raises(IndexError, match="index 6 is out of range for an axis of size 6"):
        x[:, Tensor([6])].numpy()


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: N.bind(20), IndexError, "'n' takes values from 1 to 19, got 20"),
        (lambda x: x[N.bind(15) + 5], IndexError, "index 20 is out of range for an axis of size 20"),
        (lambda x: x[: 2 * N.bind(11)], IndexError, "slice :22 is out of range"),
        (lambda x: x[: N.bind(3)] + x[: N.bind(4)], td.ShapeError, r"got \(3, 20\) and \(4, 20\)"),
        (lambda x: x[: N.bind(1) - 1].max(0), td.ShapeError, r"max needs elements .* \(0, 20\)"),
    ],
)
def test_bound_value_is_checked(action, error, message):
    with pytest.raises(error, match=message):
        action(Tensor(BASE))
