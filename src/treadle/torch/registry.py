"""Internal: the table of ATen operators, and how a node's arguments become a function's.

An operator is a function of Treadle tensors with the parameters of its schema. Its caller casts each result to the
dtype that PyTorch gives it, and strides are settled where a tensor leaves, so it deals only in values. In place of the
keywords that describe the result, such as `dtype` and `device`, it may ask for the keyword `result`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload

from treadle import DType, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Size: TypeAlias = Any
"""An integer, or a `td.Size` that stands for one."""
Sizes: TypeAlias = Sequence[Size]
Scalar: TypeAlias = Any
"""A Python number or a size. A float that changes from call to call is a 0-d tensor, if the operator takes those."""

DESCRIBING_THE_RESULT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


class Result(NamedTuple):
    """What PyTorch says of an operator's first result."""

    dtype: DType
    device: str

    def full(self, shape: Sizes, value: Scalar) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self.device).cast(self.dtype).expand(tuple(shape))
        if isinstance(value, int | float):
            value = self.dtype.convert(value)
        elif isinstance(value, complex) and not self.dtype.is_complex:
            value = self.dtype.convert(value.real)
        return Tensor.full(tuple(shape), value, self.dtype, self.device)


class Operator:
    def __init__(
        self, function: Callable[..., Any], when: Callable[..., bool] | None = None, takes_changing_floats: bool = False
    ) -> None:
        self.function, self.takes_changing_floats, self._when = function, takes_changing_floats, when
        self._asks_for_result = "result" in inspect.signature(function).parameters

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """The tensors among these arguments are PyTorch's fake ones, which have no values."""
        return self._when is None or self._when(*args, **kwargs)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Result | None) -> Any:
        named = {name: value for name, value in kwargs.items() if name not in DESCRIBING_THE_RESULT}
        if self._asks_for_result:
            named["result"] = result
        return self.function(*args, **named)


OPERATORS: dict[OpOverload, Operator] = {}
ABSENT: set[str] = set()
"""The names that the installed PyTorch does not have. Its releases drop old operators, which no graph then holds."""


def overloads(name: str) -> list[OpOverload]:
    """Those of "sum" (its default one), "sum.dim_IntList", "sum.*" (all that write nothing) or "prims::iota"."""
    namespace, _, qualified = name.rpartition("::")
    packet_name, _, overload = qualified.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), packet_name, None)
    if packet is None or (overload or "default") not in (*packet.overloads(), "*"):
        ABSENT.add(name)
        return []
    if overload != "*":
        return [getattr(packet, overload or "default")]
    found = (getattr(packet, each) for each in packet.overloads())
    # The others are TorchScript's, for Python's numbers and lists.
    return [each for each in found if _is_dispatched(each) and not each._schema.is_mutable]


def _is_dispatched(overload: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel(overload.name()))


def has_arguments(name: str, **wanted: Any) -> Callable[..., bool]:
    """A `when` for the calls of the operator `name` in which these arguments, named as in its schema, are as wanted."""
    defaults = {each.name: each.default_value for overload in overloads(name) for each in overload._schema.arguments}

    def when(*args: Any, **kwargs: Any) -> bool:
        given = defaults | dict(zip(defaults, args)) | kwargs
        return all(given[argument] == value for argument, value in wanted.items())

    return when


def operator(
    *names: str, when: Callable[..., bool] | None = None, takes_changing_floats: bool = False
) -> Callable[[Function], Function]:
    """Registers a function for the `overloads` of each name. Calls for which `when` is false are left to PyTorch."""

    def register(function: Function) -> Function:
        entry = Operator(function, when, takes_changing_floats)
        OPERATORS.update({overload: entry for name in names for overload in overloads(name)})
        return function

    return register
