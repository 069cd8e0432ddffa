"""The definitions of the routines that a kernel calls."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.gpu.dialect import Dialect
from treadle.backends.gpu.writer import Writer, value_type
from treadle.kernel.ir.expression import Apply, Const, Expr, walk
from treadle.kernel.ir.routines import Routine, RoutineCall


class Routines:
    """Adds each routine to the helpers of the kernel's writer, after those that it calls."""

    def __init__(self, writer: Writer, dialect: Dialect) -> None:
        self.helpers, self.new_writer, self.dialect = writer.helpers, type(writer), dialect
        self._names: dict[Routine, str] = {}

    def call(self, routine: Routine, operands: Sequence[str]) -> str:
        if routine not in self._names:
            self._names[routine] = f"{routine.name}_{len(self._names)}"
            self._define(routine)
        return f"{self._names[routine]}({', '.join(operands)})"

    def _define(self, routine: Routine) -> None:
        writer = self.new_writer()
        writer.helpers = self.helpers
        values: dict[Expr, str] = {each: f"p{each.number}" for each in routine.parameters}
        for expr in walk([routine.result]):
            operands, kind = [values[each] for each in expr.operands], value_type(expr.dtype)
            match expr:
                case Const(constant=constant):
                    values[expr] = self.dialect.literal(writer, constant)
                case Apply():
                    values[expr] = writer.let(kind, self.dialect.operation(writer, expr, operands))
                case RoutineCall(routine=callee):
                    values[expr] = writer.let(kind, self.call(callee, operands))
        writer.line(f"return {values[routine.result]};")
        parameters = {values[each]: value_type(each.dtype) for each in routine.parameters}
        header = writer.header(self._names[routine], parameters, value_type(routine.result.dtype))
        self.helpers["\n".join([f"{header} {{", *writer.lines, "}"])] = None
