"""Each rule leaves the expected ops, and the same values as NumPy."""

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

from treadle import Tensor
from treadle.ir.node import topological_order, verify_graph
from treadle.ir.ops import Kind
from treadle.lazy.snapshot import Snapshot
from treadle.passes.multiply_adds import contract_multiply_adds
from treadle.passes.simplify import simplify

VALUES = normal(6, 8)


def frozen(*tensors):
    return Snapshot().freeze([tensor._value for tensor in tensors])


def ops_of(nodes):
    verify_graph(nodes)
    return " ".join(node.op.name.lower() for node in topological_order(nodes) if node.op.kind is not Kind.LEAF)


def written(x, view):
    view(x)[...] = 7.0
    return x


CASES = {
    "transposing twice": (lambda x: x.T.T, ""),
    "reshaping twice": (lambda x: x.reshape(4, 12).reshape(48), "reshape"),
    "reshaping back": (lambda x: x.reshape(48).reshape(6, 8), ""),
    "slicing twice": (lambda x: x[1:, ::2][::2, 1:], "slice"),
    "flipping twice": (lambda x: x[::-1][::-1], ""),
    "times one": (lambda x: x * 1, ""),
    "equal nodes": (lambda x: (x + 2) * (x + 2), "add mul"),
    "empty": (lambda x: x[:0] + 1, ""),
    "sum of nothing": (lambda x: x[:0].sum(0), ""),
    "writing everything": (lambda x: written(x, lambda x: x[:, :]), ""),
    "writing nothing": (lambda x: written(x, lambda x: x[:0]), ""),
    "writing to a slice of a slice": (lambda x: written(x, lambda x: x[1:][::2]), "update"),
    "writing to a transpose": (lambda x: written(x, lambda x: x.T[2:4]), "update"),
    "writing to part of a row": (lambda x: written(x, lambda x: x[2][1:5]), "update"),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    expression, ops = CASES[name]
    result = expression(Tensor(VALUES))
    assert ops_of(simplify(frozen(result))) == ops
    assert_same(result, expression(VALUES.copy()))


@pytest.mark.parametrize(
    ("dtype", "divisor", "is_checked"), [("uint32", 6, False), ("uint32", 7, True), ("int32", 6, True)]
)
def test_only_an_unsigned_remainder_by_the_size_needs_no_check(dtype, divisor, is_checked):
    indices = np.array([40, 3, 12, 5], dtype)
    result = Tensor(VALUES)[Tensor(indices).fmod(divisor)]
    assert ("check" in ops_of(simplify(frozen(result)))) == is_checked
    assert_same(result, VALUES[indices % divisor])


def test_work_is_done_before_broadcasting():
    result = Tensor(VALUES[:1]).expand(5, 8).exp()
    assert ops_of(simplify(frozen(result))) == "exp expand"
    assert_close(result, np.exp(VALUES[[0] * 5]))


@pytest.mark.parametrize("expression", [lambda x: x * 0, lambda x: x - x, lambda x: x + 0, lambda x: x[:, None].sum(1)])
def test_special_values_keep_their_meaning(expression):
    values = np.array([np.inf, np.nan, -0.0, -1.0], np.float32)
    with np.errstate(invalid="ignore"):
        expected = expression(values)
    assert list(map(repr, expression(Tensor(values)).tolist())) == list(map(repr, expected.tolist()))


def test_a_product_is_contracted_only_where_nothing_else_reads_it():
    x = Tensor(VALUES)
    product = x * x
    total = product + x
    assert ops_of(contract_multiply_adds(frozen(total))) == "fma"
    assert ops_of(contract_multiply_adds(frozen(total, product))) == "mul add"
    assert_same(total.realize(product), VALUES * VALUES + VALUES)
