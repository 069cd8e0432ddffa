"""From a graph to a plan: prepare, fuse, emit kernels, order them, and lay out memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.graph import Node, parameter, pending_order, spans_along
from treadle.ir.index import capacity, high
from treadle.ir.loop import Loop, loop_index
from treadle.ir.ops import Op, Span
from treadle.schedule.arena import Lifetime, lay_out
from treadle.schedule.emit import LoopTask, Task, Value, copying_task, fitting_tasks
from treadle.schedule.plan import Call, Plan, Region, Repetition
from treadle.schedule.prepare import prepared
from treadle.schedule.reuse import Reuse
from treadle.schedule.transient import Policy
from treadle.support.memory import aligned


class _Body:
    """A loop's body as a plan whose inputs are the loop's results, which it updates, and then the captured values."""

    def __init__(self, call: Node, policy: Policy) -> None:
        loop: Loop = call.arg
        count, types = loop.body.carries, loop.types
        self.index, self.trips = loop_index(loop.trips), high(loop.trips)
        inputs = [
            parameter(*each, number)
            for number, each in enumerate([*types, *(each.type for each in call.sources[count:])])
        ]
        results = loop.iteration(self.index.index, inputs[:count] + inputs[len(types) :])
        for place, stack in enumerate(inputs[count : len(types)], count):
            row = results[place].reshape((1, *stack.shape[1:]))
            results[place] = stack.apply(Op.UPDATE, row, arg=spans_along(stack.shape, 0, Span(self.index.index, 1)))
        self.has_condition = loop.body.has_condition
        self.plan = schedule(
            results,
            [(each, each) for each in range(len(types))],
            policy._replace(refused=frozenset(), isolated=frozenset()),
            is_body=True,
        )
        sizes = [self.plan.scratch_bytes, *self.plan.result_bytes]

        # Carries commit together, so one that lies in another's memory goes by way of a temporary.
        early: list[Call] = []
        late: list[Call] = []
        for number, (source, (shape, dtype, device)) in enumerate(zip(self.plan.outputs, types)):
            value, home = Value(dtype, capacity(shape)), Region("input", number)
            if source != home and value.size:
                kernel = copying_task(call, value, value).kernel
                if source.block == "input" and source.number < len(types):
                    temporary = Region("result", len(sizes) - 1)
                    early.append(Call("kernel", kernel, (temporary, source), (), device))
                    source, sizes = temporary, [*sizes, value.nbytes]
                late.append(Call("kernel", kernel, (home, source), (), device))
        self.calls = (*self.plan.calls, *early, *late)
        *self.starts, self.workspace_bytes = itertools.accumulate(map(aligned, sizes), initial=0)

    def placed(self, places: Sequence[Region], workspace: Region) -> Repetition:
        def moved(region: Region) -> Region:
            if region.block == "fault":
                return region
            if region.block == "input":
                return places[region.number]._replace(offset=places[region.number].offset + region.offset)
            start = self.starts[0 if region.block == "scratch" else region.number + 1]
            return workspace._replace(offset=workspace.offset + start + region.offset)

        def relocated(call: Call) -> Call:
            inner = call.loop
            if inner:
                inner = inner._replace(
                    condition=inner.condition and moved(inner.condition), calls=tuple(map(relocated, inner.calls))
                )
            return replace(call, regions=tuple(map(moved, call.regions)), loop=inner)

        return Repetition(
            self.index, self.trips, places[0] if self.has_condition else None, tuple(map(relocated, self.calls))
        )


def schedule(
    outputs: Sequence[Node], donations: Sequence[tuple[int, int]], policy: Policy, is_body: bool = False
) -> Plan:
    """Each of `donations`, a pair (output, input), lets the plan overwrite that input, best with that output."""
    outputs = prepared(outputs, policy)
    emitter, tasks = fitting_tasks(pending_order(outputs), outputs, policy)
    bodies = {task: _Body(task.node, policy) for task in tasks if isinstance(task, LoopTask)}
    for task, body in bodies.items():
        task.bindings[-1][0].size = body.workspace_bytes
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
        if isinstance(task, LoopTask):
            *places, workspace = (region(*binding) for binding in task.bindings)
            return Call(
                "loop", task.kernel, tuple(places), (), task.node.device, loop=bodies[task].placed(places, workspace)
            )
        return Call(
            "copy" if op is Op.COPY else "kernel",
            task.kernel,
            tuple(region(*binding) for binding in task.bindings),
            task.variables,
            task.node.device,
            opts=arg if op is Op.CONTIGUOUS else () if op is Op.CUSTOM else None,
            checked_size=arg if op is Op.CHECK else 0,
        )

    homes = {reuse.home(value).input for task in reuse.tasks for value in task.writes}
    return Plan(
        tuple(map(call, reuse.tasks)),
        tuple(map(region, results)),
        tuple(value.nbytes for value in fresh),
        scratch_bytes,
        overwritten=tuple(sorted(number for number in homes if number is not None)),
        unchanged=tuple((output, value.input) for output, value in enumerate(results) if value.input is not None),
    )
