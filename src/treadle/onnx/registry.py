"""Internal: the table of operators, and how a node's inputs and attributes become a function's arguments.

An operator is a function whose parameters are the specification's inputs, in order, and then its attributes, in snake
case. So an attribute that a later opset made an input needs no second version. An input's annotation says what it is
given: a `Tensor`, the `OnnxValue` itself, or the elements, read while tracing. As `Size` and `Sizes` these may vary
between calls. As `Array`, `Ints`, `int` and `Number` they are plain numbers, and other values take another trace.
An input that is annotated `None` is refused by its name. A keyword `opset` gets the node's opset, and `outputs` the
number of its outputs.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from treadle import DType, Tensor
from treadle.onnx.element_types import ElementType, dtype_of, element_type_of
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.sizes import Size, Sizes
from treadle.onnx.values import Array, Ints, Number, OnnxValue, ZeroPoint

Function = TypeVar("Function", bound=Callable[..., Any])

FIRST_OPSET = 7
"""Broadcasting has been NumPy's since this opset."""
LAST_OPSET = 29
"""An operator that changed after this opset might mean anything."""
MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""


def _sizes(value: OnnxValue) -> Sizes:
    if value.dtype.is_float:
        return [int(each) for each in value.array().flat]
    return list(value.read().objects.flat)


def _size(value: OnnxValue) -> Size:
    (size,) = _sizes(value)
    return size


_READERS: dict[Any, Callable[[OnnxValue], Any]] = {
    Tensor: lambda value: value.tensor,
    OnnxValue: lambda value: value,
    ZeroPoint: lambda value: value.as_zero_point,
    Sizes: _sizes,
    Size: _size,
    Array: OnnxValue.array,
    Ints: lambda value: [int(each) for each in value.array().flat],
    int: lambda value: int(value.array().item()),
    Number: lambda value: value.array().item(),
}
_READERS |= {kind | None: reader for kind, reader in _READERS.items()}


Rule: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], list[OnnxValue] | None]
"""An operator as shape arithmetic: from its inputs and attributes to its results, or to None if it cannot say."""


class Operator:
    def __init__(self, function: Callable[..., Any], since: int, is_structural: bool, is_random: bool) -> None:
        self.function, self.since, self.is_structural, self.is_random = function, since, is_structural, is_random
        self.rule: Rule | None = None
        self.on_codes: Callable[..., Tensor | None] | None = None
        """The same product from the codes of two dequantised operands, or None if their scales do not allow it."""
        self.signature = inspect.signature(function)
        self.inputs = [each for each in self.signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
        self._readers = [_READERS.get(each.annotation, _READERS[OnnxValue]) for each in self.inputs]
        self._defaults = [None if each.default is each.empty else each.default for each in self.inputs]

    def attribute(self, name: str, value: Any) -> Any:
        """The argument for an attribute."""
        if name not in self.signature.parameters:
            raise UnsupportedError(f"the attribute {name}")
        kind = self.signature.parameters[name].annotation
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            raise UnsupportedError(f"{name}={value!r}")
        if kind in (DType | None, ElementType | None) and not value:  # The type number 0 means "undefined".
            return None
        if kind in (DType, DType | None):
            return dtype_of(value)
        if kind in (ElementType, ElementType | None):
            return element_type_of(value)
        return value

    def __call__(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> tuple[Any, ...]:
        arguments = []
        for number, value in enumerate(inputs):
            place = min(number, len(self._readers) - 1)  # The last parameter may take any number of inputs.
            arguments.append(self._defaults[place] if value is None else self._readers[place](value))
        results = self.function(*arguments, **attributes)
        return results if isinstance(results, tuple) else (results,)


OPERATORS: dict[str, Operator] = {}
EXTENSIONS: dict[tuple[str, str], Operator] = {}
"""By domain and name, what ONNX Runtime adds to the specification."""


def operator(
    *names: str, since: int = FIRST_OPSET, is_structural: bool = False, is_random: bool = False
) -> Callable[[Function], Function]:
    """Registers a function for opsets from `since` on. A structural one takes and gives values, and is never folded."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, since, is_structural, is_random)))
        return function

    return register


def extension(name: str, domain: str = MICROSOFT) -> Callable[[Function], Function]:
    """Registers an operator of ONNX Runtime's. ONNX has no schema for it, so the function's signature serves as one."""

    def register(function: Function) -> Function:
        EXTENSIONS[domain, name] = Operator(function, FIRST_OPSET, is_structural=False, is_random=False)
        return function

    return register
