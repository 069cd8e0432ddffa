"""The search: time the heuristics' schedules, keep varying the fastest few, then make the winner prove itself."""

from __future__ import annotations

import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic

from treadle.ir.dtype import dtypes
from treadle.ir.opt import AxisType, Opt
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.stages import COPIES, GRID, SERIAL, Kernel
from treadle.kernel.ir.text import kernel_text
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.tuning import schedules
from treadle.runtime.search.bench import Bench, Timer
from treadle.runtime.search.check import Checker
from treadle.runtime.search.moves import Steps, replayed, variations
from treadle.runtime.search.saved import Result
from treadle.runtime.search.scratch import Fill, Scratch
from treadle.targets.target import Target

GAIN = 0.97
"""A schedule is faster only below this share of another's time. Repeated timings differ by about as much."""
HOPELESS = 2.5
"""A candidate is given up at this many times the best schedule's time, or its instructions."""
PATIENCE = 20
"""For each place in the beam, how many candidates in a row may gain nothing."""
TIMING_SECONDS, MOST_RUNS = 0.01, 100
"""A timing repeats a kernel until it reaches one of these."""
DUEL_ROUNDS = 7
"""The winner is timed against the default this often, and may fail to be faster once."""
FINALISTS = 2
CONCLUDING_RUNS, CONCLUDING_BUILDS = 60, 4
"""About what the duel and the check take, which the budget leaves room for."""


@dataclass(eq=False)
class Trial:
    kernel: Kernel
    timer: Timer
    seconds: float
    untried: Iterator[Steps] | None = None


def _instructions(kernel: Kernel, target: Target) -> float:
    """A rough count of one thread's instructions. A run cannot be cut short, so very slow ones must be foreseen."""
    tasks = math.prod(axis.size for axis in kernel.axes if axis.type in GRID)
    vector_lanes = target.vector_bytes // dtypes.float32.itemsize
    count = sum(
        math.prod(axis.size for axis in stage.axes if axis.type in (*SERIAL, *COPIES))
        * math.prod(pieces(axis.size, vector_lanes) for axis in stage.axes if axis.type is AxisType.VECTOR)
        for stage in kernel.stages
    )
    return count * pieces(tasks, target.threads)


def _most_copies(kernel: Kernel) -> int:
    return max(math.prod(axis.size for axis in stage.axes if axis.type is AxisType.UPCAST) for stage in kernel.stages)


def _fastest_run(timer: Timer, give_up_above: float = math.inf) -> float:
    times = [timer()]
    if times[0] > max(give_up_above, TIMING_SECONDS):
        return times[0]  # Too long for cold caches or sleeping threads to be the cause.
    times.append(timer())
    while sum(times) < TIMING_SECONDS and len(times) < MOST_RUNS and min(times) <= give_up_above:
        times.append(timer())
    return min(times)


class Search:
    """A beam search over one kernel's schedules. `trials[0]` is the default schedule."""

    def __init__(
        self, kernel: Kernel, target: Target, bench: Bench, scratch: Scratch, width: int, budget: float
    ) -> None:
        self.trials: list[Trial] = []
        self._kernel, self._target, self._bench, self._scratch = kernel, target, bench, scratch
        self._width, self._budget = width, budget
        self._seen: set[str] = set()

    def _fastest(self, count: int) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: trial.seconds)[:count]

    def _variations(self) -> Iterator[Kernel | None]:
        """A variation of each of the beam's schedules in turn. The beam changes as they are timed."""
        for turn in itertools.count():
            beam = self._fastest(self._width)
            for trial in beam[turn % len(beam) :] + beam[: turn % len(beam)]:
                trial.untried = trial.untried or variations(trial.kernel)
                if (steps := next(trial.untried, None)) is not None:
                    yield replayed(self._kernel, steps, self._target)
                    break
            else:
                return

    def _is_promising(self, candidate: Kernel) -> bool:
        (best,) = self._fastest(1)
        if _most_copies(candidate) > max(2 * self._target.registers, _most_copies(best.kernel)):
            return False
        growth = _instructions(candidate, self._target) / max(_instructions(best.kernel, self._target), 1)
        return growth <= HOPELESS and kernel_text(candidate) not in self._seen

    def _time(self, candidate: Kernel, give_up_above: float = math.inf) -> Trial:
        self._seen.add(kernel_text(candidate))
        timer = self._bench.build(candidate)
        self.trials.append(Trial(candidate, timer, _fastest_run(timer, give_up_above)))
        return self.trials[-1]

    def explore(self, known: Sequence[Sequence[Opt]], show: Callable[[float, str], None]) -> None:
        """Times candidates until the time is up, or nothing gains. It starts from `known` and the heuristics'."""
        start = monotonic()
        self._bench.hold(self._scratch.arguments(Fill.POSITIVE))
        heuristic, ready = schedules(self._kernel, self._target), monotonic()
        default = self._time(next(heuristic))
        concluding = CONCLUDING_RUNS * default.seconds + CONCLUDING_BUILDS * (monotonic() - ready)
        deadline = start + max(self._budget - concluding, self._budget / 2)
        earlier = (apply_opts(self._kernel, opts, self._target) for opts in known)
        record, idle = default.seconds, 0
        for candidate in itertools.chain(earlier, heuristic, self._variations()):
            if monotonic() >= deadline or idle >= PATIENCE * self._width:
                return
            if candidate is not None and self._is_promising(candidate):
                seconds = self._time(candidate, HOPELESS * record).seconds
                idle += 1
                if seconds < GAIN * record:
                    record, idle = seconds, 0
                note = f"{len(self.trials)} tried, {default.seconds * 1e6:.1f} us -> {record * 1e6:.1f} us"
                show((monotonic() - start) / self._budget, note)

    def _duel(self, default: Trial, rival: Trial) -> tuple[float, float] | None:
        """Both times, if the rival is steadily faster. The best of many noisy timings is often only the luckiest."""
        self._bench.hold(self._scratch.arguments(Fill.POSITIVE))
        rounds: list[tuple[float, float]] = []
        for number in range(DUEL_ROUNDS):
            order = (default, rival) if number % 2 else (rival, default)
            times = {trial: _fastest_run(trial.timer) for trial in order}
            rounds.append((times[default], times[rival]))
            if sum(new >= GAIN * old for old, new in rounds) > 1:
                return None
        return statistics.median(old for old, _ in rounds), statistics.median(new for _, new in rounds)

    def conclude(self) -> Result:
        """The fastest schedule that beats the default again and gives the right numbers; or else the default."""
        default, checker = self.trials[0], None
        result = Result(default.kernel.opts, default.seconds, default.seconds, self._width, self._budget)
        for rival in self._fastest(FINALISTS):
            if rival.seconds < GAIN * default.seconds and (times := self._duel(default, rival)):
                default_seconds, seconds = times
                checker = checker or Checker(self._scratch, self._bench, default.kernel, default.timer)
                if checker.accepts(rival.timer):
                    return result._replace(opts=rival.kernel.opts, default_seconds=default_seconds, seconds=seconds)
                warnings.warn(
                    f"BEAM dropped a schedule of {self._kernel.name} that did not match the untuned kernel: "
                    f"{list(rival.kernel.opts)}",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return result
