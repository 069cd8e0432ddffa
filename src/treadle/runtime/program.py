"""A graph made ready to run, on whichever back end it names."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

from treadle.analysis.rematerialisation import Policy
from treadle.backends.interface import Backend, Donations, Program
from treadle.backends.reference.evaluator import evaluate_graph
from treadle.ir.graph import Graph
from treadle.ir.index import capacity, upper_shape
from treadle.ir.node import verify_graph
from treadle.ir.ops import Op
from treadle.planner.plan import Plan, innermost, verify_plan
from treadle.planner.planning import make_plan
from treadle.runtime.compiled import CompiledProgram
from treadle.runtime.devices import backend_of, is_on_host, target_of
from treadle.runtime.distributed.ranks import on_arrays, with_opts_of_rank_0
from treadle.runtime.distributed.sharded import ShardedProgram, is_sharded
from treadle.runtime.saved_plans import find_plan, plan_key, save_plan
from treadle.runtime.stepped import SteppedProgram
from treadle.support.collector import collector_paused
from treadle.support.counters import counters
from treadle.support.memory import Memory
from treadle.support.recorder import recorder
from treadle.support.settings import Settings
from treadle.targets.target import tightest

CACHED_PROGRAMS = 512

lock = threading.RLock()
"""Held while a graph is computed, since that changes its nodes and takes the whole thread pool."""


class ReferenceProgram:
    overwritten: tuple[int, ...] = ()
    unchanged: tuple[tuple[int, int], ...] = ()
    homes: tuple[Backend, ...] = ()

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._across = functools.partial(on_arrays, settings.TIMEOUT)
        self._outputs, self._variables = graph.rebuild(), graph.variables
        self._transfers = sum(step[0] is Op.COPY for step in graph.steps)

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        arrays = evaluate_graph(
            self._outputs,
            lambda node: inputs[node.arg].array(node.dtype.numpy, upper_shape(node.shape)),
            dict(zip(self._variables, values)),
            self._across,
        )
        results = [Memory(capacity(node.shape) * node.dtype.itemsize) for node in self._outputs]
        for node, array, memory in zip(self._outputs, arrays, results):
            in_use: Any = (*map(slice, array.shape), ...)
            memory.array(node.dtype.numpy, upper_shape(node.shape))[in_use] = array
        counters.transfers += self._transfers
        return results


def runs_on_reference(graph: Graph) -> bool:
    """Any memory can be read from the host, so a graph that touches REF at all is simply evaluated there."""
    return any(device.startswith("REF") for device in graph.devices)


def plan_for(graph: Graph, donations: Donations, settings: Settings) -> Plan:
    targets = [target_of(device, settings) for device in sorted(graph.devices or {"CPU"})]
    policy = Policy(tightest(targets), settings.PCONTIG, settings.ALLREDUCE)
    with recorder.telling(settings.VIZ or recorder.story):
        plan = make_plan(graph.rebuild(), donations, policy)
    if settings.VERIFY:
        verify_plan(plan)
    return plan


@functools.lru_cache(CACHED_PROGRAMS)
def prepare(graph: Graph, donations: Donations, settings: Settings) -> Program:
    with recorder.compiling(settings.VIZ), collector_paused():
        return _program_for(graph, donations, settings)


def _program_for(graph: Graph, donations: Donations, settings: Settings) -> Program:
    if settings.VERIFY:
        verify_graph(graph.rebuild())
    if is_sharded(graph):
        return ShardedProgram(graph, donations, settings, prepare.__wrapped__)
    if runs_on_reference(graph):
        return ReferenceProgram(graph, settings)
    if (key := plan_key(graph, donations, settings)) and (found := find_plan(key, graph)):
        plan, binaries = found
        return CompiledProgram(plan, graph.variables, settings, binaries)
    plan = plan_for(graph, donations, settings)
    if settings.BEAM and any(call.crosses_ranks for call in innermost(plan.calls)):
        plan, settings = with_opts_of_rank_0(plan, settings), settings._replace(BEAM=0)
    is_native = all(backend_of(call.device) == "CPU" for call in innermost(plan.calls))
    if is_native and all(map(is_on_host, graph.devices)):
        program = CompiledProgram(plan, graph.variables, settings)
        if key:
            save_plan(key, graph, plan, program.binaries)
        return program
    homes = {arg: device for op, _, arg, _, _, device in graph.steps if op is Op.PARAMETER}
    return SteppedProgram(plan, graph.variables, settings, [homes[number] for number in sorted(homes)])
