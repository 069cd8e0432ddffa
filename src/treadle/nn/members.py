"""Internal: a walk through all that a model holds, in attributes, lists, tuples and dicts."""

import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treadle import Tensor, jit
from treadle.nn.quantized.weights import QuantizedWeight

_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, jit)


def _members(holder: Any) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict):
        return [*holder.items(), *_attributes(holder)]
    if isinstance(holder, Mapping):
        return holder.items()  # A mapping's attributes are only where it keeps its items.
    if isinstance(holder, list | tuple):
        return [*zip(getattr(holder, "_fields", range(len(holder))), holder), *_attributes(holder)]
    return _attributes(holder)


def _attributes(holder: object) -> list[tuple[str, object]]:
    slots = [
        (name, getattr(holder, name, None))
        for base in type(holder).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return [*slots, *getattr(holder, "__dict__", {}).items()]


def walk(holder: object, path: str = "", ancestors: frozenset[int] = frozenset()) -> Iterator[tuple[str, object]]:
    """`holder` and each thing in it, with what the names of that thing's own members start with: `layers.0.`."""
    if id(holder) in ancestors or isinstance(holder, _NOT_STATE):
        return
    yield path, holder
    if isinstance(holder, Tensor):
        return
    for name, member in _members(holder):
        parts = member.state(str(name)) if isinstance(member, QuantizedWeight) else {name: member}
        for key, part in parts.items():
            yield from walk(part, f"{path}{key}.", ancestors | {id(holder)})


def named_tensors(holder: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    return ((path.removesuffix("."), each) for path, each in walk(holder, prefix) if isinstance(each, Tensor))
