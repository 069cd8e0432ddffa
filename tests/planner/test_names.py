"""Calls are named after what they compute, and the names change nothing else."""

import re
import sys

import pytest

import treadle as td
from treadle import Context, Tensor

CASES = {
    "matmul": lambda x, w: x @ w,
    "matmul_gelu": lambda x, w: (x @ w + w[0]).gelu(),
    "matmul_relu": lambda x, w: (x @ w).relu(),
    "conv": lambda x, w: x.reshape(1, 2, 8, 8).conv2d(w.reshape(32, 2, 2, 2).contiguous().realize()),
    "max_pool": lambda x, w: x.reshape(1, 2, 8, 8).max_pool2d(2),
    "softmax": lambda x, w: x.softmax(-1),
    "sum": lambda x, w: x.sum(1),
    "mul_sum": lambda x, w: (x * x).sum(1),
    "exp_add": lambda x, w: x.exp() + 1,
    "cumsum": lambda x, w: x.cumsum(1),
    "copy": lambda x, w: x.T.contiguous(),
}


def operands():
    return Tensor.empty(8, 16).realize(), Tensor.empty(16, 16).realize()


@pytest.mark.parametrize("name", CASES)
def test_without_origins_the_structure_gives_the_name(name):
    assert [(call.name, call.line) for call in td.plan(CASES[name](*operands())).calls] == [(name, "")]


def test_with_origins_the_methods_and_the_line_give_it_and_the_code_is_the_same(capsys):
    x, w = operands()
    with Context(DEBUG=2):
        result, number = x.linear(w).silu(), sys._getframe().f_lineno
    (call,) = td.plan(result).calls
    assert (call.name, call.line) == ("linear_silu", f"test_names.py:{number}")
    assert repr(call).endswith(f"  # {call.line}")
    assert call.source == td.plan(x.linear(w).silu()).calls[0].source
    with Context(DEBUG=2):
        result.realize()
    assert re.search(rf"linear_silu\[.* GB/s  {call.line}$", capsys.readouterr().err, re.MULTILINE)


def test_a_gradient_is_named_after_what_it_differentiates():
    x, w = operands()
    w.requires_grad = True
    with Context(DEBUG=2):
        (gradient,) = (x @ w).sum().gradient(w)
    assert td.plan(gradient).calls[-1].name == "matmul_backward"


def test_names_are_distinct_through_loops_too():
    x, w = operands()
    last, _ = td.scan(lambda carry, row: (carry @ w, None), x @ w @ w, w)
    first, second, *_, loop = td.plan(last).calls
    assert [first.name, second.name, loop.name, loop.calls[0].name] == ["matmul", "matmul_2", "loop_16", "matmul_3"]
