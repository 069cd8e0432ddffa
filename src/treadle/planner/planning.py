"""From a graph to a plan: prepare, fuse, emit kernels, order them, and lay out memory."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from treadle.analysis.policy import Policy
from treadle.ir.index import high, product
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.planner.body import BodyPlan
from treadle.planner.collectives import expansion_of
from treadle.planner.emit import fitting_tasks
from treadle.planner.memory.arena import Lifetime, has_own_block, lay_out, share_blocks
from treadle.planner.memory.reuse import Reuse
from treadle.planner.names import distinctly_named, name_of, origin_of
from treadle.planner.plan import Call, CollectivePlan, Plan, Region
from treadle.planner.prepare import prepared
from treadle.planner.sharing import with_shared_kernels
from treadle.planner.siblings import with_siblings_joined
from treadle.planner.tasks import StoredValue, Task
from treadle.support.recorder import recorder


class _Places:
    """Where each value lies: in an input, in a new result, or among the temporaries."""

    def __init__(
        self, reuse: Reuse, inputs: Mapping[int, StoredValue], results: Sequence[StoredValue], fault: StoredValue
    ) -> None:
        regions = {value: Region("input", number) for number, value in inputs.items()}
        regions[fault] = Region("fault", 0)
        self.fresh = [home for home in dict.fromkeys(map(reuse.home, results)) if home not in regions]
        regions |= {value: Region("result", number) for number, value in enumerate(self.fresh)}
        lifetimes: dict[StoredValue, Lifetime] = {}
        for time, task in enumerate(reuse.tasks):
            for home in (reuse.home(value) for value, _ in task.bindings):
                if home not in regions:
                    first = lifetimes[home].first if home in lifetimes else time
                    lifetimes[home] = Lifetime(high(home.nbytes), first, time)
        varying = {value: lifetimes.pop(value) for value in [*lifetimes] if has_own_block(value.nbytes)}
        blocks = share_blocks(varying)
        self.temporary_bytes = tuple(tuple(dict.fromkeys(value.nbytes for value in block)) for block in blocks)
        regions |= {value: Region("temporary", number) for number, block in enumerate(blocks) for value in block}
        offsets, self.scratch_bytes = lay_out(lifetimes)
        self._regions = regions | {value: Region("scratch", 0, offset) for value, offset in offsets.items()}
        self._reuse = reuse

    def region(self, value: StoredValue, start: int = 0) -> Region:
        return self._regions[self._reuse.home(value)].shifted(start * value.dtype.itemsize)


def _call(task: Task, places: _Places, inner: BodyPlan | CollectivePlan | None, is_named: bool) -> Call:
    node, regions = task.node, tuple(places.region(*binding) for binding in task.bindings)
    name, origin = (name_of(task), origin_of(task)) if is_named else ("", None)
    call = Call("kernel", task.kernel, regions, task.variables, node.device, name=name, origin=origin)
    if isinstance(inner, BodyPlan):
        own, workspaces = regions[: -task.workspaces], regions[-task.workspaces :]
        return replace(call, kind="loop", regions=own, loop=inner.placed(own, workspaces))
    match node.op:
        case Op.ALLREDUCE:
            return replace(call, kind="allreduce" if node.arg.combine else "copy", expansion=inner)
        case Op.COPY:
            nbytes = product(node.shape) * node.dtype.itemsize
            return replace(call, kind="copy", source=node.sources[0].device, nbytes=nbytes)
        case Op.CONTIGUOUS:
            return replace(call, opts=node.arg)
        case Op.CUSTOM:
            return replace(call, opts=())
        case Op.CHECK:
            return replace(call, check=node.arg)
    return call


def _nested_plans(tasks: Sequence[Task], policy: Policy, is_named: bool) -> dict[Task, BodyPlan | CollectivePlan]:
    """Plans each loop and collective, and binds its task to the memory that it works in."""
    plan_body = functools.partial(make_plan, policy=policy, is_body=True, is_named=is_named)
    nested: dict[Task, BodyPlan | CollectivePlan] = {}
    for task in tasks:
        if task.node.op is Op.LOOP:
            nested[task] = body = BodyPlan(task.node, plan_body)
            task.add_workspaces(body.workspaces)
        elif task.node.op is Op.ALLREDUCE:
            nested[task] = expansion = expansion_of(task.node.arg, policy.allreduce)
            task.add_workspaces([expansion.workspace_bytes])
    return nested


def make_plan(
    outputs: Sequence[Node],
    donations: Sequence[tuple[int, int]],
    policy: Policy,
    is_body: bool = False,
    is_named: bool = True,
) -> Plan:
    """The plan that computes `outputs`.

    Each of `donations`, a pair (output, input), lets the plan overwrite that input, best with that output. Names are
    only ever shown, so a plan that is only to be run can do without them.
    """
    outputs = prepared(recorder.passed("as written", list(outputs)), policy)
    emitter, tasks = fitting_tasks(topological_order(outputs), outputs, policy)
    tasks = with_siblings_joined(tasks, emitter)
    emitter.groups.clear()  # Each refers back to the emitter, and cycles are slow to free.
    recorder.passed("fusion", outputs)
    nested = _nested_plans(tasks, policy, is_named)
    results = [emitter.values[node] for node in outputs]
    inputs = emitter.inputs
    takeovers = [(results[output], inputs[number]) for output, number in donations if number in inputs]
    reuse = Reuse(tasks, results, takeovers, is_atomic=not is_body)
    places = _Places(reuse, inputs, results, emitter.fault)
    calls = with_shared_kernels([_call(task, places, nested.get(task), is_named) for task in reuse.tasks])

    if story := recorder.story:
        story.emitter, story.tasks = emitter, reuse.tasks
        story.bodies = {task: inner.story for task, inner in nested.items() if isinstance(inner, BodyPlan)}
    else:
        for group in emitter.fusion.groups:
            group.dissolve()
    homes = {reuse.home(value).input for task in reuse.tasks for value in task.writes}
    return Plan(
        distinctly_named(calls, Counter()) if is_named and not is_body else calls,
        tuple(map(places.region, results)),
        tuple(value.nbytes for value in places.fresh),
        places.scratch_bytes,
        places.temporary_bytes,
        overwritten=tuple(sorted(number for number in homes if number is not None)),
        unchanged=tuple((output, value.input) for output, value in enumerate(results) if value.input is not None),
        story=story,
    )
