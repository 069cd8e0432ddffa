"""Internal: what a node's result remembers beside its tensor: a 4-bit type, or the codes that it was made of."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from treadle.onnx.element_types import FourBitType
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.values import Dequantisation, values_in

KEEPING_THE_TYPE = {"Identity", "Gather", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad"}
"""The operators that only move the elements of a 4-bit input."""
TAKING_FOUR_BITS = {"DequantizeLinear", "GatherBlockQuantized", "Shape", "Size"}
"""The operators that take a 4-bit input, and have a result of another type."""


def _type_of_result(kind: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    """The result's element type if that has 4 bits, and otherwise its dtype or None."""
    if kind == "Cast":
        return attributes["to"]
    if kind == "CastLike":
        return inputs[1].four_bit_type
    if kind == "QuantizeLinear":
        return inputs[2].four_bit_type if len(inputs) > 2 else attributes.get("output_dtype")
    if kind in ("Constant", "ConstantOfShape"):
        value = attributes.get("value") or attributes.get("sparse_value")
        return None if value is None else value.four_bit_type
    if not any(value.four_bit_type for value in values_in(inputs)) or kind in TAKING_FOUR_BITS:
        return None
    if kind in KEEPING_THE_TYPE:
        return inputs[0].four_bit_type
    raise UnsupportedError("an input of a 4-bit type is not supported.")


def marked(kind: str, inputs: Sequence[Any], attributes: dict[str, Any], results: Sequence[Any]) -> Sequence[Any]:
    """The `results` of a node, with what they must remember. A node that may give a 4-bit type has one result."""
    if kind == "DequantizeLinear" and not attributes.get("block_size"):
        zero = inputs[2] if len(inputs) > 2 else None
        dequantisation = Dequantisation(inputs[0], inputs[1], zero, attributes.get("axis", 1))
        return [dataclasses.replace(results[0], dequantisation=dequantisation)]
    element_type = _type_of_result(kind, inputs, attributes)
    if isinstance(element_type, FourBitType):
        return [dataclasses.replace(results[0], four_bit_type=element_type)]
    if kind in ("Cast", "CastLike") and results[0].four_bit_type:
        return [dataclasses.replace(results[0], four_bit_type=None)]  # A cast to int32 gives the value itself.
    return results
