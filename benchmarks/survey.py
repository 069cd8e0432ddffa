"""Times many small cases against one peer, and prints the worst first."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Collection, Iterable

from benchmarks.measure import Result, measure
from benchmarks.report import duration
from benchmarks.work import OURS, Row
from benchmarks.worker import Worker

Chosen = tuple[Row, int]
"""A row, and the number of one of its cases."""


def parse_arguments(module: str, description: str, kind: str, known: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("names", nargs="*", metavar=kind.upper(), help=f"from {', '.join(known)} (default: all)")
    parser.add_argument(
        "--seconds", type=float, default=0.1, help="of slices, for each engine and case (default %(default)s)"
    )
    parser.add_argument("--verbose", action="store_true", help="show what the engines print, tracebacks included")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in known:
            parser.error(f"unknown {kind} {name!r}: expected one of {', '.join(known)}")
    arguments.names = arguments.names or list(known)
    return arguments


def run(chosen: Iterable[Chosen], arguments: argparse.Namespace) -> list[Result]:
    """Each result also goes to standard error as it is measured."""
    results, workers = [], {}
    with contextlib.ExitStack() as stack:
        for row, number in chosen:
            for engine in set(row.engines) - workers.keys():
                workers[engine] = stack.enter_context(contextlib.closing(Worker(engine, arguments.verbose)))
            result = measure(row, number, workers, arguments.seconds, patience=60)
            outcome = result.failures or f"{duration(result.seconds[OURS])}, ratio {result.ratio():.2f}"
            print(f"{result.case.label}: {outcome}", file=sys.stderr)
            results.append(result)
    return results


def table(results: list[Result], heading: str, figure: Callable[[float], float]) -> str:
    """The lowest ratios first, and then the cases that failed. `figure` turns a ratio into the column `heading`."""
    lines = [f"| {heading} | Treadle | Peer | Kernels | Case |", "|--:|--:|--:|--:|---|"]
    for result in sorted((result for result in results if not result.failures), key=Result.ratio):
        times = [duration(result.seconds[engine]) for engine in (OURS, result.fastest_peer())]
        cells = [f"{figure(result.ratio()):.2f}", *times, str(result.case.count_kernels()), result.case.label]
        lines.append(f"| {' | '.join(cells)} |")
    failures = [
        f"- {result.case.label}: {engine}: {reason}" for result in results for engine, reason in result.failures.items()
    ]
    return "\n".join([*lines, "", *failures]).strip()
