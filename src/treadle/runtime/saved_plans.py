"""Long plans for the CPU on disk, so that a second process does not make them again.

An entry is JSON: where each call's buffers lie, and the key of its code. It holds no kernel, so a plan that is to be
shown, verified or searched is planned again.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from treadle.backends.interface import Donations
from treadle.backends.llvm.cache import find_object, store_object
from treadle.ir.graph import Graph
from treadle.ir.ops import Kind
from treadle.kernel.ir.stages import Kernel
from treadle.planner.plan import Call, Plan, Region
from treadle.runtime.devices import target_of
from treadle.runtime.kernels import Binary, find_binary
from treadle.support.settings import Settings

FEWEST_STEPS = 200
"""A shorter graph is planned in about ten milliseconds, and a program without jit makes many of them."""


def plan_key(graph: Graph, donations: Donations, settings: Settings) -> str | None:
    """All that decides the plan, as text. None if it is not to be saved; the text of a call does not say all of it."""
    if len(graph.steps) < FEWEST_STEPS or settings.DEBUG or settings.VIZ or settings.VERIFY or settings.BEAM:
        return None
    if any(step[0].kind is Kind.CALL or step[-1] != "CPU" for step in graph.steps):
        return None
    return f"plan {graph.steps, graph.outputs, graph.variables, donations, settings, target_of('CPU', settings)}"


def save_plan(key: str, graph: Graph, plan: Plan, binaries: Sequence[Binary]) -> None:
    if not all(isinstance(call.checked_size, int) for call in plan.calls):
        return
    calls = [
        (binary.key, call.kind, call.regions, [*map(graph.variables.index, call.variables)], call.checked_size)
        for call, binary in zip(plan.calls, binaries, strict=True)
    ]
    entry = calls, plan.outputs, plan.result_bytes, plan.scratch_bytes, plan.overwritten, plan.unchanged
    store_object(key, json.dumps(entry, separators=(",", ":")).encode())


def find_plan(key: str, graph: Graph) -> tuple[Plan, list[Binary]] | None:
    """The plan with empty kernels, and the code of each call, if the cache still has all of it."""
    if (entry := find_object(key)) is None:
        return None
    rows, outputs, result_bytes, scratch_bytes, overwritten, unchanged = json.loads(entry)
    calls, binaries, empty = [], [], Kernel((), ())
    for code, kind, regions, numbers, size in rows:
        if (binary := find_binary(code)) is None:
            return None
        variables = tuple(graph.variables[number] for number in numbers)
        calls.append(Call(kind, empty, tuple(map(Region._make, regions)), variables, "CPU", checked_size=size))
        binaries.append(binary)
    outputs, unchanged = tuple(map(Region._make, outputs)), tuple(map(tuple, unchanged))
    return Plan(tuple(calls), outputs, tuple(result_bytes), scratch_bytes, tuple(overwritten), unchanged), binaries
