"""The results as text: the detail of each case, and the Markdown table of docs/performance.md."""

import statistics
from collections.abc import Collection, Iterable

from benchmarks.measure import Result, Results
from benchmarks.onnx_models import SERIAL_ONNXRUNTIME
from benchmarks.work import FIXED, OURS, SHALLOW, Row, Section

TITLES = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "torch-nhwc": "PyTorch, channels last",
    "torch-compiled": "torch.compile",
    "torch-compiled-nhwc": "torch.compile, channels last",
    "torch-flex": "FlexAttention",
    "jax": "JAX",
    "jax-nhwc": "JAX, channels last",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-fused": "ONNX Runtime",
    SERIAL_ONNXRUNTIME: "ONNX Runtime, one thread a request",
    FIXED: "Treadle at fixed sizes",
    SHALLOW: "Treadle with 12 layers",
    "transformers-f32": "transformers",
    "llama.cpp-no-flash": "llama.cpp",
    "llama.cpp-bf16": "llama.cpp",
}
"""What the table calls the engines, where that is not their name."""
SUMMARY_HEADER = [
    "| Section | Rows | Geometric mean | Median | Rows won | Targets reached |",
    "|---|--:|--:|--:|--:|--:|",
]
HEADER = [
    "| Row | Work | Treadle | Fastest peer | tinygrad | Ratio | Target | Share of floor |",
    "|---|---|--:|---|--:|--:|--:|--:|",
]


def detail(row: Row, result: Result) -> str:
    """A line for each engine, the fastest first."""
    ratio = result.ratio()
    lines = [f"{row.name} {result.case.label}" + ("" if ratio is None else f": ratio {ratio:.2f}")]
    for engine in sorted(result.seconds, key=result.seconds.get):
        lines.append(f"  {engine:<21}{duration(result.seconds[engine]):>9}{_rate(result, engine):>17}".rstrip())
    return "\n".join([*lines, *(f"  {engine:<21}{reason}" for engine, reason in result.failures.items())])


def report(results: Results) -> str:
    """Each section's mean; its table; and which times are missing, and why."""
    sections = {section: [each for each in results if each[0].section is section] for section in Section}
    sections = {section: rows for section, rows in sections.items() if rows}
    parts = ["\n".join([*SUMMARY_HEADER, *(_summary(section, rows) for section, rows in sections.items())])]
    for section, rows in sections.items():
        parts += [f"## {section.value}", "\n".join([*HEADER, *(_line(row, cases) for row, cases in rows)])]
    return "\n\n".join(filter(None, [*parts, _missing(results)]))


def _mean(values: Iterable[float | None]) -> float | None:
    """None if any is missing, since a mean of the other cases would be that of other work."""
    values = list(values)
    return statistics.geometric_mean(values) if all(values) else None


def _row_ratio(cases: list[Result], among: Collection[str] = ()) -> float | None:
    return _mean(result.ratio(among) for result in cases)


def _targeted_ratio(row: Row, cases: list[Result]) -> float | None:
    if row.targets_floor:
        return _mean(result.floor / result.seconds[OURS] if OURS in result.seconds else None for result in cases)
    return _row_ratio(cases, row.target_peers)


def _reaches_target(row: Row, cases: list[Result]) -> bool:
    ratio = _targeted_ratio(row, cases)
    return ratio is not None and round(ratio, 2) >= row.target  # As the table shows it.


def _summary(section: Section, results: Results) -> str:
    """Rows without a ratio are counted, and left out of the means."""
    ratios = [ratio for _, cases in results if (ratio := _row_ratio(cases))]
    means = [f"{_mean(ratios):.2f}", f"{statistics.median(ratios):.2f}"] if ratios else ["", ""]
    won = sum(round(ratio, 2) > 1 for ratio in ratios)
    reached = sum(_reaches_target(row, cases) for row, cases in results)
    return f"| {section.value} | {len(results)} | {' | '.join(means)} | {won} | {reached} |"


def _line(row: Row, cases: list[Result]) -> str:
    ours, tinygrad = (_mean(result.seconds.get(engine) for result in cases) for engine in (OURS, "tinygrad"))
    theirs = _mean(result.seconds.get(result.fastest_peer()) for result in cases)
    ratio, floor = _row_ratio(cases), _mean(result.floor for result in cases)
    cells = [
        f"`{row.name}`",
        row.work,
        duration(ours) if ours else "",
        f"{duration(theirs)}, {_fastest_peers(cases)}" if theirs else "",
        duration(tinygrad) if tinygrad else "",
        f"{ratio:.2f}" if ratio else "",
        _target(row, cases),
        f"{floor / ours:.0%}" if floor and ours else "",
    ]
    return f"| {' | '.join(cells)} |"


def _fastest_peers(cases: list[Result], among: Collection[str] = ()) -> str:
    peers = (result.fastest_peer(among) for result in cases)
    return " or ".join(sorted({TITLES.get(peer, peer) for peer in peers}))


def _target(row: Row, cases: list[Result]) -> str:
    ratio = _targeted_ratio(row, cases)
    if ratio is None:
        return ""
    text = f"{row.target:.0%} of the floor" if row.targets_floor else str(row.target)
    if row.target_peers:
        text += f" against {_fastest_peers(cases, row.target_peers)} (is {ratio:.2f})"
    return text if _reaches_target(row, cases) else f"{text}, missed"


def _missing(results: Results) -> str:
    """A peer without a time might have been the fastest, so each one is named."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for row, cases in results:
        for result in cases:
            for engine in row.engines:
                if engine not in result.seconds:
                    places.setdefault((engine, result.failures.get(engine, "not run")), {})[row.name] = None
    return "\n".join(f"- {engine}: {reason} ({', '.join(rows)})" for (engine, reason), rows in places.items())


def _rate(result: Result, engine: str) -> str:
    amount = result.case.amount
    return f"{amount.count / result.seconds[engine]:.1f} {amount.unit}/s" if amount else ""


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"
