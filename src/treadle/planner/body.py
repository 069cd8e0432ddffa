"""The plan of a loop's body, and its place in the memory of the plan around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.ir.index import Index, high, low, product
from treadle.ir.loop import Loop, loop_index
from treadle.ir.node import Node, Type, parameter, spans_along
from treadle.ir.ops import Op, Span
from treadle.planner.memory.arena import has_own_block
from treadle.planner.plan import Call, Plan, Region, Repetition
from treadle.planner.standard import combining_kernel
from treadle.planner.tasks import StoredValue
from treadle.support.memory import aligned
from treadle.support.recorder import recorder


def _updated_results(call: Node, index: Index) -> list[Node]:
    """The loop's results after one iteration: the next carries, and each stack with its row written."""
    loop: Loop = call.arg
    count, types = loop.body.carries, loop.types
    captured = [source.type for source in call.sources[count:]]
    inputs = [parameter(*each, number) for number, each in enumerate([*types, *captured])]
    results = loop.iteration(index, inputs[:count] + inputs[len(types) :])
    for place, stack in enumerate(inputs[count : len(types)], count):
        row = results[place].reshape((1, *stack.shape[1:]))
        results[place] = stack.apply(Op.UPDATE, row, arg=spans_along(stack.shape, 0, Span(index, 1)))
    return results


def _largest(sizes: Sequence[Index]) -> Index:
    """No less than any of `sizes`."""
    total, *others = sorted(sizes, key=high, reverse=True)
    return total + sum(each for each in others if low(total - each) < 0)


class BodyPlan:
    """A loop's body as a plan whose inputs are the loop's results, which it updates, and then the captured values."""

    def __init__(self, call: Node, make_plan: Callable[[list[Node], list[tuple[int, int]]], Plan]) -> None:
        loop: Loop = call.arg
        count, types = loop.body.carries, loop.types
        self.index, self.trips = loop_index(loop.trips), loop.trips
        results = _updated_results(call, self.index.index)
        self.has_condition = loop.body.has_condition
        with recorder.telling(recorder.story) as self.story:
            plan = make_plan(results, [(each, each) for each in range(len(types))])

        # A carry that the body never reads is computed straight into its own memory.
        used = {region[:2] for region in (*plan.outputs, *(each for call in plan.calls for each in call.regions))}
        self._homes = {
            source.number: number
            for number, source in enumerate(plan.outputs[:count])
            if source.block == "result" and ("input", number) not in used
        }

        commits, temporaries = self._commits(plan.outputs, types, len(plan.result_bytes))
        self.calls = (*plan.calls, *commits)
        sizes: dict[tuple[str, int], Index] = {("scratch", 0): plan.scratch_bytes}
        sizes |= {("result", number): each for number, each in enumerate([*plan.result_bytes, *temporaries])}
        sizes |= {("temporary", number): _largest(each) for number, each in enumerate(plan.temporary_bytes)}
        self.workspaces: list[Index] = [0]
        """The bytes of what the loop works in: all that has a fixed size, and then each block whose size varies."""
        self._starts: dict[tuple[str, int], tuple[int, int]] = {}
        for block, nbytes in sizes.items():
            if has_own_block(nbytes):
                self._starts[block] = len(self.workspaces), 0
                self.workspaces.append(nbytes)
            else:
                self._starts[block] = 0, high(self.workspaces[0])
                self.workspaces[0] += aligned(high(nbytes))

    def _commits(
        self, outputs: Sequence[Region], types: Sequence[Type], results: int
    ) -> tuple[list[Call], list[Index]]:
        """The copies that bring `outputs` home, and the sizes of the temporaries that they add after the `results`.

        Carries commit together, so one that lies in another's memory goes by way of a temporary.
        """
        temporaries: list[Index] = []
        early: list[Call] = []
        late: list[Call] = []
        for number, (source, (shape, dtype, device)) in enumerate(zip(outputs, types)):
            value, home = StoredValue(dtype, product(shape)), Region("input", number)
            is_home = source == home or (source.block == "result" and self._homes.get(source.number) == number)
            if high(value.size) > 0 and not is_home:
                kernel, variables = combining_kernel(dtype, value.size)
                if source.block == "input" and source.number < len(types):
                    temporary = Region("result", results + len(temporaries))
                    early.append(Call("kernel", kernel, (temporary, source), variables, device))
                    temporaries.append(value.nbytes)
                    source = temporary
                late.append(Call("kernel", kernel, (home, source), variables, device))
        return early + late, temporaries

    def placed(self, places: Sequence[Region], workspaces: Sequence[Region]) -> Repetition:
        def moved(region: Region) -> Region:
            if region.block == "fault":
                return region
            if region.block == "result" and region.number in self._homes:
                region = Region("input", self._homes[region.number], region.offset)
            if region.block == "input":
                return places[region.number].shifted(region.offset)
            number, start = self._starts[region.block, region.number]
            return workspaces[number].shifted(start + region.offset)

        def relocated(call: Call) -> Call:
            if inner := call.loop:
                condition = inner.condition and moved(inner.condition)
                inner = inner._replace(condition=condition, calls=tuple(map(relocated, inner.calls)))
            return replace(call, regions=tuple(map(moved, call.regions)), loop=inner)

        condition = places[0] if self.has_condition else None
        return Repetition(self.index, self.trips, condition, tuple(map(relocated, self.calls)))
