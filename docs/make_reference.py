"""Writes reference.md, beside this file, from the docstrings of the public API. `make reference` runs it."""

import enum
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import treadle as td
from treadle import models, nn, onnx, torch, viz
from treadle.custom.arrays import Expression, View
from treadle.custom.builder import Builder
from treadle.support.caching import cached_property
from treadle.tensor.base import TensorBase

PAGE = Path(__file__).with_name("reference.md")
MODULES = (
    td, td.debug, td.fft, td.linalg, nn, nn.optim, nn.optim.schedules, nn.state, nn.utils, td.distributed, models, onnx,
    torch, viz,
)  # fmt: skip
OPENING = """# API reference

Every public name, with its docstring. `make reference` writes this page, so edit the docstrings and not the page.
Python's operators, `len`, iteration, PyTorch's indexing and `np.asarray` also work on a tensor."""

Entry = tuple[str, str]
"""How a thing is written, and what it is."""


def _is_ours(thing: object) -> bool:
    return getattr(thing, "__module__", "").partition(".")[0] == "treadle"


def _text(thing: object) -> str:
    """The docstring on one line. A dataclass that has none is given its signature by Python, which is left out."""
    text = " ".join((thing.__doc__ or "").split())
    return "" if isinstance(thing, type) and text.startswith(f"{thing.__name__}(") else text


class _Default:
    """A default value, as it would be typed."""

    def __init__(self, value: object) -> None:
        self._text = f"dtypes.{value.name}" if isinstance(value, td.DType) else repr(value)

    def __repr__(self) -> str:
        return self._text


def _arguments(function: object) -> str:
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.name not in ("self", "cls"):
            default = each.empty if each.default is each.empty else _Default(each.default)
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def _members(owner: type, prefix: str = "") -> Iterator[Entry]:
    """The public methods and properties that `owner` defines. A second name for one points to the first."""
    first_names: dict[int, str] = {}
    for name, member in vars(owner).items():
        function = getattr(member, "__func__", member)
        is_override = not function.__doc__ and any(name in vars(base) for base in owner.__bases__)
        if is_override or (name.startswith("_") and (name != "__call__" or not function.__doc__)):
            continue
        if isinstance(member, property) or (isinstance(member, cached_property) and member.__doc__):
            yield prefix + name, _text(member)
        elif inspect.isfunction(inspect.unwrap(function)):
            first = first_names.setdefault(id(function), name)
            place = "Tensor." if function is not member and not prefix else prefix
            yield place + name + _arguments(function), _text(function) if first == name else f"The same as `{first}`."


def _entries(name: str, thing: object) -> Iterator[Entry]:
    if isinstance(thing, enum.EnumType):
        yield name, f"{_text(thing)} Members: {', '.join(f'`{member}`' for member in thing.__members__)}.".strip()
    elif isinstance(thing, type) and issubclass(thing, BaseException):
        yield name, f"{_text(thing)} Subclasses {', '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
    elif isinstance(thing, type):
        has_arguments = any("__init__" in vars(base) for base in thing.__mro__ if _is_ours(base))
        arguments = _arguments(thing.__init__) if has_arguments else ""
        yield name + arguments, _text(thing)
        # Tensor's methods have sections of their own, which leaves those of its metaclass.
        yield from _members(type(thing) if thing is td.Tensor else thing, f"{name}.")
    elif thing is td.Index:
        yield name, "The type of a size or an index, for annotations: an integer, or an expression of bound variables."
    elif inspect.isroutine(thing):
        yield name + _arguments(thing), _text(thing)
    elif _is_ours(type(thing)):
        yield name, _text(type(thing))
        yield from _members(type(thing), f"{name}.")
    else:
        yield name, f"`{thing!r}`"


def _module_entries(module: ModuleType) -> Iterator[Entry]:
    first_names: dict[int, str] = {}
    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        if not isinstance(thing, ModuleType):
            first = first_names.setdefault(id(thing), name)
            if first == name:
                yield from _entries(name, thing)
            else:
                yield name, f"The same as `{first}`."


def _section(title: str, opening: str, entries: Iterable[Entry]) -> tuple[str, str]:
    rows = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", text)) + " |" for name, text in entries
    ]
    return title, "\n\n".join(filter(None, [f"## {title}", opening, "\n".join(["| Name | Is |", "|---|---|", *rows])]))


def _family_title(family: type) -> str:
    words = "mode" if family is td.Tensor else " ".join(re.findall("[A-Z][a-z]*", family.__name__)).lower()
    return f"Tensor: {words}"


def render() -> str:
    top, *others = (_section(module.__name__, _text(module), _module_entries(module)) for module in MODULES)
    families = [
        _section(_family_title(family), "", entries)
        for family in (TensorBase, *td.Tensor.__bases__, td.Tensor)
        if (entries := list(_members(family)))
    ]
    kernel_entries = (
        entry
        for owner in (Builder, Expression, View)
        for entry in [(owner.__name__, _text(owner)), *_members(owner, f"{owner.__name__}.")]
    )
    kernels = _section("Custom kernels", "What a `custom_kernel` function works with.", kernel_entries)
    sections = dict([top, *families, kernels, *others])
    links = [f"- [{title}](#{re.sub(r'[.:]', '', title.lower()).replace(' ', '-')})" for title in sections]
    return "\n\n".join([OPENING, "\n".join(links), *sections.values()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
