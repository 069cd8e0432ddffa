"""Draws docs/performance.svg from the table of ratios in docs/performance.md."""

import math
import re
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
CHART = PAGE.with_suffix(".svg")
ROW = re.compile(r"^\| `([\w-]+)` +\|(?:[^|]*\|){4} +\**([\d.]+)\** +\|", re.MULTILINE)
WIDTH, LINE, TOP = 720, 20, 52
LEFT, RIGHT = 150, 670
"""The ends of the axis, with room beyond them for a row's name and its ratio."""
WIN, LOSS, INK, RULE = "#2a7f62", "#c2492f", "#24292f", "#d8dee4"


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def render() -> str:
    rows = sorted(((float(ratio), name) for name, ratio in ROW.findall(PAGE.read_text("utf-8"))), reverse=True)
    # The axis is in doublings, and reaches at least one to each side of parity.
    least = min(-1, math.floor(math.log2(rows[-1][0])))
    most = max(1, math.ceil(math.log2(rows[0][0])))

    def place(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - least) / (most - least)

    height = TOP + LINE * len(rows) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" fill="{INK}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        _text(WIDTH / 2, 18, "The fastest peer's time over Treadle's", "middle"),
    ]
    for doublings in range(least, most + 1):
        x, colour = place(2**doublings), RULE if doublings else INK
        mark = f"1/{2**-doublings}" if doublings < 0 else f"{2**doublings}"
        parts += [
            f'<path d="M{x:.0f} {TOP - 6}V{height - 6}" stroke="{colour}"/>',
            _text(x, TOP - 12, mark, "middle"),
        ]
    for number, (ratio, name) in enumerate(rows):
        y, (start, end) = TOP + LINE * number, sorted((place(1), place(ratio)))
        colour = WIN if ratio >= 1 else LOSS
        parts.append(f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="14" fill="{colour}"/>')
        parts += [_text(130, y + 11, name, "end"), _text(end + 5, y + 11, f"{ratio:.2f}", "start")]
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(render(), "utf-8")
