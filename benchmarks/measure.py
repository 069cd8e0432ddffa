"""The method: engines take turns in short slices while the others are paused, and the best slices are compared."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from benchmarks.work import OURS, Case, Row
from benchmarks.worker import EngineError, Worker

LEAST_ROUNDS = 3
OUT_OF_THE_RACE = 3.0
"""A shared machine's speed can swing by a factor of two, so more slices cannot close a gap of this size."""


@dataclass
class Result:
    """The outcome of one case."""

    case: Case
    seconds: dict[str, float] = field(default_factory=dict)
    """Each engine's time for a call, in its best slice, or over all turns if the row counts those."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why an engine has no time."""
    floor: float = 0
    """The least seconds that the case could take, if that is known."""

    def fastest_peer(self, among: Collection[str] = ()) -> str | None:
        """Of all that were timed, unless `among` names some."""
        peers = [name for name in self.seconds if name != OURS and (not among or name in among)]
        return min(peers, key=self.seconds.get, default=None)

    def ratio(self, among: Collection[str] = ()) -> float | None:
        peer = self.fastest_peer(among)
        return self.seconds[peer] / self.seconds[OURS] if peer and OURS in self.seconds else None


Results = list[tuple[Row, list[Result]]]
"""Each row, with the outcomes of its cases."""


def measure(row: Row, case: int, workers: dict[str, Worker], seconds: float, patience: float) -> Result:
    """Gives each engine about `seconds` of slices. Slow peers have `patience` seconds for any one step."""
    result = Result(row.cases[case])

    def ask(names: list[str], *question: object) -> dict:
        answers = {}
        for name in names:
            try:
                answers[name] = workers[name].ask(*question, patience=patience if name in row.slow_peers else None)
            except EngineError as error:
                result.failures[name] = str(error)
        return answers

    outputs = ask([name for name in row.engines if name in workers], "prepare", row.name, case)
    result.failures |= _disagreements(outputs, row.tolerance)
    if row.turns:
        timed = list(outputs)
        for _ in range(_turns(row, seconds)):
            timed = [name for name in timed if name not in result.failures]
            result.seconds = ask(timed, "time_slice")
        return result
    spent = {name: 0.0 for name in outputs if name not in result.failures}
    racing, rounds = list(spent), 0
    while racing and (rounds < LEAST_ROUNDS or min(spent[name] for name in racing) < seconds):
        for name in racing:
            started = time.perf_counter()
            result.seconds[name] = min([result.seconds.get(name, math.inf), *ask([name], "time_slice").values()])
            spent[name] += time.perf_counter() - started
        result.seconds = {name: best for name, best in result.seconds.items() if name not in result.failures}
        racing = [name for name in racing if name in result.seconds]
        racing = [name for name in racing if spent[name] < seconds or _can_matter(name, row, result.seconds)]
        rounds += 1
    return result


def _turns(row: Row, seconds: float) -> int:
    """A second or more stands for all of them, and less for that share."""
    return max(1, round(row.turns * min(seconds, 1)))


def _can_matter(name: str, row: Row, seconds: dict[str, float]) -> bool:
    """Whether more slices of this engine could change the row's ratio, or the one that its target is set for."""
    if name == OURS:
        return True
    rivals = row.target_peers if name in row.target_peers else row.peers
    return seconds[name] < OUT_OF_THE_RACE * min(seconds.get(peer, math.inf) for peer in rivals)


def _disagreements(outputs: dict[str, list[np.ndarray]], tolerance: float) -> dict[str, str]:
    """The engines whose output is not that of the first peer."""
    judge = next((name for name in outputs if name != OURS), None)
    if judge is None:
        return {}
    errors = {name: _error(arrays, outputs[judge]) for name, arrays in outputs.items()}
    return {
        name: f"WRONG: its output differs from that of {judge} by {error:.2g} of the largest value"
        for name, error in errors.items()
        if not error <= tolerance
    }


def _error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst of the outputs' errors, each as a share of the largest value that was expected in it."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return math.inf
    # Equal outputs are left out, since they may be all zeros, which have no largest value to divide by.
    unequal = [
        (x, y.astype(np.promote_types(y.dtype, np.float64)))
        for x, y in zip(outputs, expected)
        if not np.array_equal(x, y)
    ]
    with np.errstate(divide="ignore"):
        return np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in unequal], initial=0)
