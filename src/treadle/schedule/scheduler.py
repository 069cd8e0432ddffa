"""From a graph to a plan: prepare, fuse, emit kernels, order them, and lay out memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from treadle.ir.graph import Node, pending_order
from treadle.ir.ops import Op
from treadle.schedule.arena import Lifetime, lay_out
from treadle.schedule.body import BodyPlan
from treadle.schedule.collectives import expansion_of
from treadle.schedule.emit import Task, Value, fitting_tasks
from treadle.schedule.plan import Call, Plan, Region
from treadle.schedule.prepare import prepared
from treadle.schedule.reuse import Reuse
from treadle.schedule.transient import Policy
from treadle.support.recorder import recorder


def schedule(
    outputs: Sequence[Node], donations: Sequence[tuple[int, int]], policy: Policy, is_body: bool = False
) -> Plan:
    """Each of `donations`, a pair (output, input), lets the plan overwrite that input, best with that output."""
    outputs = prepared(recorder.passed("as written", list(outputs)), policy)
    emitter, tasks = fitting_tasks(pending_order(outputs), outputs, policy)
    recorder.passed("fusion", outputs)
    afresh = policy._replace(refused=frozenset(), isolated=frozenset())
    schedule_body = functools.partial(schedule, policy=afresh, is_body=True)
    bodies: dict[Task, BodyPlan] = {
        task: BodyPlan(task.node, schedule_body) for task in tasks if task.node.op is Op.LOOP
    }
    expansions = {task: expansion_of(task.node.arg, policy.allreduce) for task in tasks if task.node.op is Op.ALLREDUCE}
    for nested in (bodies, expansions):
        for task, inner in nested.items():
            task.bindings[-1][0].size = inner.workspace_bytes
    results = [emitter.values[node] for node in outputs]
    inputs = {value.input: value for value in emitter.values.values()}
    reuse = Reuse(
        tasks,
        results,
        [(results[output], inputs[number]) for output, number in donations if number in inputs],
        is_atomic=not is_body,
    )

    regions = {value: Region("input", number) for number, value in inputs.items() if number is not None}
    regions[emitter.fault] = Region("fault", 0)
    fresh = [home for home in dict.fromkeys(map(reuse.home, results)) if home not in regions]
    regions |= {value: Region("result", number) for number, value in enumerate(fresh)}
    lifetimes: dict[Value, Lifetime] = {}
    for time, task in enumerate(reuse.tasks):
        for home in (reuse.home(value) for value, _ in task.bindings):
            if home not in regions:
                lifetimes[home] = lifetimes.get(home, Lifetime(home.nbytes, time, time))._replace(last=time)
    offsets, scratch_bytes = lay_out(lifetimes)
    regions |= {value: Region("scratch", 0, offset) for value, offset in offsets.items()}

    def region(value: Value, start: int = 0) -> Region:
        block, number, offset = regions[reuse.home(value)]
        return Region(block, number, offset + start * value.dtype.itemsize)

    def call(task: Task) -> Call:
        op, arg = task.node.op, task.node.arg
        if op is Op.LOOP:
            *places, workspace = (region(*binding) for binding in task.bindings)
            return Call(
                "loop", task.kernel, tuple(places), (), task.node.device, loop=bodies[task].placed(places, workspace)
            )
        return Call(
            "allreduce"
            if op is Op.ALLREDUCE and arg.combine
            else "copy"
            if op in (Op.COPY, Op.ALLREDUCE)
            else "kernel",
            task.kernel,
            tuple(region(*binding) for binding in task.bindings),
            task.variables,
            task.node.device,
            opts=arg if op is Op.CONTIGUOUS else () if op is Op.CUSTOM else None,
            checked_size=arg if op is Op.CHECK else 0,
            source=task.node.sources[0].device if op is Op.COPY else "",
            expansion=expansions.get(task),
        )

    if story := recorder.story:
        story.emitter, story.tasks = emitter, reuse.tasks
        story.bodies = {task: body.story for task, body in bodies.items()}
    homes = {reuse.home(value).input for task in reuse.tasks for value in task.writes}
    return Plan(
        tuple(map(call, reuse.tasks)),
        tuple(map(region, results)),
        tuple(value.nbytes for value in fresh),
        scratch_bytes,
        overwritten=tuple(sorted(number for number in homes if number is not None)),
        unchanged=tuple((output, value.input) for output, value in enumerate(results) if value.input is not None),
        story=story,
    )
