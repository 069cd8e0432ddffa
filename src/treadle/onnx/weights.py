"""Internal: which of a model's stored tensors are weights, and doing once the work that depends on them alone."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection

from treadle import Context
from treadle.onnx.element_types import FourBitType, four_bit_type_of
from treadle.onnx.graph import OnnxGraph, OnnxNode, evaluate
from treadle.onnx.registry import Operator
from treadle.onnx.storage import is_codes
from treadle.onnx.values import HOST, SMALL, Array, OnnxValue

FOLDED = {"Cast", "DequantizeLinear", "Transpose", "Concat"}
"""What exporters leave between a weight and its use, and costs time on every call. A reshape costs none."""
RESIZING = {"Resize", "Upsample"}
SCALING = {"Mul", "Div", "Pow", "Sqrt", *RESIZING}
"""A single number that only these operators read is a factor, and not a weight."""


def _is_float(array: Array) -> bool:
    return not is_codes(array) and OnnxValue(known=array).dtype.is_float


def _keeps_codes(node: OnnxNode, source: Array) -> bool:
    """Whether `node` is left to each call, so that a quantised weight stays as small as it is in the file."""
    if four_bit_type_of(source) or isinstance(node.attributes.get("to"), FourBitType):
        return True
    return is_codes(source) and node.kind in ("Cast", "DequantizeLinear")


def fold_weights(graph: OnnxGraph, arrays: dict[str, Array], kept: Collection[str]) -> OnnxGraph:
    """Replaces a node that only rearranges or converts stored tensors by its result, under the result's name.

    A float tensor that has another use is left alone, so that tied weights stay tied. So are those in `kept`.
    """
    uses = Counter([*(name for node in graph.nodes for name in node.reads), *graph.outputs, *kept])

    def is_tied(name: str) -> bool:
        return uses[name] != 1 and arrays[name].ndim > 0 and _is_float(arrays[name])

    def is_foldable(node: OnnxNode) -> bool:
        names = node.reads
        return (
            node.kind in FOLDED
            and isinstance(node.action, Operator)
            and all(name in arrays and name not in kept for name in names)
            and not any(map(is_tied, names))
            and any(arrays[name].size > SMALL for name in names)
            and not any(_keeps_codes(node, arrays[name]) for name in names)
        )

    remaining = []
    for node in graph.nodes:
        if not is_foldable(node):
            remaining.append(node)
            continue
        with Context(DEV=HOST):
            (result,) = evaluate(node, {name: OnnxValue(known=arrays[name]) for name in node.reads})
        arrays[node.outputs[0]] = result.array()
        uses.subtract(node.reads)
    for name in [name for name in arrays if not uses[name]]:
        del arrays[name]
    return dataclasses.replace(graph, nodes=remaining)


def weight_names(graph: OnnxGraph, arrays: dict[str, Array]) -> list[str]:
    """The float tensors, but for the numbers that exporters store among them: an epsilon, a factor, a zoom."""
    users = defaultdict(set)
    for node in graph.nodes:
        for name in node.reads:
            users[name].add(node.kind)

    def is_weight(name: str, array: Array) -> bool:
        is_factor = users[name] <= (SCALING if array.size == 1 else RESIZING)
        return _is_float(array) and array.ndim > 0 and array.size > 0 and not is_factor

    return [name for name, array in arrays.items() if is_weight(name, array)]
