"""Draws docs/performance.svg from the table of ratios in docs/performance.md."""

import math
import re
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
CHART = PAGE.with_suffix(".svg")
ROW = re.compile(r"^\| `([\w-]+)` +\|(?:[^|]*\|){4} +\**([\d.]+)\** +\|", re.MULTILINE)
WIDTH, LINE, TOP, PARITY, DOUBLING = 720, 20, 52, 270, 130
WIN, LOSS, INK, RULE = "#2a7f62", "#c2492f", "#24292f", "#d8dee4"


def _place(ratio: float) -> float:
    return PARITY + DOUBLING * math.log2(ratio)


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def render() -> str:
    rows = sorted(((float(ratio), name) for name, ratio in ROW.findall(PAGE.read_text("utf-8"))), reverse=True)
    height = TOP + LINE * len(rows) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" fill="{INK}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        _text(WIDTH / 2, 18, "The fastest peer's time over Treadle's", "middle"),
    ]
    for mark in (0.5, 1, 2, 4, 8):
        x, colour = _place(mark), INK if mark == 1 else RULE
        parts += [
            f'<path d="M{x:.0f} {TOP - 6}V{height - 6}" stroke="{colour}"/>',
            _text(x, TOP - 12, f"{mark}", "middle"),
        ]
    for number, (ratio, name) in enumerate(rows):
        y, (start, end) = TOP + LINE * number, sorted((PARITY, _place(ratio)))
        colour = WIN if ratio >= 1 else LOSS
        parts.append(f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="14" fill="{colour}"/>')
        parts += [_text(130, y + 11, name, "end"), _text(end + 5, y + 11, f"{ratio:.2f}", "start")]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(render(), "utf-8")
