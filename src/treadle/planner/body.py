"""The plan of a loop's body, and its place in the memory of the plan around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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

_Block = tuple[str, int]
"""The `block` and the `number` of a region."""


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
    """A size that is no less than any of `sizes`. An index has no maximum, so those that may be larger are added."""
    total, *others = sorted(sizes, key=high, reverse=True)
    return total + sum(each for each in others if low(total - each) < 0)


def _unread_carries(plan: Plan, count: int) -> dict[int, int]:
    """For each result that is a carry which the body never reads, that carry. It is computed straight into place."""
    regions = [*plan.outputs, *(region for call in plan.calls for region in call.regions)]
    read = {region.number for region in regions if region.block == "input"}
    return {
        source.number: number
        for number, source in enumerate(plan.outputs[:count])
        if source.block == "result" and number not in read
    }


def _in_workspaces(sizes: Mapping[_Block, Index]) -> tuple[list[Index], dict[_Block, tuple[int, int]]]:
    """The bytes of each of a loop's workspaces, and for each block of its body, a workspace and an offset in that.

    The first workspace has all blocks of a fixed size, and each block whose size varies has one of its own.
    """
    fixed_bytes = 0
    varying: list[Index] = []
    starts = {}
    for block, nbytes in sizes.items():
        if has_own_block(nbytes):
            varying.append(nbytes)
            starts[block] = len(varying), 0
        else:
            starts[block] = 0, fixed_bytes
            fixed_bytes += aligned(high(nbytes))
    return [fixed_bytes, *varying], starts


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

        self._homes = _unread_carries(plan, count)
        commits, temporaries = self._commits(plan.outputs, types, len(plan.result_bytes))
        self.calls = (*plan.calls, *commits)
        sizes: dict[_Block, Index] = {("scratch", 0): plan.scratch_bytes}
        sizes |= {("result", number): each for number, each in enumerate([*plan.result_bytes, *temporaries])}
        sizes |= {("temporary", number): _largest(each) for number, each in enumerate(plan.temporary_bytes)}
        self.workspaces, self._starts = _in_workspaces(sizes)

    def _commits(
        self, outputs: Sequence[Region], types: Sequence[Type], results: int
    ) -> tuple[list[Call], list[Index]]:
        """The copies of `outputs` to the loop's results, and the sizes of the temporaries that those need.

        All carries change at once, so one that lies in another's memory goes by way of a temporary. The temporaries are
        numbered after the plan's own `results`.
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
        """The loop in the memory of the plan around it, where its inputs lie at `places`."""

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
