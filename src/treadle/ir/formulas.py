"""Indices as a Python function, for those that are evaluated on every call with new sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.index import Affine, Atom, Product, Quotient, Remainder, Symbol


def formula(value: Any, parameters: Sequence[Symbol]) -> Callable[..., Any]:
    """A function from the values of `parameters` to the value of an index, or of nested tuples of indices.

    The function is some twenty times quicker than `evaluate`. It is compiled from text, which holds only numbers and
    names that are made here.
    """
    names: dict[Atom, str] = {symbol: f"x{number}" for number, symbol in enumerate(parameters)}
    functions: dict[str, Any] = {"__builtins__": {}}

    def text(item: Any) -> str:
        if isinstance(item, tuple):
            return "(" + "".join(f"{text(each)}, " for each in item) + ")"
        if not isinstance(item, Affine):
            return str(int(item))
        products = [f"{factor} * {atom_text(atom)}" for atom, factor in item.terms]
        return f"({' + '.join(products)} + {item.constant})"

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return names[atom] if atom in names else str(atom.read())
        operands = [*map(text, atom.operands)]
        if isinstance(atom, Product):
            return " * ".join(operands)
        if isinstance(atom, Quotient | Remainder):
            numerator, divisor = operands
            sign = "//" if isinstance(atom, Quotient) else "%"
            return f"({divisor} and {numerator} {sign} {divisor})"  # A divisor of 0 gives 0.
        name = f"f{len(functions)}"
        functions[name] = atom.rebuild
        return f"{name}({', '.join(operands)})"

    signature = ", ".join(f"x{number}" for number in range(len(parameters)))
    return eval(f"lambda {signature}: {text(value)}", functions)  # type: ignore[no-any-return]
