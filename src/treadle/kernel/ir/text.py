"""Kernels and expressions as text. A kernel's text says all that its code depends on, so it is also its cache key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from treadle.ir.index import Index, Symbol, substitute
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import (
    Apply,
    Const,
    Dot,
    Expr,
    Fragment,
    Guards,
    Holds,
    IndexValue,
    Load,
    Reduce,
    Shuffle,
    Space,
    lookups,
    walk,
)
from treadle.kernel.ir.stages import Axis, Kernel, Store, expressions_of

INDENT = "  "
LONGEST_INLINE = 60
INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<",
    Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=",
}  # fmt: skip
_REDUCTIONS = {Op.ADD: "sum", Op.MUL: "product", Op.MAX: "maximum", Op.MIN: "minimum"}


class _Printer:
    """Values that are shared or long get a line of their own, which keeps the text linear in size."""

    def __init__(self, roots: Sequence[Expr], over: str = "") -> None:
        self.lines: list[str] = []
        self.texts: dict[Expr, str] = {}
        order = walk(roots)
        readers = Counter([*roots, *(operand for expr in order for operand in expr.operands)])
        for expr in order:
            text = self._text(expr, over)
            is_shared = readers[expr] > 1 and not isinstance(expr, Const)
            if is_shared or (len(text) > LONGEST_INLINE and expr not in roots):
                self.lines.append(f"t{len(self.lines)} = {text}")
                text = f"t{len(self.lines) - 1}"
            self.texts[expr] = text

    def index(self, index: Index) -> str:
        found = {each: Symbol(f"<{self.texts[each.value]}>", *each.bounds).index for each in lookups([index])}
        return str(substitute(index, found) if found else index)

    def guards(self, guards: Guards) -> str:
        return " and ".join(f"{self.index(guard)} >= 0" for guard in guards)

    def condition(self, guards: Guards) -> str:
        return f" if {self.guards(guards)}" if guards else ""

    def _text(self, expr: Expr, over: str) -> str:
        operands = [self.texts[operand] for operand in expr.operands]
        match expr:
            case Const(constant=constant):
                return constant.text if expr.dtype.name in ("float32", "bool") else f"{expr.dtype}({constant})"
            case IndexValue(index=index):
                return f"index({self.index(index)})"
            case Holds(guards=guards):
                return f"({self.guards(guards)})"
            case Load(storage=storage, address=address, guards=guards):
                return f"{storage.name}[{self.index(address)}{self.condition(guards)}]"
            case Reduce(combine=combine):
                return f"{_REDUCTIONS[combine]}({operands[0]}{over})"
            case Shuffle(mask=mask):
                return f"shuffle({operands[0]}, {mask})"
            case Fragment(unit=unit, number=number):
                return f"{unit}({', '.join(operands)})[{number}]"
            case Dot(unit=dot_unit):
                return f"{dot_unit}({', '.join(operands)})"
            case Apply(op=Op.CAST):
                return f"{expr.dtype}({operands[0]})"
            case Apply(op=Op.BITCAST):
                return f"bitcast({operands[0]}, {expr.dtype})"
        assert isinstance(expr, Apply)
        if expr.op in INFIX:
            return f"({operands[0]} {INFIX[expr.op]} {operands[1]})"
        return f"{expr.op.name.lower()}({', '.join(operands)})"


def guards_text(guards: Guards) -> str:
    return _Printer([]).guards(guards)


def value_text(value: Expr) -> str:
    printer = _Printer([value])
    return "; ".join([*printer.lines, printer.texts[value]])


def store_lines(stores: Sequence[Store], guards: Guards, over: str = "") -> list[str]:
    printer = _Printer(expressions_of(stores), over)
    return printer.lines + [
        f"{storage.name}[{printer.index(address)}] = {printer.texts[value]}{printer.condition(guards)}"
        for storage, address, value in stores
    ]


def axis_text(axis: Axis) -> str:
    words = [axis.type.name.lower(), f"{axis.name} < {axis.extent}"]
    if axis.is_fenced:
        words.insert(0, "fenced")
    if axis.ordered:
        words.insert(0, "summing" if axis.carries_sums else "ordered")
    text = " ".join(words)
    return f"{text} pipelined by {axis.pipeline}" if axis.pipeline else text


def kernel_text(kernel: Kernel) -> str:
    variables = [f"{each.name}: {each.low}..{each.high}" for each in kernel.variables]
    lines = [f"kernel {kernel.name}({', '.join([*map(repr, kernel.buffers), *variables])})"]
    lines += [f"{INDENT}{each.space.name.lower()} {each}" for each in kernel.written if each.space is not Space.GLOBAL]
    opened: set[Axis] = set()
    for stage in kernel.stages:
        lines += [INDENT * depth + axis_text(axis) for depth, axis in enumerate(stage.axes, 1) if axis not in opened]
        opened.update(stage.axes)
        indent = INDENT * (len(stage.axes) + 1)
        if stage.support:
            lines.append(f"{indent}only where {guards_text(stage.support)}")
        over = " over " + ", ".join(axis.name for axis in stage.reduced_axes)
        if stage.unit:
            over += f" on {stage.unit.unit}"
        if stage.term_guards:
            over += f" if {guards_text(stage.term_guards)}"
        lines += [indent + line for line in store_lines(stage.stores, stage.guards, over)]
    return "\n".join(lines)
