"""Results in a JSON file, so that several runs can make one table. As a script, it prints a file's table."""

import argparse
import json
from pathlib import Path

from benchmarks.measure import Result, Results
from benchmarks.report import report
from benchmarks.rows import ROWS
from benchmarks.work import Row


def save(path: Path, row: Row, cases: list[Result]) -> None:
    """Replaces this row in the file, and keeps the others."""
    rows = json.loads(path.read_bytes()) if path.exists() else {}
    rows[row.name] = {
        result.case.label: {"seconds": result.seconds, "failures": result.failures, "floor": result.floor}
        for result in cases
    }
    path.write_text(json.dumps(rows, indent=1))


def load(path: Path) -> Results:
    """In the table's order. A row whose cases have changed since it was saved is left out."""
    rows = json.loads(path.read_bytes())
    return [
        (row, [Result(case, **rows[row.name][case.label]) for case in row.cases])
        for row in ROWS
        if all(case.label in rows.get(row.name, {}) for case in row.cases)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saved", description="Prints a saved table.")
    parser.add_argument("file", type=Path, help="written by `python -m benchmarks --save FILE`")
    print(report(load(parser.parse_args().file)))
