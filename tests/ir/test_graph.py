"""Graph nodes, their text and their verifier."""

import numpy as np
import pytest

from treadle.ir.dtype import dtypes
from treadle.ir.node import Node, graph_text, iota, verify_graph
from treadle.ir.ops import Op, Span, Window
from treadle.support.errors import VerificationError


def parameter(*shape, dtype=dtypes.float32, device="REF"):
    return Node(Op.PARAMETER, (), 0, shape, dtype, device)


X = parameter(2, 6)


def test_shapes_follow_numpy():
    array = np.zeros(X.shape)
    cases = [
        (X.reshape((3, 1, 4)).permute((2, 0, 1)), array.reshape(3, 1, 4).transpose(2, 0, 1)),
        (X.expand((5, 2, 6)), np.broadcast_to(array, (5, 2, 6))),
        (X.slice(1, Span(5, 3, -2)), array[:, ::-2]),
        (X.pad(0, 1, 2, 0), np.pad(array, ((1, 2), (0, 0)))),
        (X.apply(Op.CONCATENATE, X, X, arg=1), np.concatenate([array] * 3, 1)),
        (X.apply(Op.WINDOW, arg=(Window(1, 3, 2),)), np.lib.stride_tricks.sliding_window_view(array, 3, 1)[:, ::2]),
        (X.reduce(Op.ADD, [1]), array.sum(1, keepdims=True)),
    ]
    assert [node.shape for node, _ in cases] == [expected.shape for _, expected in cases]
    verify_graph([node for node, _ in cases])


def test_text_names_each_value_once_with_its_type():
    counts = iota(6, dtypes.int32, "REF").cast(dtypes.float32)
    is_less = counts.apply(Op.LT, counts.filled(2.5))
    assert graph_text([is_less, counts]).splitlines() == [
        "%0: int32[6] = iota()",
        "%1: float32[6] = cast(%0, float32)",
        "%2: float32[6] = constant(2.5)",
        "%3: bool[6] = lt(%1, %2)",
        "return %3, %1",
    ]


@pytest.mark.parametrize("field", ["op", "sources", "arg", "shape", "dtype", "device", "origin", "anything_else"])
def test_a_node_is_frozen(field):
    with pytest.raises((AttributeError, TypeError)):
        setattr(X.apply(Op.EXP), field, None)


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (X.apply(Op.ADD), "number of sources"),
        (X.apply(Op.ADD, parameter(2, 5)), "mixes shapes"),
        (X.apply(Op.ADD, parameter(2, 6, dtype=dtypes.int32)), "mixes dtypes"),
        (X.apply(Op.ADD, parameter(2, 6, device="CPU")), "mixes devices"),
        (X.reshape((5,)), "number of elements"),
        (X.expand((4, 6)), "does not broadcast"),
        (X.apply(Op.UPDATE, X, arg=(Span(0, 2), Span(0, 3))), "does not fill"),
        (Node(Op.NEG, (X,), None, (6, 2), X.dtype, "REF"), "wrong shape"),
        (Node(Op.LT, (X, X), None, X.shape, X.dtype, "REF"), "wrong dtype"),
    ],
)
def test_the_verifier_finds_a_fault_below_the_output(node, complaint):
    with pytest.raises(VerificationError, match=complaint):
        verify_graph([node.apply(Op.ALIAS)])


def test_a_long_chain_is_printed_verified_and_freed_without_recursion():
    node = X
    for _ in range(20_000):
        node = node.apply(Op.NEG)
    verify_graph([node])
    assert graph_text([node]).endswith("return %20000")
