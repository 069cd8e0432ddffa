"""Internal: how quantised weights lie in memory.

Each of their arrays is stored once, in the layout that suits its use. A node at the start of the graph gives it back as
the file has it, by views, shifts and masks, which the compiler fuses into whatever reads the weight.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from treadle import Tensor
from treadle.onnx.element_types import four_bit_type_of
from treadle.onnx.graph import OnnxNode
from treadle.onnx.operators.blocks import unpacked
from treadle.onnx.registry import FIRST_OPSET, Operator
from treadle.onnx.values import SMALL, Array, OnnxValue

PANEL = 16
"""The rows that lie side by side, so that one load gives an element of each. AVX-512 has as many lanes of float32."""


class Rows(NamedTuple):
    """A weight has a row for each of its product's `number` outputs, or a column if `is_transposed`."""

    number: int
    is_transposed: bool = False


def is_codes(array: Array) -> bool:
    return array.dtype in (np.int8, np.uint8) or four_bit_type_of(array) is not None


class Stored:
    """An array as a matrix on the device: in panels if `rows` allow that, and with two 4-bit codes to a byte."""

    def __init__(self, array: Array, rows: Rows | None) -> None:
        self._four_bit_type = four_bit_type_of(array)
        self._is_transposed = rows is not None and rows.is_transposed
        self._has_panels = rows is not None and rows.number % PANEL == 0
        if self._is_transposed:
            array = array.T
        self._shape = array.shape
        matrix: Array = array.reshape(rows.number if rows else len(array), -1)
        self._height, self._width = matrix.shape
        if self._four_bit_type:
            halves = (matrix.astype(np.int8) - self._four_bit_type.min).view(np.uint8)
            halves = np.pad(halves, [(0, 0), (0, self._width % 2)])
            matrix = halves[:, ::2] | (halves[:, 1::2] << 4)
        if self._has_panels:
            matrix = matrix.reshape(self._height // PANEL, PANEL, -1).swapaxes(1, 2)
        self._tensor = Tensor(np.ascontiguousarray(matrix))

    def value(self) -> OnnxValue:
        matrix = self._tensor
        if self._has_panels:
            matrix = matrix.transpose(1, 2).reshape(self._height, -1)
        if self._four_bit_type:
            matrix = unpacked(matrix, 4, self._width) + self._four_bit_type.min
        tensor = matrix.reshape(self._shape)
        return OnnxValue(tensor.T if self._is_transposed else tensor, four_bit_type=self._four_bit_type)


def _all_nodes(nodes: list[OnnxNode]) -> Iterator[OnnxNode]:
    for node in nodes:
        yield node
        for graph in node.subgraphs:
            yield from _all_nodes(graph.nodes)


def _rows_by_name(nodes: list[OnnxNode], arrays: dict[str, Array]) -> dict[str, Rows]:
    """For the codes, scales and zero points of each product's weight that has blocks, or 4 bits."""
    is_transposed = {
        node.inputs[1]: not node.attributes.get("trans_b") for node in nodes if node.kind in ("MatMul", "Gemm")
    }
    found: dict[str, Rows] = {}
    for node in nodes:
        if node.kind == "MatMulNBits" and (number := node.attributes.get("n", 0)) > 0:
            names = [name for name in node.inputs[1:4] if name in arrays and arrays[name].size % number == 0]
            found |= dict.fromkeys(names, Rows(number))
        elif node.kind == "DequantizeLinear" and node.outputs[0] in is_transposed and node.inputs[0] in arrays:
            axis = 1 if is_transposed[node.outputs[0]] else 0
            matrices = [name for name in node.inputs if name in arrays and arrays[name].ndim == 2]
            if four_bit_type_of(arrays[node.inputs[0]]) or node.attributes.get("block_size"):
                found |= {name: Rows(arrays[name].shape[axis], axis == 1) for name in matrices}
    return found


def with_stored_codes(nodes: list[OnnxNode], arrays: dict[str, Array], kept: Collection[str]) -> list[OnnxNode]:
    """Takes the arrays of quantised weights out of `arrays`, but for those in `kept`, and puts their nodes first."""
    rows, first = _rows_by_name(list(_all_nodes(nodes)), arrays), []
    for name, array in list(arrays.items()):
        # A vector of 8-bit integers is a zero point, which is left out of a product if it is known to be zeros.
        is_weight = four_bit_type_of(array) or (is_codes(array) and array.ndim > 1)
        if (is_weight or name in rows) and array.size > SMALL and name not in kept:
            stored = Stored(arrays.pop(name), rows.get(name))
            action = Operator(stored.value, FIRST_OPSET, is_structural=True, is_random=False)
            first.append(OnnxNode("Stored", f"tensor {name!r}", [], [name], action))
    return first + nodes
