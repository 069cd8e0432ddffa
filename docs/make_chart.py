"""Draws docs/performance.svg from the tables of ratios in docs/performance.md."""

import math
import re
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
CHART = PAGE.with_suffix(".svg")
ROW = re.compile(r"^\| `([\w-]+)` +\|(?:[^|]*\|){4} +\**([\d.]+)\** +\|", re.MULTILINE)
COLUMNS = [["Whole models", "Start-up and call overhead"], ["Kernels"]]
"""The page's sections that each column of the chart shows."""
COLUMN_WIDTH, LINE, TOP = 450, 16, 48
NAMES_END, AXIS_START, AXIS_END = 160, 170, 410
"""Within a column. The axis leaves room after it for a ratio."""
DOUBLINGS = range(-3, 4)
"""The marks of the axis. A bar beyond them is cut short."""
WIN, LOSS, INK, RULE = "#2a7f62", "#c2492f", "#24292f", "#d8dee4"


def _text(x: float, y: float, words: str, anchor: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'


def _ratios(section: str) -> list[tuple[float, str]]:
    """The section's ratios with their rows' names, the greatest first."""
    text = PAGE.read_text("utf-8").partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    return sorted(((float(ratio), name) for name, ratio in ROW.findall(text)), reverse=True)


def _place(ratio: float) -> float:
    doublings = min(max(math.log2(ratio), DOUBLINGS[0]), DOUBLINGS[-1])
    return AXIS_START + (AXIS_END - AXIS_START) * (doublings - DOUBLINGS[0]) / (len(DOUBLINGS) - 1)


def _axis(bottom: int) -> list[str]:
    parts = []
    for doublings in DOUBLINGS:
        x, colour = _place(2**doublings), RULE if doublings else INK
        mark = f"1/{2**-doublings}" if doublings < 0 else f"{2**doublings}"
        parts += [f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>', _text(x, TOP - 8, mark, "middle")]
    return parts


def _bars(sections: list[str]) -> tuple[list[str], int]:
    """One column's shapes, and where they end."""
    parts, y = [], TOP
    for section in sections:
        parts.append(_text(4, y + 12, section, "start", "bold"))
        y += LINE
        for ratio, name in _ratios(section):
            start, end = sorted((_place(1), _place(ratio)))
            colour = WIN if ratio >= 1 else LOSS
            parts.append(f'<rect x="{start:.1f}" y="{y + 2}" width="{end - start:.1f}" height="12" fill="{colour}"/>')
            parts += [_text(NAMES_END, y + 12, name, "end"), _text(end + 5, y + 12, f"{ratio:.2f}", "start")]
            y += LINE
        y += LINE // 2
    return parts, y


def render() -> str:
    columns = [_bars(sections) for sections in COLUMNS]
    width, height = COLUMN_WIDTH * len(columns), max(bottom for _, bottom in columns)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" fill="{INK}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(width / 2, 18, "The fastest peer's time over Treadle's", "middle"),
    ]
    for number, (bars, bottom) in enumerate(columns):
        parts += [f'<g transform="translate({number * COLUMN_WIDTH})">', *_axis(bottom - LINE // 2), *bars, "</g>"]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(render(), "utf-8")
