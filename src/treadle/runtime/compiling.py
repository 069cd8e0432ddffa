"""From a graph to an executable, on whichever back ends it names. Each is made once, and kept on disk."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence

from treadle.analysis.policy import Policy
from treadle.backends.reference.evaluator import evaluate_graph
from treadle.ir.graph import Graph, require_countable
from treadle.ir.index import low
from treadle.ir.node import verify_graph
from treadle.ir.ops import Op
from treadle.ir.shape import actual_shape
from treadle.ir.turns import prints
from treadle.passes.complex_numbers import without_complex
from treadle.planner.plan import Plan, innermost, verify_plan
from treadle.planner.planning import make_plan
from treadle.runtime import saved_programs
from treadle.runtime.attribution import Attributed, numbered, origins_of
from treadle.runtime.devices import target_of
from treadle.runtime.distributed.ranks import collective_on_arrays, with_opts_of_rank_0
from treadle.runtime.distributed.sharded import ShardedExecutable, is_sharded
from treadle.runtime.executable import Donations, Executable
from treadle.runtime.kernels import Request, describe, loaded_kernels, name_of
from treadle.runtime.linking import is_launched, link
from treadle.runtime.loaded import LoadedProgram
from treadle.runtime.printing import PrintingExecutable
from treadle.runtime.timing import is_timed
from treadle.support.buffers import Buffer
from treadle.support.caching import made_once
from treadle.support.collector import collector_paused
from treadle.support.counters import counters
from treadle.support.memory import Memory
from treadle.support.origins import Line
from treadle.support.recorder import recorder
from treadle.support.settings import Settings
from treadle.targets.target import tightest

CACHED_EXECUTABLES = 512


class ReferenceExecutable(Executable):
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._across = functools.partial(collective_on_arrays, settings.TIMEOUT)
        self._outputs, self._variables = graph.rebuild(), graph.variables
        self._transfers = sum(op is Op.COPY for op, *_ in graph.steps)

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        values = dict(zip(self._variables, sizes))
        arrays = evaluate_graph(
            self._outputs,
            lambda node: inputs[node.arg].array(node.dtype.numpy, actual_shape(node.shape, values)),
            values,
            self._across,
        )
        memories = [Buffer.of(array, node.dtype.numpy).memory for node, array in zip(self._outputs, arrays)]
        counters.transfers += self._transfers
        results += memories


def runs_on_reference(graph: Graph) -> bool:
    """Any memory can be read from the host, so a graph that touches REF at all is simply evaluated there."""
    return any(device.startswith("REF") for device in graph.devices)


def plan_for(graph: Graph, donations: Donations, settings: Settings, is_named: bool = True) -> Plan:
    counters.planned += 1
    targets = [target_of(device, settings) for device in sorted(graph.devices or {"CPU"})]
    policy = Policy(tightest(targets), settings.PCONTIG, settings.ALLREDUCE)
    with recorder.telling(settings.VIZ or settings.DEBUG >= 2 or recorder.story):
        plan = make_plan(graph.rebuild(), donations, policy, is_named=is_named)
    if settings.VERIFY:
        verify_plan(plan)
    return plan


@made_once(CACHED_EXECUTABLES)
def compile_graph(graph: Graph, donations: Donations, settings: Settings) -> Executable:
    with recorder.compiling(settings.VIZ), collector_paused():
        for shape in graph.vast_shapes:
            require_countable(tuple(max(low(size), 0) for size in shape))
        if settings.VERIFY:
            verify_graph(graph.rebuild())
        if prints(graph):
            return PrintingExecutable(graph, lambda piece, given: compile_graph.make(piece, given, settings))
        graph = without_complex(graph)
        if is_sharded(graph):
            return ShardedExecutable(graph, donations, settings, compile_graph.make)
        if runs_on_reference(graph):
            return ReferenceExecutable(graph, settings)
        key = saved_programs.key_of(graph, donations, settings)
        if key and (saved := saved_programs.load(key, graph, settings)):
            return saved
        is_shown = bool(settings.DEBUG or settings.VIZ)
        built = _built(plan_for(graph, donations, settings, is_shown), graph, settings)
        if key:
            saved_programs.save(key, built.program)
        return built


def executable_of(
    graph: Graph, donations: Donations, settings: Settings, traced_at: tuple[Line, ...] = ()
) -> Executable:
    """As `compile_graph`, but a timed run counts for this graph's lines, whichever equal graph was compiled."""
    if not is_timed(settings):
        return compile_graph(graph, donations, settings)
    return Attributed(compile_graph(numbered(graph), donations, settings), origins_of(graph), traced_at)


def _show(plan: Plan, requests: Mapping[int, Request], level: int) -> None:
    """What DEBUG prints of a new plan. `requests` go by the `id` of each call that is launched."""
    calls = innermost(plan.calls)
    count = "1 call" if len(calls) == 1 else f"{len(calls)} calls"
    print(f"treadle: {count}, {plan.scratch_bytes:,} bytes of temporaries", file=sys.stderr)
    if level >= 3:
        names: dict[Request, str] = {}
        for call in calls:
            if id(call) in requests:
                names.setdefault(requests[id(call)], call.name)
        for request, name in names.items():
            describe(name, request, level)


def _built(plan: Plan, graph: Graph, settings: Settings) -> LoadedProgram:
    if settings.BEAM and any(call.crosses_ranks for call in innermost(plan.calls)):
        plan, settings = with_opts_of_rank_0(plan, settings), settings._replace(BEAM=0)
    calls = innermost(plan.calls)
    requests = {id(call): Request.of(call, settings) for call in calls if is_launched(call)}
    if settings.DEBUG:
        _show(plan, requests, settings.DEBUG)
    code = loaded_kernels([(call.device, requests[id(call)]) for call in calls if id(call) in requests], settings)
    program = link(plan, graph, lambda call: name_of(requests[id(call)]))
    return LoadedProgram(program, code, graph.variables, settings, plan)
