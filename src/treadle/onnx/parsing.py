"""Internal: from protocol buffers to graphs whose every node has its operator. One error lists all that is lacking."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from treadle import FileFormatError, Tensor
from treadle.onnx import operators, shape_arithmetic  # noqa: F401 (importing them fills the table)
from treadle.onnx.element_types import TYPE_NUMBERS, four_bit_type_of
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.files import read_array
from treadle.onnx.graph import Expansion, OnnxGraph, OnnxNode
from treadle.onnx.registry import EXTENSIONS, OPERATORS, Operator
from treadle.onnx.schemas import check_extension, check_node, parameter_name, schema_of
from treadle.onnx.sizes import Size, are_fixed
from treadle.onnx.storage import with_stored_codes
from treadle.onnx.values import SMALL, Array, OnnxValue

Opsets = Mapping[str, int]
Attributes = Mapping[str, AttributeProto]


def opsets_of(holder: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in holder.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def constant(array: Array) -> OnnxValue:
    """A large constant is stored once, for all traces. `array` may lie in the mapped file."""
    if kind := four_bit_type_of(array):
        return dataclasses.replace(constant(array.astype(np.int32)), four_bit_type=kind)
    return OnnxValue(Tensor(array) if array.size > SMALL else None, array if array.flags.owndata else array.copy())


def _bind(nodes: Iterable[NodeProto], given: Attributes) -> None:
    """Puts a call's attributes where a function's body refers to them."""
    for node in nodes:
        for attribute in list(node.attribute):
            if not attribute.ref_attr_name:
                _bind(attribute.g.node, given)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)


def _body_version(versions: Sequence[int], opset: int) -> int:
    """An operator's body may be written in a later opset than the operator is."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _with_logarithms_of_sums(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Log of ReduceSum becomes ReduceLogSum, which does not round the sum first."""
    sums = {name: node for node in nodes if node.action is OPERATORS["ReduceSum"] for name in node.outputs}

    def merged(node: OnnxNode) -> OnnxNode:
        if node.action is OPERATORS["Log"] and node.inputs[0] in sums:
            return dataclasses.replace(sums[node.inputs[0]], outputs=node.outputs, action=OPERATORS["ReduceLogSum"])
        return node

    return [merged(node) for node in nodes]


