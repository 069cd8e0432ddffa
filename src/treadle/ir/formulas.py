"""Indices as a Python function, for those that are evaluated on every call with new sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.ir.index import Affine, Atom, Product, Quotient, Symbol


def formula(value: Any, parameters: Sequence[Symbol]) -> Callable[..., Any]:
    """A function from the values of `parameters` to that of an index, or of nested tuples of indices.

    It is some twenty times quicker than `evaluate`. Its text holds only numbers and names that are made here.
    """
    names = {symbol: f"x{number}" for number, symbol in enumerate(parameters)}
    text = f"lambda {', '.join(f'x{number}' for number in range(len(parameters)))}: {_text(value, names)}"
    return eval(text, {"__builtins__": {}})  # type: ignore[no-any-return]


def _text(value: Any, names: Mapping[Symbol, str]) -> str:
    if isinstance(value, tuple):
        return f"({''.join(f'{_text(item, names)}, ' for item in value)})"
    if not isinstance(value, Affine):
        return str(int(value))
    return f"({''.join(f'{factor} * {_atom_text(atom, names)} + ' for atom, factor in value.terms)}{value.constant})"


def _atom_text(atom: Atom, names: Mapping[Symbol, str]) -> str:
    if isinstance(atom, Symbol):
        return names[atom] if atom in names else str(atom.read())
    operands = [_text(operand, names) for operand in atom.operands]
    if isinstance(atom, Product):
        return " * ".join(operands)
    numerator, divisor = operands
    return f"({divisor} and {numerator} {'//' if isinstance(atom, Quotient) else '%'} {divisor})"
