"""WGSL has no integers below 32 bits, and converts nothing by itself. Narrow ones are held extended to 32."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.backends.gpu.writer import Writer

_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu"}


def held(kind: str) -> str:
    """The type in which a value of the renderer's type `kind` is held."""
    return f"{kind[0]}32" if kind[1:] in ("8", "16") else kind


def integer(value: int, kind: str) -> str:
    """A literal. The least value of a type has none, so negative values are made by a subtraction."""
    suffix = _SUFFIXES[held(kind)]
    return f"{value}{suffix}" if value >= 0 else f"(-{-value - 1}{suffix} - 1{suffix})"


def wrapped(text: str, kind: str) -> str:
    """`text`, of the held type, cut to the bits of `kind` and extended again."""
    if kind == held(kind):
        return text
    bits = int(kind[1:])
    if kind.startswith("i"):
        return f"((({text}) << {32 - bits}u) >> {32 - bits}u)"
    return f"(({text}) & {(1 << bits) - 1}u)"


def converted(value: str, source: str, kind: str) -> str:
    """`value`, of the type `source`, as one of the type `kind`. The result is that of a cast in C."""
    if source == kind:
        return value
    if kind == "bool":
        return f"!({value} == 0)" if source == "f32" else f"({value} != 0)"
    if source == "bool":
        return f"select({held(kind)}(0), {held(kind)}(1), {value})"
    if "f32" not in (source, kind) and held(source)[1:] != held(kind)[1:]:
        resize = "widened" if held(source) == "i32" else f"{source[0]}{held(kind)[1:]}"
        value = f"{resize}({value})"  # The source's sign decides how it is extended.
    return wrapped(f"{held(kind)}({value})", kind)


class WgslWriter(Writer):
    def declaration(self, kind: str, name: str, text: str) -> str:
        return f"let {name}: {held(kind)} = {text};"

    def header(self, name: str, parameters: Mapping[str, str], result: str) -> str:
        declared = ", ".join(f"{parameter}: {held(kind)}" for parameter, kind in parameters.items())
        return f"fn {name}({declared}) -> {held(result)}"
