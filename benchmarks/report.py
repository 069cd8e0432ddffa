"""The results as text: the detail of each case, and Markdown tables of all."""

import itertools
import statistics

from benchmarks.measure import Result
from benchmarks.work import OURS, Row

Results = list[tuple[Row, list[Result]]]


def detail(row: Row, result: Result) -> str:
    """A line for each engine, the fastest first."""
    ratio = result.ratio(row)
    lines = [f"{row.name} {result.case.label}" + ("" if ratio is None else f": ratio {ratio:.2f}")]
    for engine in sorted(result.seconds, key=result.seconds.get):
        lines.append(f"  {engine:<21}{_time(result.seconds[engine]):>9}{_rate(result, engine):>17}".rstrip())
    return "\n".join([*lines, *(f"  {engine:<21}{reason}" for engine, reason in result.failures.items())])


def report(results: Results) -> str:
    """A table for each run of rows with like peers; the summary; and what is missing, and why."""
    groups = itertools.groupby(results, lambda pair: {"transformers", "torch-nhwc"} & {*pair[0].rivals})
    notes: dict[tuple[str, str], list[str]] = {}
    for row, cases in results:
        for result in cases:
            for failure in result.failures.items():
                notes.setdefault(failure, []).append(f"{row.name} {result.case.label}")
    lines = [f"- {engine}: {reason} ({'; '.join(places)})" for (engine, reason), places in notes.items()]
    return "\n\n".join([*(_times(list(group)) for _, group in groups), _summary(results), "\n".join(lines)]).rstrip()


def _times(results: Results) -> str:
    asked = {name for _, cases in results for result in cases for name in (*result.seconds, *result.failures)}
    engines = list(dict.fromkeys(name for row, _ in results for name in row.engines if name in asked))
    lines = [["Row", "Work", *engines, "Our rate", "Ratio"]]
    for row, cases in results:
        for result in cases:
            times = [_cell(result, engine) for engine in engines]
            lines.append([row.name, result.case.label, *times, _rate(result, OURS), _ratio(result.ratio(row))])
    return _markdown(lines)


def _summary(results: Results) -> str:
    lines = [["Row", "Fastest peer", "Ratio", "First target", "Final target", "Reached", "Share of floor"]]
    for row, cases in results:
        ratios = [result.ratio(row) for result in cases]
        mean = None if None in ratios else statistics.geometric_mean(ratios)
        peers = dict.fromkeys(filter(None, (result.fastest_rival(row) for result in cases)))
        reached = "" if mean is None else ("neither", "first", "final")[sum(mean >= target for target in row.targets)]
        lines.append([row.name, ", ".join(peers), _ratio(mean), *map(str, row.targets), reached, _share(cases)])
    return _markdown(lines)


def _share(cases: list[Result]) -> str:
    """The floor over our time."""
    if not all(result.floor and OURS in result.seconds for result in cases):
        return ""
    return f"{statistics.geometric_mean(result.floor / result.seconds[OURS] for result in cases):.0%}"


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled)


def _cell(result: Result, engine: str) -> str:
    if engine in result.seconds:
        return _time(result.seconds[engine])
    return "see below" if engine in result.failures else ""


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _rate(result: Result, engine: str) -> str:
    amount = result.case.amount
    return f"{amount.count / result.seconds[engine]:.1f} {amount.unit}/s" if amount and engine in result.seconds else ""


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"
