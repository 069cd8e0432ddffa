"""A general graph gives back each graph that it serves, and serves no other."""

import numpy as np
import pytest
from tensor.oracle import normal

from treadle import Tensor, dtypes
from treadle.backends.reference.evaluator import evaluate_graph
from treadle.ir.node import graph_text, verify_graph
from treadle.ir.ops import Op
from treadle.lazy.evaluation import gather_work
from treadle.passes.generalising.general import generalise
from treadle.passes.generalising.skeleton import taken_apart


def graph_of(tensor):
    return gather_work([tensor._value]).recording.graph


def general_of(program, examples):
    graphs = [graph_of(program(*example)) for example in examples]
    skeletons, numbers = zip(*map(taken_apart, graphs))
    assert len(set(skeletons)) == 1
    general = generalise(graphs[-1], numbers)
    verify_graph(general.graph.rebuild())
    return general


def values_for(general, tensor):
    return general.values_for(taken_apart(graph_of(tensor))[1])


def assert_serves(general, tensor):
    recording = gather_work([tensor._value]).recording
    inputs = [each.buffer.memory.array(each.dtype.numpy, each.shape) for each in recording.inputs]
    variables = dict(zip(general.graph.variables, values_for(general, tensor), strict=True))
    (expected,) = evaluate_graph(recording.graph.rebuild(), lambda node: inputs[node.arg], {})
    (actual,) = evaluate_graph(general.graph.rebuild(), lambda node: inputs[node.arg], variables)
    assert (actual.shape, actual.dtype, actual.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


def data(*shape):
    return Tensor(normal(*shape))


def test_what_differs_becomes_a_variable():
    general = general_of(lambda n: data(n, 4).cat(data(1, 4)).flatten() * (n / 8), [(3,), (9,), (5,)])
    assert graph_text(general.graph.rebuild()).splitlines() == [
        "%0: float32[n0, 4] = parameter(0)",
        "%1: float32[1, 4] = parameter(1)",
        "%2: float32[n0 + 1, 4] = concatenate(%0, %1, 0)",
        "%3: float32[4*n0 + 4] = reshape(%2)",
        "%4: int64[] = size(s0)",
        "%5: int32[] = cast(%4, int32)",
        "%6: float32[] = bitcast(%5, float32)",
        "%7: float32[1] = reshape(%6)",
        "%8: float32[4*n0 + 4] = expand(%7)",
        "%9: float32[4*n0 + 4] = mul(%3, %8)",
        "return %9",
    ]


def strided_twice(n, _):
    x = data(1, 2, 4 * n + n % 3)
    return x.conv2d(data(2, 2, 3), stride=2, padding=1).conv2d(data(2, 2, 3), stride=2, padding=1).flatten()


@pytest.mark.parametrize(
    ("program", "sizes"),
    [
        (lambda n, m: data(n * m).reshape(n, m).T, 2),
        (lambda n, m: data(n, m).flatten() + data(n * m), 2),
        (lambda n, m: data(n).cat(data(m), data(n)), 2),
        (lambda n, m: data(n).pad([(m, 50 - n - m)]), 1),
        (lambda n, m: data(n, 3)[1::3].flip(0), 1),
        (lambda n, m: data(n)[Tensor([0, -1])], 1),
        (lambda n, m: data(40)[n : n + 5] + data(40)[m], 0),
        (strided_twice, 1),
    ],
)
def test_sizes_that_follow_from_others_need_no_variable_and_no_slice(program, sizes):
    general = general_of(program, [(7, 3), (12, 8), (17, 4)])
    assert general.size_count == sizes
    slices = [sum(step[0] is Op.SLICE for step in graph.steps) for graph in (general.graph, graph_of(program(7, 3)))]
    assert slices[0] == slices[1]
    for example in [(7, 3), (22, 19), (9, 2)]:
        assert_serves(general, program(*example))


def test_sizes_that_are_equal_in_no_form_are_coerced():
    def program(n, m):
        return data(2 * n, 3 * m).reshape(3 * n, 2 * m) + 1

    general = general_of(program, [(7, 3), (12, 8), (17, 4)])
    assert any(step[0] is Op.SLICE for step in general.graph.steps)
    assert_serves(general, program(5, 11))


def test_an_equality_by_accident_is_not_relied_on():
    def program(rows, columns, start, factor, term):
        return data(rows, columns)[:, start:].sum(1) * factor + term

    general = general_of(program, [(n, n, n - 2, n, n) for n in (4, 5, 7)])
    assert_serves(general, program(9, 9, 7, 0.5, 0.5))
    for broken in [(8, 9, 7, 9, 9), (9, 9, 6, 9, 9), (9, 9, 7, 9, 8)]:
        assert values_for(general, program(*broken)) is None


def test_a_constant_of_the_examples_must_stay():
    general = general_of(lambda n: data(n, 4) * 0.0, [(3,), (4,), (6,)])
    assert_serves(general, data(9, 4) * 0.0)
    assert values_for(general, data(9, 4) * -0.0) is None
    assert values_for(general, data(9, 5) * 0.0) is None


def test_a_skeleton_tells_what_is_empty_or_broadcast():
    skeletons = [taken_apart(graph_of(data(n, 3) + 1))[0] for n in (0, 1, 2, 3)]
    assert len(set(skeletons)) == 3 and skeletons[2] == skeletons[3]


@pytest.mark.parametrize("dtype", dtypes.all)
def test_a_scalar_keeps_every_bit(dtype):
    def program(value):
        return Tensor.full((3,), value, dtype=dtype).flip(0)

    general = general_of(program, [(0,), (1,), (0,)])
    for value in [dtype.min, dtype.max, *([-0.0, np.nan, 0.1, 1e-40] if dtype.is_float else [])]:
        assert_serves(general, program(value))
