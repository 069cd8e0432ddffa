"""How C declares values and functions, and packs narrow values into a word."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from treadle.backends.gpu.writer import Writer
from treadle.ir.dtype import DType

T = TypeVar("T")

WORD_BYTES = 4


def in_words(elements: Sequence[T], dtype: DType) -> list[Sequence[T]]:
    """`elements`, which have `dtype`, in the groups that fill one word each."""
    count = WORD_BYTES // dtype.itemsize
    return [elements[first : first + count] for first in range(0, len(elements), count)]


def pack_of(members: Sequence[str]) -> str:
    """The initialiser of a `Pack`, which is a struct around an array."""
    return "{{" + ", ".join(members) + "}}"


def word_of(parts: Sequence[str]) -> str:
    """Unsigned 8- or 16-bit values side by side in 32 bits, the first lowest."""
    bits = 32 // len(parts)
    return " | ".join(f"(u32)(u{bits}){part} << {bits * place}" for place, part in enumerate(parts))


class CWriter(Writer):
    def declaration(self, kind: str, name: str, text: str) -> str:
        return f"{kind} {name} = {text};"

    def header(self, name: str, parameters: Mapping[str, str], result: str) -> str:
        declared = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
        return f"HELPER {result} {name}({declared})"
