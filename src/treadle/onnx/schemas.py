"""Internal: checking a node against its operator's schema, or against the signature that stands in for one."""

import functools
import itertools
import re
from inspect import Parameter
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto

from treadle import FileFormatError, Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.registry import LAST_OPSET, OPERATORS, Operator
from treadle.onnx.values import ZeroPoint


@functools.cache
def schema_of(kind: str, domain: str, opset: int) -> Any:
    """ONNX's schema for an operator, provided that Treadle can run that version of it."""
    name = f"the operator {domain}.{kind}" if domain else f"the operator {kind}"
    if not onnx.defs.has(kind, opset, domain):
        raise UnsupportedError(f"{name} in opset {opset}" if onnx.defs.has(kind, domain) else name)
    schema: Any = onnx.defs.get_schema(kind, opset, domain)
    if domain or kind not in OPERATORS:
        if not (schema.has_function or schema.has_context_dependent_function):
            raise UnsupportedError(name)
    elif opset < (since := OPERATORS[kind].since):
        if onnx.defs.get_schema(kind, since).since_version != schema.since_version:
            raise UnsupportedError(f"{name} before opset {since}")
    elif schema.since_version > LAST_OPSET or opset > max(LAST_OPSET, onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"opset {opset}, which is later than {LAST_OPSET}")
    return schema


@functools.cache
def _formal_attributes(schema: Any) -> dict[str, Any]:
    """Cached, because a schema builds its attributes anew whenever it is asked for them."""
    return dict(schema.attributes)


def check_node(node: NodeProto, schema: Any, label: str) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise FileFormatError(f"the {label} cannot have {len(node.input)} inputs.")
    kinds = {attribute.name: attribute.type for attribute in node.attribute}
    for name, formal in _formal_attributes(schema).items():
        if formal.required and name not in kinds:
            raise FileFormatError(f"the {label} lacks the attribute {name}.")
        if kinds.get(name, int(formal.type)) != int(formal.type):
            raise FileFormatError(f"the {label} needs its attribute {name} to be {formal.type.name.lower()}.")


def parameter_name(attribute: AttributeProto) -> str:
    """In snake case: `transA` becomes `trans_a`."""
    return re.sub("(?<=.)([A-Z])", r"_\1", attribute.name).lower()


def check_extension(node: NodeProto, operator: Operator, label: str) -> None:
    """As `check_node`, by the operator's signature."""
    _check_inputs(node, operator, label)
    _check_attributes(node, operator, label)


def _check_inputs(node: NodeProto, operator: Operator, label: str) -> None:
    for parameter, name in itertools.zip_longest(operator.inputs, node.input):
        if parameter is None:
            if name and operator.inputs[-1].kind is not Parameter.VAR_POSITIONAL:
                raise UnsupportedError(f"more than {len(operator.inputs)} inputs in {node.op_type}")
        elif name and parameter.annotation is None:
            raise UnsupportedError(f"the input {parameter.name} in {node.op_type}")
        elif not name and parameter.default is Parameter.empty and not _is_optional(parameter):
            raise FileFormatError(f"the {label} lacks the input {parameter.name}.")


def _check_attributes(node: NodeProto, operator: Operator, label: str) -> None:
    given = {parameter_name(attribute): attribute for attribute in node.attribute}
    for name, parameter in operator.signature.parameters.items():
        is_attribute, attribute = parameter.kind is Parameter.KEYWORD_ONLY, given.get(name)
        if attribute is None:
            if is_attribute and parameter.default is Parameter.empty and name not in ("opset", "outputs"):
                raise FileFormatError(f"the {label} lacks the attribute {name}.")
        elif not is_attribute:
            raise UnsupportedError(f"the attribute {attribute.name} in {node.op_type}")
        elif parameter.annotation is int and attribute.type != AttributeProto.INT:
            raise FileFormatError(f"the {label} needs its attribute {attribute.name} to be int.")


def _is_optional(parameter: Parameter) -> bool:
    """An optional input that comes before a required one has no default."""
    return parameter.annotation in (Tensor | None, ZeroPoint)
