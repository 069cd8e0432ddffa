"""Why a jitted function is traced again, in the user's words, and what would spare it that."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle.ir.index import high, low
from treadle.ir.node import type_text
from treadle.support.settings import Settings
from treadle.support.tree import argument_names, leaf_paths

RETRACE_WARNING = 8
"""This many traces of one function are more than its modes, such as training and evaluation, account for."""
MOST_CHANGES = 3
"""When all the tensors of a model change at once, a few of them say enough."""
MOST_CHARACTERS = 60
"""Of an argument's value in a message."""


class Signature(NamedTuple):
    structure: tuple[Any, Any]
    """How the positional arguments nest, and the named ones if there are any."""
    descriptions: tuple[Any, ...]
    """For a tensor, its shape, dtype and device, and whether it is constant and wants a gradient. For a `Variable`, an
    expression with its bounds. For anything else, its type and value."""
    settings: Settings


class Change(NamedTuple):
    cause: str
    remedy: str


FIRST_CALL = Change("it is called for the first time", "")
NEEDS_SIZE = Change(
    "its Python needs a size as a number, as len(), range(), int() and arithmetic with floats do",
    "Use x.shape in integer arithmetic or with tensors, and td.loop in place of range.",
)
CAPTURED = Change(
    "a tensor that it captures changed its dtype, device or requires_grad, gained or lost a .grad, or was replaced",
    "Write to captured tensors with assign(), or pass them as arguments.",
)


def leaf_names(function: Callable[..., Any], structure: tuple[Any, Any]) -> list[str]:
    positional, named = structure
    _, _, items = positional
    parts = [*zip(argument_names(function, len(items)), items)]
    if named:
        _, keywords, items = named
        parts += zip(keywords, items)
    return [path for name, part in parts for path in leaf_paths(part, name)]


def _is_tensor(description: Any) -> bool:
    return isinstance(description, tuple) and isinstance(description[0], tuple)


def _text(description: Any) -> str:
    if _is_tensor(description):
        shape, dtype, device, is_constant, wants_gradient = description
        sizes: Any = tuple("?" if size is None else size for size in shape)
        text = f"{type_text(dtype, sizes)} on {device}"
        if is_constant:
            text += " read-only"
        if wants_gradient:
            text += " with requires_grad"
        return text
    if not isinstance(description, tuple):
        return f"a Variable from {low(description)} to {high(description)}"
    kind, value = description
    is_text_already = isinstance(value, str) and not issubclass(kind, str)  # A signature holds a float as its repr.
    return (value if is_text_already else repr(value))[:MOST_CHARACTERS]


def _remedy(before: Any, now: Any) -> str:
    if _is_tensor(before) and _is_tensor(now):
        if before[0] == now[0]:
            return "Give it the same dtype, device and requires_grad on every call."
        if len(before[0]) != len(now[0]):
            return "Reshape it to the same number of axes on every call."
        return "For sizes that change, use jit(dynamic=True), or pad them to a few lengths."
    if not isinstance(now, tuple):
        return "Give the Variable the same bounds on every call."
    if _is_tensor(now) or _is_tensor(before):
        return "Pass a Tensor on every call."
    if issubclass(now[0], numbers.Integral):
        return "Pass a number that changes as a Tensor, or as a Variable if it is a size or an offset."
    if issubclass(now[0], numbers.Number):
        return "Pass a number that changes as a Tensor."
    return "Pass the same object on every call, and what changes as tensors."


def _changes(function: Callable[..., Any], before: Signature, now: Signature) -> Iterator[Change]:
    names = leaf_names(function, now.structure)
    if before.structure != now.structure:
        differing = sorted({*names} ^ {*leaf_names(function, before.structure)})
        subject = f", at '{differing[0]}'" if differing else ""
        yield Change(
            f"the nesting of its arguments changed{subject}",
            "Pass the same lists and dicts on every call. Stack a list that grows, and use jit(dynamic=True).",
        )
    else:
        for name, old, new in zip(names, before.descriptions, now.descriptions):
            if old != new:
                yield Change(f"argument '{name}' changed from {_text(old)} to {_text(new)}", _remedy(old, new))
    for name, old, new in zip(Settings._fields, before.settings, now.settings):
        if old != new:
            yield Change(f"the settings changed {name} from {old!r} to {new!r}", "Keep them the same between calls.")


def _distance(first: Signature, second: Signature) -> tuple[bool, int]:
    pairs = [*zip(first.descriptions, second.descriptions), *zip(first.settings, second.settings)]
    return first.structure != second.structure, sum(old != new for old, new in pairs)


def change_since(function: Callable[..., Any], earlier: Sequence[Signature], now: Signature) -> Change:
    """How `now` differs from the nearest of the `earlier` signatures. The latest may be that of another mode."""
    if not earlier:
        return FIRST_CALL
    nearest = min(reversed(earlier), key=lambda each: _distance(each, now))
    changes = [*_changes(function, nearest, now)][:MOST_CHANGES]
    remedies = dict.fromkeys(change.remedy for change in changes)
    return Change(", and ".join(change.cause for change in changes), " ".join(remedies))


def warn_of_retracing(name: str, change: Change, stacklevel: int) -> None:
    warnings.warn(
        f"jitted {name} is being traced for the {RETRACE_WARNING}th time, because {change.cause}. {change.remedy}",
        stacklevel=stacklevel + 1,
    )
