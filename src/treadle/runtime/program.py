"""A tape made ready to run, on whichever back end it names."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from treadle.backends.interface import Backend
from treadle.backends.reference import evaluate_graph
from treadle.ir.graph import verify_graph
from treadle.ir.index import capacity, upper_shape
from treadle.ir.ops import Op
from treadle.ir.tape import Tape
from treadle.runtime.compiled import CompiledProgram
from treadle.runtime.devices import backend_of, is_on_host, target_of
from treadle.runtime.stepped import SteppedProgram
from treadle.schedule.plan import Plan, innermost, verify_plan
from treadle.schedule.scheduler import schedule
from treadle.schedule.transient import Policy
from treadle.support.counters import counters
from treadle.support.memory import Memory
from treadle.support.recorder import recorder
from treadle.support.settings import Settings

CACHED_PROGRAMS = 512

Donations = tuple[tuple[int, int], ...]
"""Pairs (output, input): the output is the input's new value, so the input's memory may be overwritten."""

lock = threading.RLock()
"""Held while a graph is computed, since that changes its nodes and takes the whole thread pool."""


class Program(Protocol):
    overwritten: tuple[int, ...]
    """The inputs whose memory a run overwrites. A run that raises has overwritten none."""
    unchanged: tuple[tuple[int, int], ...]
    """Pairs (output, input) that are the same value in the same memory."""
    homes: tuple[Backend, ...]
    """Where each input must lie. Empty if they may all stay where they are."""

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        """The memory of each output, which may be that of an input or of another output."""


class ReferenceProgram:
    overwritten: tuple[int, ...] = ()
    unchanged: tuple[tuple[int, int], ...] = ()
    homes: tuple[Backend, ...] = ()

    def __init__(self, tape: Tape) -> None:
        self._outputs, self._variables = tape.rebuild(), tape.variables
        self._transfers = sum(step[0] is Op.COPY for step in tape.steps)

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        arrays = evaluate_graph(
            self._outputs,
            lambda node: inputs[node.arg].array(node.dtype.numpy, upper_shape(node.shape)),
            dict(zip(self._variables, values)),
        )
        results = [Memory(capacity(node.shape) * node.dtype.itemsize) for node in self._outputs]
        for node, array, memory in zip(self._outputs, arrays, results):
            in_use: Any = (*map(slice, array.shape), ...)
            memory.array(node.dtype.numpy, upper_shape(node.shape))[in_use] = array
        counters.transfers += self._transfers
        return results


def runs_on_reference(tape: Tape) -> bool:
    """Any memory can be read from the host, so a graph that touches REF at all is simply evaluated there."""
    return any(step[-1].startswith("REF") for step in tape.steps)


def plan_for(tape: Tape, donations: Donations, settings: Settings) -> Plan:
    targets = [target_of(device, settings) for device in sorted({step[-1] for step in tape.steps} or {"CPU"})]
    policy = Policy(min(targets, key=lambda target: target.staging_bytes), settings.PCONTIG)
    with recorder.telling(settings.VIZ or recorder.story):
        plan = schedule(tape.rebuild(), donations, policy)
    if settings.VERIFY:
        verify_plan(plan)
    return plan


@functools.lru_cache(CACHED_PROGRAMS)
def prepare(tape: Tape, donations: Donations, settings: Settings) -> Program:
    with recorder.compiling(settings.VIZ):
        return _program_for(tape, donations, settings)


def _program_for(tape: Tape, donations: Donations, settings: Settings) -> Program:
    if settings.VERIFY:
        verify_graph(tape.rebuild())
    if runs_on_reference(tape):
        return ReferenceProgram(tape)
    plan = plan_for(tape, donations, settings)
    is_native = all(backend_of(call.device) == "CPU" for call in innermost(plan.calls))
    if is_native and all(is_on_host(step[-1]) for step in tape.steps):
        return CompiledProgram(plan, tape.variables, settings)
    homes = {arg: device for op, _, arg, _, _, device in tape.steps if op is Op.PARAMETER}
    return SteppedProgram(plan, tape.variables, settings, [homes[number] for number in sorted(homes)])
