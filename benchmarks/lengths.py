"""Requests whose lengths never repeat, so that an engine gains nothing by keeping code for each shape."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.work import Runner


@dataclass(frozen=True)
class Lengths:
    """Shares out the lengths from `least` to `most` between the warm-up, the comparison of outputs and the turns."""

    least: int
    most: int
    warm_count: int
    turns: int
    per_turn: int
    compared_count: int = 3

    @property
    def label(self) -> str:
        return f"{self.least} to {self.most}"

    @property
    def warm(self) -> list[int]:
        """In geometric steps, as size classes are, with both ends of the range."""
        return [round(length) for length in np.geomspace(self.least, self.most, self.warm_count)]

    @property
    def compared(self) -> list[int]:
        return _spread(self._without(self.warm), self.compared_count)

    @property
    def timed(self) -> list[list[int]]:
        """The lengths of each turn. Every turn spans the range, so that a run of fewer turns is a fair sample."""
        lengths = _spread(self._without(self.warm + self.compared), self.turns * self.per_turn)
        generator = np.random.default_rng(0)
        bands = generator.permuted(np.reshape(lengths, (self.per_turn, self.turns)), axis=1)
        return generator.permuted(bands.T, axis=1).tolist()

    def _without(self, taken: list[int]) -> list[int]:
        return [length for length in range(self.least, self.most + 1) if length not in taken]


def _spread(lengths: list[int], count: int) -> list[int]:
    """The middle one of each of `count` equal parts."""
    if count > len(lengths):
        raise ValueError(f"{count} different lengths are needed, but only {len(lengths)} are left")
    return [lengths[(2 * part + 1) * len(lengths) // (2 * count)] for part in range(count)]


class Service:
    """Gives an engine a request of each length. It is warm once it is made."""

    def __init__(
        self, serve: Callable[[Any], Any], request_of: Callable[[int], Any], lengths: Lengths, threads: int = 1
    ) -> None:
        self._serve, self._request_of, self._lengths = serve, request_of, lengths
        self._map = ThreadPoolExecutor(threads).map if threads > 1 else map
        self._turns = iter(lengths.timed)
        self._seconds = 0.0
        self._latencies: list[float] = []
        self._answers(lengths.warm)

    def compared_answers(self) -> list[Any]:
        return self._answers(self._lengths.compared)

    def mean_seconds(self) -> float:
        """Takes a turn, and returns the elapsed time of all turns so far, divided by their requests."""
        self._take_turn()
        return self._seconds / len(self._latencies)

    def p99_seconds(self) -> float:
        """Takes a turn, and returns the 99th percentile of the latencies in all turns so far."""
        self._take_turn()
        return float(np.percentile(self._latencies, 99, method="higher"))

    def runner(self) -> Runner:
        return Runner(self.compared_answers, stopwatch=self.mean_seconds)

    def _answers(self, lengths: list[int]) -> list[Any]:
        return list(self._map(self._serve, map(self._request_of, lengths)))

    def _take_turn(self) -> None:
        requests = [self._request_of(length) for length in next(self._turns)]
        started = time.perf_counter()
        self._latencies += self._map(self._latency, requests)
        self._seconds += time.perf_counter() - started

    def _latency(self, request: Any) -> float:
        started = time.perf_counter()
        self._serve(request)
        return time.perf_counter() - started
