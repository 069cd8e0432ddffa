"""Programs on disk, so that a second process plans nothing that the first did."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import fields
from typing import Any

from treadle.backends.llvm.program_cache import find_program, store_program
from treadle.ir.graph import Graph
from treadle.ir.ops import Kind, Op
from treadle.kernel.ir.text import kernel_text
from treadle.runtime.devices import backend_of, target_of
from treadle.runtime.distributed.world import own_rank
from treadle.runtime.executable import Donations
from treadle.runtime.kernels import find_code
from treadle.runtime.loaded import LoadedProgram
from treadle.runtime.program import Program, from_json, launches, to_json
from treadle.support.settings import Settings
from treadle.targets.target import Target, runs_here

_WITHOUT_EFFECT = ("DEV", "THREADS", "CACHE_DIR", "TIMEOUT", "BEAM_SECONDS", "TRAINING", "NO_GRAD", "AUTOCAST")
"""Settings that decide nothing once the graph and its targets are known."""


def _spelled_call(op: Op, arg: Any) -> object:
    """A call's own text is for people, and leaves out what it computes."""
    match op:
        case Op.LOOP:
            facts = [getattr(arg.body, field.name) for field in fields(arg.body) if field.name != "graph"]
            return arg.trips, arg.sizes, facts, _spelled(arg.body.graph)
        case Op.CUSTOM:
            return kernel_text(arg.kernel), arg.continued, arg.sizes, arg.types
    assert op is Op.ALLREDUCE
    return arg, own_rank()


def _spelled(graph: Graph) -> object:
    """The graph as a value whose text says all that it computes. Its variables give the ranges of its symbols.

    Text is slow to make and layers repeat, so each kind of step is spelled once, and then goes by its number.
    """
    kinds: dict[tuple[Any, ...], int] = {}
    steps = [
        (kinds.setdefault((op, arg, shape, dtype, device), len(kinds)), sources)
        for op, sources, arg, shape, dtype, device in graph.steps
    ]
    spelled = [(op, _spelled_call(op, arg) if op.kind is Kind.CALL else arg, *rest) for op, arg, *rest in kinds]
    return spelled, steps, graph.outputs, graph.variables


def _devices(graph: Graph) -> set[str]:
    bodies = (arg.body.graph for op, _, arg, *_ in graph.steps if op is Op.LOOP)
    return graph.devices.union(*map(_devices, bodies))


@functools.lru_cache(64)
def _context(settings: Settings, *targets: tuple[str, Target]) -> str | None:
    """A digest of the settings and of each device's target; or None if this CPU cannot run that code."""
    if not all(runs_here(target) for device, target in targets if backend_of(device) == "CPU"):
        return None
    deciding = {name: value for name, value in settings._asdict().items() if name not in _WITHOUT_EFFECT}
    return hashlib.sha256(repr([targets, deciding]).encode()).hexdigest()


def key_of(graph: Graph, donations: Donations, settings: Settings) -> str | None:
    """All that decides the program, as text; or None if it is not to be saved.

    A program holds no kernels, so one that is to be shown, verified, searched or simulated is planned again.
    """
    devices = sorted(_devices(graph) or ["CPU"])
    if settings.DEBUG or settings.VIZ or settings.VERIFY or settings.BEAM or "SIM" in map(backend_of, devices):
        return None
    context = _context(settings, *((device, target_of(device, settings)) for device in devices))
    return context and f"{context} {_spelled(graph)} {donations}"


def save(key: str, program: Program) -> None:
    store_program(key, to_json(program).encode())


def load(key: str, graph: Graph, settings: Settings) -> LoadedProgram | None:
    """The program that an earlier process saved, if the cache still has all of its code."""
    if (entry := find_program(key)) is None:
        return None
    program = from_json(entry)
    code = {place: find_code(*place) for place in {(each.device, each.kernel) for each in launches(program.steps)}}
    return None if None in code.values() else LoadedProgram(program, code, graph.variables, settings)
