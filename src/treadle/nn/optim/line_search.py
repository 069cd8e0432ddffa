"""Internal: a step along a line that meets the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6).

Its constants are PyTorch's, so the two take the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from treadle import Tensor

SUFFICIENT_DECREASE, CURVATURE = 1e-4, 0.9
"""The constants of the two Wolfe conditions."""
LEAST_ADVANCE, MOST_GROWTH = 0.01, 10
"""Until there is a bracket, a trial goes on by at least this share of the last advance, to at most this multiple."""
MARGIN = 0.1
"""A trial within this share of a bracket's end shrinks it too little, if that happens twice running."""


class Point(NamedTuple):
    distance: float
    """In multiples of the direction."""
    loss: float
    slope: float
    gradient: Tensor


def _cubic_minimum(first: Point, second: Point, low: float, high: float) -> float:
    """Where the cubic with the two points' losses and slopes is least, from `low` to `high`; or else the middle."""
    left, right = sorted((first, second), key=lambda point: point.distance)
    width, middle = right.distance - left.distance, (low + high) / 2
    if width == 0:
        return middle
    bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width
    square = bend * bend - left.slope * right.slope
    if not 0 <= square < math.inf:
        return middle
    root = math.sqrt(square)
    if (denominator := right.slope - left.slope + 2 * root) == 0:
        return middle
    return min(max(right.distance - width * (right.slope + root - bend) / denominator, low), high)


class WolfeSearch:
    """`evaluate` gives the point at a distance. A bracket narrower than `resolution` is not divided."""

    def __init__(self, evaluate: Callable[[float], Point], start: Point, resolution: float, most_trials: int) -> None:
        self._evaluate, self._start, self._resolution = evaluate, start, resolution
        self._trials_left = most_trials
        """The first evaluation does not count as a trial."""

    def _trial(self, distance: float) -> Point:
        self._trials_left -= 1
        return self._evaluate(distance)

    def _is_too_high(self, point: Point) -> bool:
        """Whether the loss has not decreased enough. NaN has not, so the search backs away from it."""
        return not point.loss <= self._start.loss + SUFFICIENT_DECREASE * point.distance * self._start.slope

    def _is_flat(self, point: Point) -> bool:
        return abs(point.slope) <= -CURVATURE * self._start.slope

    def run(self, distance: float) -> Point:
        """Goes further and further from `distance` on, until a good point is found or has been passed."""
        before, point, count = self._start, self._evaluate(distance), 0
        while self._trials_left > 0:
            if self._is_too_high(point) or (count > 1 and point.loss >= before.loss):
                return self._zoom(before, point)
            if self._is_flat(point):
                return point
            if point.slope >= 0:
                return self._zoom(before, point)
            least = point.distance + LEAST_ADVANCE * (point.distance - before.distance)
            before, point = point, self._trial(_cubic_minimum(before, point, least, MOST_GROWTH * point.distance))
            count += 1
        return point if point.loss < self._start.loss else self._start

    def _zoom(self, first: Point, second: Point) -> Point:
        """Narrows a bracket that holds a good point."""
        best, other = (second, first) if second.loss < first.loss else (first, second)
        was_near_end = False
        while self._trials_left > 0 and abs(best.distance - other.distance) >= self._resolution:
            low, high = sorted((best.distance, other.distance))
            distance, margin = _cubic_minimum(best, other, low, high), MARGIN * (high - low)
            is_near_end = min(high - distance, distance - low) < margin
            if is_near_end and (was_near_end or distance in (low, high)):
                distance, is_near_end = min(max(distance, low + margin), high - margin), False
            point, was_near_end = self._trial(distance), is_near_end
            if self._is_too_high(point) or point.loss >= best.loss:
                other = point
                continue
            if self._is_flat(point):
                return point
            if point.slope * (other.distance - best.distance) >= 0:
                other = best
            best = point
        return best
