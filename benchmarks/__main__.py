"""Times Treadle beside its peers, and prints a Markdown table. A ratio above 1 means that Treadle is the faster."""

import argparse
import contextlib
import dataclasses
import sys
import time
from pathlib import Path

from benchmarks.floors import floor_seconds, peak_operations
from benchmarks.measure import Result, Results, measure
from benchmarks.report import detail, report
from benchmarks.rows import ROWS
from benchmarks.saved import load, save
from benchmarks.work import OURS, Row
from benchmarks.worker import Worker

BASELINE = "baseline"
ROW_NAMES = [row.name for row in ROWS]
ENGINE_NAMES = list(dict.fromkeys(name for row in ROWS for name in row.engines))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"from {', '.join(ROW_NAMES)} (default: all)")
    engines = parser.add_mutually_exclusive_group()
    engines.add_argument(
        "--engines",
        type=lambda text: text.split(","),
        default=ENGINE_NAMES,
        metavar="A,B",
        help=f"from {', '.join(ENGINE_NAMES)} (default: all; {OURS} runs only if it is named)",
    )
    engines.add_argument("--quick", action="store_true", help=f"only {OURS} and one peer for each row, for tuning")
    engines.add_argument(
        "--baseline", type=Path, metavar="FOLDER", help="another checkout of Treadle, as the only peer"
    )
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="add each row to this JSON file, and print all its rows"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=1,
        help="of slices, for each engine and shape (default 1); below 1, also the share of new lengths that is timed",
    )
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds to wait for a slow peer, such as tinygrad (default 60)"
    )
    parser.add_argument("--verbose", action="store_true", help="show what the engines print, tracebacks included")
    arguments = parser.parse_args()
    for kind, given, known in (("row", arguments.rows, ROW_NAMES), ("engine", arguments.engines, ENGINE_NAMES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: expected one of {', '.join(known)}")
    if arguments.baseline and not (arguments.baseline / "src/treadle").is_dir():
        parser.error(f"{arguments.baseline} is not a checkout of Treadle: it has no src/treadle")
    if arguments.baseline and arguments.save:
        parser.error("--save keeps results against the peers, so it cannot be used with --baseline")
    return arguments


def chosen_rows(arguments: argparse.Namespace) -> list[Row]:
    rows = [row for row in ROWS if row.name in (arguments.rows or ROW_NAMES)]
    if arguments.baseline:
        return [
            dataclasses.replace(row, target=1.0, peers=(BASELINE,), target_peers=(), targets_floor=False)
            for row in rows
        ]
    return rows


def chosen_workers(arguments: argparse.Namespace) -> dict[str, Worker]:
    if arguments.baseline:
        source = arguments.baseline.resolve() / "src"
        return {OURS: Worker(OURS, arguments.verbose), BASELINE: Worker(OURS, arguments.verbose, source)}
    return {name: Worker(name, arguments.verbose) for name in arguments.engines}


def measure_case(row: Row, case: int, workers: dict[str, Worker], arguments: argparse.Namespace) -> Result:
    with contextlib.ExitStack() as stack:
        if row.turns:
            for name in workers.keys() & row.engines:
                stack.enter_context(workers[name].afresh())
        return measure(row, case, workers, arguments.seconds * row.effort, arguments.patience)


def main() -> int:
    arguments = parse_arguments()
    workers, has_floors = chosen_workers(arguments), not (arguments.quick or arguments.baseline)
    results: Results = []
    with contextlib.ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.close)
        for row in chosen_rows(arguments):
            chosen = {name: workers[name] for name in workers if not arguments.quick or name in (OURS, row.quick_peer)}
            cases, started = [], time.perf_counter()
            for number in range(len(row.cases)):
                result = measure_case(row, number, chosen, arguments)
                result.floor = floor_seconds(result.case.amount) if has_floors or row.targets_floor else 0
                print(detail(row, result), file=sys.stderr)
                cases.append(result)
            print(f"{row.name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
            results.append((row, cases))
            if arguments.save:
                save(arguments.save, row, cases)
    print(report(load(arguments.save) if arguments.save else results))
    if has_floors:
        print(f"\nThe cores' peak is {peak_operations() / 1e9:.0f} GFLOP/s.")
    return any(OURS in result.failures for _, cases in results for result in cases)


if __name__ == "__main__":
    sys.exit(main())
