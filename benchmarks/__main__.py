"""Times Treadle beside its peers, and prints a Markdown table. A ratio above 1 means that Treadle is the faster."""

import argparse
import contextlib
import sys

from benchmarks.floors import floor_seconds, peak_operations
from benchmarks.measure import measure
from benchmarks.report import Results, detail, report
from benchmarks.rows import ROWS
from benchmarks.work import OURS
from benchmarks.worker import Worker

ROW_NAMES = [row.name for row in ROWS]
ENGINE_NAMES = list(dict.fromkeys(name for row in ROWS for name in row.engines))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"from {', '.join(ROW_NAMES)} (default: all)")
    parser.add_argument(
        "--engines",
        type=lambda text: text.split(","),
        default=ENGINE_NAMES,
        metavar="A,B",
        help=f"from {', '.join(ENGINE_NAMES)} (default: all; {OURS} runs only if it is named)",
    )
    parser.add_argument("--quick", action="store_true", help=f"only {OURS} and one peer for each row, for tuning")
    parser.add_argument("--seconds", type=float, default=1, help="of slices, for each engine and shape (default 1)")
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds to wait for an engine that is not counted (default 60)"
    )
    parser.add_argument("--verbose", action="store_true", help="show what the engines print, tracebacks included")
    arguments = parser.parse_args()
    for kind, given, known in (("row", arguments.rows, ROW_NAMES), ("engine", arguments.engines, ENGINE_NAMES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: expected one of {', '.join(known)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    workers = {name: Worker(name, arguments.verbose) for name in arguments.engines}
    results: Results = []
    with contextlib.ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.close)
        for row in (row for row in ROWS if row.name in (arguments.rows or ROW_NAMES)):
            chosen = {name: workers[name] for name in workers if not arguments.quick or name in (OURS, row.quick_rival)}
            results.append((row, []))
            for number in range(len(row.cases)):
                result = measure(row, number, chosen, arguments.seconds * row.effort, arguments.patience)
                result.floor = 0 if arguments.quick else floor_seconds(result.case.amount)
                print(detail(row, result), file=sys.stderr)
                results[-1][1].append(result)
    print(report(results))
    if not arguments.quick:
        print(f"\nThe cores' peak is {peak_operations() / 1e9:.0f} GFLOP/s.")
    return any(OURS in result.failures for _, cases in results for result in cases)


if __name__ == "__main__":
    sys.exit(main())
