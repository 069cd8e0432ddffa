"""The cases of the surveys as rows, which is how a worker finds them. They are no part of the main table."""

from collections.abc import Iterable

from benchmarks.expressions import USUAL, Expression
from benchmarks.operation_table import GROUPS
from benchmarks.spelling_table import SPELLINGS
from benchmarks.work import CORES, Case, Row

SLICE_SECONDS = 0.01
"""Shorter than in the main table, since there are hundreds of cases."""


def _row(name: str, cases: Iterable[Case], peer: str, tolerance: float = Row.tolerance) -> Row:
    return Row(
        name,
        name,
        list(cases),
        1.0,
        (peer,),
        tolerance=tolerance,
        slice_seconds=SLICE_SECONDS,
        counts_cpu_time=CORES == 1,
    )


OPERATION_ROWS = [
    _row(f"operations {number}", group.cases(), "torch", group.tolerance) for number, group in enumerate(GROUPS)
]
SPELLING_ROWS = {
    name: _row(f"spellings of {name}", (Expression(other, usual, available) for other in others), USUAL)
    for name, (available, usual, others) in SPELLINGS.items()
}
SURVEY_ROWS = [*OPERATION_ROWS, *SPELLING_ROWS.values()]
