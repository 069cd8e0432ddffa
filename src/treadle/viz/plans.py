"""One plan, or one loop's body: its calls as a graph, its passes, and the fate of each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.reasons import Reason
from treadle.ir.index import high
from treadle.ir.loop import Body
from treadle.ir.node import Node, type_text
from treadle.ir.ops import Op
from treadle.planner.plan import Call, Region
from treadle.planner.tasks import StoredValue
from treadle.runtime.kernels import Request
from treadle.support.recorder import Story, Use
from treadle.support.settings import Settings
from treadle.viz.decisions import DEMANDS, Decisions
from treadle.viz.passes import Passes, node_name, node_words
from treadle.viz.pasting import Pasting
from treadle.viz.places import Json, Places, PlanPlaces


def _regions(call: Call, are_written: bool) -> list[Region]:
    written = call.kernel.written
    return [region for buffer, region in zip(call.kernel.buffers, call.regions) if (buffer in written) == are_written]


class _Sources(NamedTuple):
    """What a call reads, by number: the results of other calls, and the plan's inputs."""

    calls: list[int]
    inputs: list[int]


class PlanEntry:
    """What the page says of one plan. Its calls are given by their numbers.

    A body has more calls than its story has tasks: the last are the copies that end an iteration, and have no nodes.
    """

    def __init__(
        self, story: Story, calls: Sequence[Call], places: Places, uses: Sequence[Use], body: Body | None = None,
        homes: Sequence[Region] = (),
    ) -> None:  # fmt: skip
        """For a `body`, `homes` is where each result of its loop lies."""
        self._story, self.planned, self._homes = story, calls, homes
        self.places = PlanPlaces(places, uses)
        self._passes = Passes(story, self.places, body)
        self.written = self._passes.written
        self._decisions = Decisions(story.emitter.fusion)
        self._positions = {node: at for at, node in enumerate(self._passes.order)}
        self._results: dict[Node, list[Node]] = defaultdict(list)
        for node in self._passes.order:
            if node.op is Op.OUTPUT:
                self._results[node.sources[0]].append(node)

    def body(self, number: int) -> PlanEntry:
        """The entry for the body of a call that is a loop."""
        task, call = self._story.tasks[number], self.planned[number]
        story, places = self._story.bodies[task], self.places
        assert story is not None and call.loop is not None
        return PlanEntry(story, call.loop.calls, places.shared, places.uses, task.node.arg.body, call.regions)

    def _loop_calls(self) -> list[tuple[int, int, int]]:
        """The graph and position of each loop that is planned, and its call. Equal loops may have been merged."""
        tasks = enumerate(self._story.tasks)
        planned = {number: task.node.arg.body.written for number, task in tasks if task.node.op is Op.LOOP}
        found = []
        for graph, position, body in self._passes.loops:
            written = body.written or body
            same = [number for number, each in planned.items() if each is written]
            equal = same or [number for number, each in planned.items() if each.graph.steps == written.graph.steps]
            if equal:
                found.append((graph, position, equal[0]))
        return found

    def words(self, number: int) -> list[str]:
        """What a user may call the things that a call computes."""
        members = self._story.tasks[number].members if self._root(number) else []
        return [word for node in members for word in node_words(node).split()]

    def pasting(self, number: int, use: int, request: Request, settings: Settings) -> Json:
        """Where the opts of a call's kernel could be pasted."""
        tasks, root = self._story.tasks, self._root(number)
        if root is None or tasks[number].group is None or self.planned[number].kind != "kernel":
            return {"obstacle": "Only the kernel of a tensor expression takes opts from contiguous."}
        origin = self.places.uses[use].origin(root.origin)
        verdict = Pasting(tasks[number], tasks, self.written).verdict(origin, request, settings)
        return verdict | {"place": self.places.shared.number(origin)}

    def _root(self, number: int) -> Node | None:
        """The node that a call was made for. None for a copy that the planner added."""
        tasks = self._story.tasks
        return tasks[number].node if number < len(tasks) and tasks[number].node in self._positions else None

    def _copied_for(self, number: int) -> Node:
        """The node that an added copy serves: a result of the loop, or else the write that follows."""
        if number >= len(self._story.tasks):
            written, read = self.planned[number].regions
            home = self._homes.index(written if written in self._homes else read)
            result: Node = self._story.passes[-1].outputs[home]
            return result
        return next(filter(None, map(self._root, range(number, len(self._story.tasks)))))

    def _sources(self) -> list[_Sources]:
        writers: dict[StoredValue | Region, list[int]] = defaultdict(list)
        found = []
        for number, call in enumerate(self.planned):
            if number < len(self._story.tasks):
                task = self._story.tasks[number]
                read, written = list(task.reads), task.writes
                for new in written:
                    if new.continues:  # Memory that a value continues may have been filled by a copy.
                        read += [new.continues, new]
                inputs = {value.input for value in read if value.input is not None}
            else:
                read, written, inputs = _regions(call, are_written=False), [], set()
            calls = {writer for value in read for writer in writers[value]}
            found.append(_Sources(sorted(calls), sorted(inputs)))
            for value in written:
                writers[value].append(number)
            writers.update((region, [number]) for region in _regions(call, are_written=True))
        return found

    def _call(self, number: int, sources: _Sources) -> Json:
        call, root = self.planned[number], self._root(number)
        stored: list[Node] = []
        if root is None:
            kind, members, placed = "copy", [], [self._copied_for(number)]
        else:
            task = self._story.tasks[number]
            kind = "custom" if root.op is Op.CUSTOM else call.kind
            stored = [write.node for write in task.group.writes] if task.group else self._results[root]
            members = list(dict.fromkeys([*task.members, *stored]))
            placed = [task.heaviest, *members]
        return {
            "name": call.name,
            "kind": kind,
            "algorithm": call.expansion and call.expansion.algorithm,
            "device": str(call.device),
            "sources": sources.calls,
            "inputs": sources.inputs,
            "nodes": [self._positions[node] for node in members],
            "stored": sorted({self._positions[node] for node in stored}),
            "places": [place for place in dict.fromkeys(map(self._passes.place, placed)) if place is not None],
            "note": "" if root else "The value cannot be updated in place, because its old one is still needed.",
        }

    def calls(self) -> list[Json]:
        return [self._call(number, sources) for number, sources in enumerate(self._sources())]

    def details(self) -> Json:
        order, decisions, values = self._passes.order, self._decisions, self._story.emitter.values
        reasons = {at: found for at, node in enumerate(order) if (found := decisions.reasons(node))}
        return {
            "places": self.places.table,
            "loops": self._loop_calls(),
            "looks": self._passes.looks,
            "graphs": self._passes.graphs,
            "passes": self._passes.steps,
            "fates": list(map(decisions.fate, order)),
            "reasons": {at: [reason.name for reason in found] for at, found in reasons.items()},
            "sentences": {reason.name: reason.value for reason in Reason},
            "demands": [reason.name for reason in DEMANDS],
            "bytes": {
                at: high(values[node].nbytes) for at, node in enumerate(order) if decisions.fate(node) == "stored"
            },
            "inputs": {
                node.arg: {"name": node_name(node), "type": type_text(node.dtype, node.shape), "node": at}
                for at, node in enumerate(order)
                if node.op is Op.PARAMETER
            },
        }