class Parser:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self._path = path
        self._functions = {(_domain(each.domain), each.name, each.overload): each for each in model.functions}
        self._expanding: list[FunctionProto] = []
        self._lacking: set[str] = set()

    @contextlib.contextmanager
    def noting(self, place: str = "") -> Iterator[None]:
        """Keeps what is unsupported for `raise_what_is_lacking`, and goes on."""
        try:
            yield
        except UnsupportedError as error:
            self._lacking.add(f"{error}{place}")

    def raise_what_is_lacking(self) -> None:
        lacking, self._lacking = sorted(self._lacking), set()
        if lacking:
            raise UnsupportedError(f"the model needs what Treadle does not support: {'; '.join(lacking)}.")

    def arrays(self, graph: onnx.GraphProto, raw_data: Mapping[int, memoryview]) -> dict[str, Array]:
        arrays = {}
        named: list[tuple[str, Any]] = [(each.name, each) for each in graph.initializer]
        named += [(each.values.name, each) for each in graph.sparse_initializer]
        for number, (name, tensor) in enumerate(named):
            with self.noting():
                arrays[name] = read_array(tensor, self._path, raw_data.get(number))
        return arrays

    def nodes(self, nodes: Iterable[NodeProto], opsets: Opsets) -> list[OnnxNode]:
        parsed = []
        for node in nodes:
            with self.noting():
                parsed.append(self._node(node, opsets))
        return _with_logarithms_of_sums(parsed)

    def _subgraph(self, graph: onnx.GraphProto, opsets: Opsets) -> OnnxGraph:
        arrays = self.arrays(graph, {})
        inputs, outputs = [each.name for each in graph.input], [each.name for each in graph.output]
        nodes = with_stored_codes(self.nodes(graph.node, opsets), arrays, inputs)
        return OnnxGraph(inputs, outputs, nodes, {name: constant(array) for name, array in arrays.items()})

    def _node(self, node: NodeProto, opsets: Opsets) -> OnnxNode:
        label = f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"
        inputs = list(node.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        action = self._action(node, opsets, label)
        attributes = self._arguments(node, action, opsets) if isinstance(action, Operator) else {}
        return OnnxNode(node.op_type, label, inputs, list(node.output), action, attributes)

    def _action(self, node: NodeProto, opsets: Opsets, label: str) -> Operator | Expansion:
        """The model's own function, ONNX Runtime's operator or ONNX's, whichever first has the node's name."""
        domain = _domain(node.domain)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            attributes = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
            return Expansion(self._body(function, attributes, opsets))
        opset = opsets.get(domain, 0)
        if (operator := EXTENSIONS.get((domain, node.op_type))) and not onnx.defs.has(node.op_type, opset, domain):
            if domain and opset > 1:
                raise UnsupportedError(f"version {opset} of {domain}")
            check_extension(node, operator, label)
            return operator
        schema = schema_of(node.op_type, domain, opset)
        check_node(node, schema, label)
        if domain or node.op_type not in OPERATORS:
            return self._expansion(node, schema, opsets)
        return OPERATORS[node.op_type]

    def _arguments(self, node: NodeProto, operator: Operator, opsets: Opsets) -> dict[str, Any]:
        facts = {"opset": opsets.get(""), "outputs": len(node.output)}
        arguments = {name: fact for name, fact in facts.items() if name in operator.signature.parameters}
        for attribute in node.attribute:
            name = parameter_name(attribute)
            with self.noting(f" in {node.op_type}"):
                arguments[name] = operator.attribute(name, self._attribute(attribute, opsets))
        return arguments

    def _attribute(self, attribute: AttributeProto, opsets: Opsets) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return constant(read_array(value, self._path))
            case AttributeProto.GRAPH:
                return self._subgraph(value, opsets)
        return value

    def _body(self, function: FunctionProto, attributes: Attributes, opsets: Opsets) -> OnnxGraph:
        if function in self._expanding:
            raise FileFormatError(f"the function {function.name} calls itself.")
        bound = FunctionProto()
        bound.CopyFrom(function)
        _bind(bound.node, attributes)
        self._expanding.append(function)
        try:
            nodes = self.nodes(bound.node, {**opsets, **opsets_of(function)})
        finally:
            self._expanding.pop()
        return OnnxGraph(list(function.input), list(function.output), nodes, {})

    def _expansion(self, node: NodeProto, schema: Any, opsets: Opsets) -> Expansion:
        """The body that the specification gives. Some depend on the inputs' types, so they are made while tracing."""
        node = copy.copy(node)  # The original would keep the whole file in memory.
        defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
        attributes, opset = defaults | {each.name: each for each in node.attribute}, opsets[schema.domain]
        if schema.has_function:
            text = schema.get_function_with_opset_version(_body_version(schema.function_opset_versions, opset))
            return Expansion(self._body(FunctionProto.FromString(text), attributes, opsets))
        version, call = _body_version(schema.context_dependent_function_opset_versions, opset), node.SerializeToString()

        def text_for(inputs: Sequence[Any], declared: Callable[[Size], int | None]) -> Any:
            types = [
                onnx.helper.make_tensor_type_proto(TYPE_NUMBERS[each.dtype], [declared(size) for size in each.shape])
                if isinstance(each, OnnxValue)
                else onnx.TypeProto()
                for each in inputs
            ]
            return schema.get_context_dependent_function_with_opset_version(
                version, call, [each.SerializeToString() for each in types]
            )

        def body_for(inputs: Sequence[Any]) -> OnnxGraph:
            # Giving a size that varies as a number ties the trace to it, and few bodies need that.
            text = text_for(inputs, lambda size: size if are_fixed(size) else None) or text_for(inputs, int)
            if not text:
                raise UnsupportedError("the specification gives no body for these inputs and attributes.")
            body = self._body(FunctionProto.FromString(text), attributes, opsets)
            self.raise_what_is_lacking()
            return body

        return Expansion(body_for)
