"""What a row of the table is made of."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

OURS = "treadle"
FIXED = "treadle-fixed"
"""Treadle with code for one size, as the peer of its code for any size."""
SHALLOW = "treadle-shallow"
"""Treadle on a model of few layers, as the peer of its compile time for many."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runner(NamedTuple):
    """One case, made ready in one engine."""

    run: Callable[[], Any]
    """Does the work once, and returns an output or a sequence of them when it is finished."""
    read: Callable[[Any], np.ndarray] = np.asarray
    """Turns an output into an array. It is not timed."""
    stopwatch: Callable[[], float] | None = None
    """For work that is timed in part: does it once, and returns the seconds that count."""


def each(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


class Amount(NamedTuple):
    """How much work one call does, so that a time can also be shown as a rate."""

    count: float
    unit: str
    operations: float = 0
    """The multiplications and additions that it cannot do without."""
    nbytes: int = 0
    """The bytes that it must read or write, where those bound it."""
    passes: int = 1
    """How often it goes through them."""


def flops(count: int) -> Amount:
    return Amount(count / 1e9, "GFLOP", operations=count)


def traffic(floats: int) -> Amount:
    """For work that is bound by memory: the floats that it must read and write."""
    return Amount(4 * floats / 1e9, "GB", nbytes=4 * floats)


class Case(Protocol):
    label: str
    amount: Amount | None

    def prepare(self, engine: str) -> Runner:
        """Runs in the engine's own process, so only here may the engine be imported."""


class Section(Enum):
    """The parts of the table. Each has its own mean, so that a few small kernels cannot carry a claim about models."""

    MODELS = "Whole models"
    KERNELS = "Kernels"
    WAITING = "Start-up and call overhead"
    OURSELVES = "Against Treadle itself"


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    """What the table says that the row does."""
    cases: list[Case]
    target: float
    """For the ratio."""
    peers: tuple[str, ...] = ("numpy", "torch", "torch-compiled", "jax", "onnxruntime", "tinygrad")
    """The ratio is the time of the fastest of these over ours. Outputs are compared with the first one's."""
    target_peers: tuple[str, ...] = ()
    """Where the target is set against only some of the peers. The row's ratio still counts them all."""
    targets_floor: bool = False
    """Whether the target is for the floor's share of our time, and not for the ratio."""
    slow_peers: tuple[str, ...] = ("tinygrad",)
    """Far behind the fastest, so that a run may give up waiting for them. They count if they finish."""
    tolerance: float = 1e-4
    """How far each output may differ, as a share of its largest magnitude."""
    effort: float = 1.0
    """Multiplies the time spent, for work so long that few calls would fit."""
    slice_seconds: float = 0.05
    """Long enough to hide the timer, and short enough that every engine sees the machine's fast moments."""
    counts_cpu_time: bool = False
    """Whether to leave out the time that other processes take. That is right only for engines of one thread."""
    quick_peer: str = "torch"
    """The only peer of a quick run."""
    turns: int = 0
    """Unless 0, the case never repeats a call, and has calls for this many turns. All of them count, not the best:
    its stopwatch returns the time over all turns so far."""
    section: Section = Section.KERNELS

    @property
    def engines(self) -> tuple[str, ...]:
        return OURS, *self.peers
