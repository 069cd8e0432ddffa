"""Texts, sizes and conditions as C expressions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping

from treadle.ir.dimensions import Assumption
from treadle.ir.index import Affine, Atom, Index, Product, Quotient, Symbol, combination, offset, terms

INT64_MAX = (1 << 63) - 1
_RELATIONS: dict[object, str] = {operator.ge: ">=", operator.eq: "==", operator.ne: "!="}


def string(text: str) -> str:
    """A string literal. All but the plainest characters are escaped, so that no text can end the literal."""
    letters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(letters)}"'


def braced(items: Iterable[object]) -> str:
    """The initialiser of an array or a structure."""
    return "{" + ", ".join(map(str, items)) + "}"


def _number(value: int) -> str:
    return str(max(min(value, INT64_MAX), -INT64_MAX))


def size(index: Index, names: Mapping[Symbol, str]) -> str:
    """A size, computed by the saturating functions of `runtime.c`. A symbol without a name is a constant."""

    def folded(function: str, operands: list[str]) -> str:
        return functools.reduce(lambda first, second: f"{function}({first}, {second})", operands)

    def of_atom(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return names[atom] if atom in names else _number(atom.read())
        operands = [size(each, names) for each in atom.operands]
        if isinstance(atom, Product):
            return folded("multiply", operands)
        return folded("quotient" if isinstance(atom, Quotient) else "modulo", operands)

    if not isinstance(index, Affine):
        return _number(index)
    parts = [
        of_atom(atom) if scale == 1 else f"multiply({_number(scale)}, {of_atom(atom)})" for atom, scale in index.terms
    ]
    return folded("add", [*parts, _number(index.constant)] if index.constant else parts)


def holds(condition: Assumption, names: Mapping[Symbol, str]) -> str:
    return f"{size(condition.value, names)} {_RELATIONS[condition.relation]} 0"


def condition_text(condition: Assumption) -> str:
    """A condition as a message shows it, with no negative term on either side."""
    value, relation = condition
    left = combination([(atom.index, scale) for atom, scale in terms(value) if scale > 0], max(offset(value), 0))
    if isinstance(left, int):
        return f"{left - value} {_RELATIONS[relation].replace('>', '<')} {left}"
    return f"{left} {_RELATIONS[relation]} {left - value}"
