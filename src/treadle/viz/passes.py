"""The graph after each pass, with what the pass added and removed."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.ir.loop import Body
from treadle.ir.node import Node, topological_order, type_text
from treadle.ir.ops import Kind, Op
from treadle.planner.names import computed_words
from treadle.planner.prepare import PASSES
from treadle.support.recorder import Pass, Story
from treadle.viz.folding import folds
from treadle.viz.places import Json, PlanPlaces

LONGEST_ARGUMENT = 200
_HOISTED = "hoisted"
_PURPOSES = {
    "as written": "The graph as the program built it, gradients included.",
    **{each.name: each.purpose for each in PASSES},
    _HOISTED: "The plan around this body has simplified it, moved its invariant work out, and added the writes that "
    "stack its outputs.",
    "fusion": "Decides for each node whether it is inlined in its readers, staged in their kernel, or stored.",
}
_REDUCTIONS = {Op.ADD: "sum", Op.MUL: "product", Op.MAX: "maximum", Op.MIN: "minimum"}


def node_name(node: Node) -> str:
    match node.op:
        case Op.PARAMETER:
            return f"input{node.arg}"
        case Op.CONSTANT:
            return f"constant {node.arg.value:.6g}" if node.dtype.is_float else f"constant {node.arg}"
        case Op.REDUCE:
            return f"reduce {_REDUCTIONS[node.arg.combine]}"
        case Op.PREFIX | Op.BLOCK_PREFIX:
            return f"prefix {_REDUCTIONS[node.arg.combine]}"
        case Op.LOOP:
            return f"loop up to {node.arg.trips}" if node.arg.body.has_condition else f"loop {node.arg.trips}"
        case Op.ALLREDUCE:
            return str(node.arg.name)
        case Op.CUSTOM:
            return f"custom {node.arg.kernel.title}"
    return node.op.name.lower()


def node_words(node: Node) -> str:
    """What a user may call a node: the method that made it, and what it computes."""
    if node.op.kind in (Kind.LEAF, Kind.VIEW, Kind.CALL) and node.op is not Op.GATHER:
        return ""
    method = node.origin.method if node.origin else ""
    return " ".join(dict.fromkeys(f"{method} {computed_words(node)}".split()))


def _argument(node: Node) -> str:
    if node.op is Op.PARAMETER or node.op.kind is Kind.CALL or node.arg is None or node.arg == node.shape:
        return ""
    return f"axes {list(node.arg.axes)}" if node.op in (Op.REDUCE, Op.PREFIX) else str(node.arg)[:LONGEST_ARGUMENT]


def _rule(rule: Callable[..., Any], count: int) -> Json:
    return {"name": rule.__name__, "count": count, "doc": " ".join((inspect.getdoc(rule) or "").split())}


def _lineage(node: Node) -> object:
    """What stays the same when a pass rebuilds a node on new sources, so that the node does not count as added."""
    return node.origin or node


def _written_step(node: Node) -> object:
    """A lineage that outlasts closing a body and opening it again, which copies its origins and renews its inputs."""
    if node.origin is None or node.op is Op.PARAMETER:
        return node.op, None
    return node.op, node.origin.step


def _passes_of(story: Story, body: Body | None) -> list[Pass]:
    """A body is planned after the plan around it has rewritten it, so that rewriting is shown as a further pass."""
    if body is None or body.written is None:
        return story.passes
    first, *others = story.passes
    return [Pass(first.name, body.written.graph.rebuild(), Counter(), 0), first._replace(name=_HOISTED), *others]


class _Look(NamedTuple):
    """The text that the page shows for a node. Each is stored once, since layers and passes repeat them."""

    name: str
    type: str
    kind: str
    device: str
    argument: str
    words: str


class LoopNode(NamedTuple):
    graph: int
    position: int
    body: Body


class Passes:
    """The graphs of one plan. In the page, a node is [its look, its place, its sources' positions]."""

    def __init__(self, story: Story, places: PlanPlaces, body: Body | None) -> None:
        self._places = places
        self._looks: dict[_Look, int] = {}
        self._inherited: dict[object, int | None] = {}
        self.steps: list[Json] = []
        self.order: list[Node] = []
        """The nodes of the last graph."""
        self.graphs: list[Json] = []
        self.loops: list[LoopNode] = []
        passes = _passes_of(story, body)
        self.written = topological_order(passes[0].outputs)
        for each in passes:
            self._add_step(each)

    def _add_step(self, step: Pass) -> None:
        before, self.order = self.order, topological_order(step.outputs)
        if self.order != before or not self.graphs:
            self.graphs.append(self._graph(step.outputs))
        lineage = _written_step if step.name == _HOISTED else _lineage
        old, new = set(map(lineage, before or self.order)), set(map(lineage, self.order))
        self.steps.append({
            "name": step.name,
            "purpose": _PURPOSES.get(step.name, ""),
            "graph": len(self.graphs) - 1,
            "nanoseconds": None if step.name == _HOISTED else step.nanoseconds,
            "added": [at for at, node in enumerate(self.order) if lineage(node) not in old],
            "removed": [at for at, node in enumerate(before) if lineage(node) not in new],
            "rules": [_rule(*each) for each in step.rules.most_common()],
        })  # fmt: skip

    def place(self, node: Node) -> int | None:
        own = self._places.number(node.origin)
        return self._inherited.get(_lineage(node)) if own is None else own

    def _inherit_places(self) -> None:
        """A node that a pass made from no one node takes the lines of a reader, or failing that of a source."""
        edges = [(node, source) for node in self.order for source in node.sources]
        for giver, taker in [*reversed(edges), *((source, node) for node, source in edges)]:
            if self.place(taker) is None:
                self._inherited[_lineage(taker)] = self.place(giver)

    def _graph(self, outputs: Sequence[Node]) -> Json:
        self._inherit_places()
        positions = {node: at for at, node in enumerate(self.order)}
        for node, at in positions.items():
            if node.op is Op.LOOP:
                self.loops.append(LoopNode(len(self.graphs), at, node.arg.body))
        nodes = [
            [self._look(node), self.place(node), [positions[each] for each in node.sources]] for node in self.order
        ]
        return {
            "nodes": nodes,
            "outputs": [positions[node] for node in outputs],
            "folds": folds([(node.op, node.shape, node.dtype) for node in self.order]),
        }

    def _look(self, node: Node) -> int:
        kind = "input" if node.op is Op.PARAMETER else node.op.kind.name.lower()
        value_type = "" if node.op.kind is Kind.CALL else type_text(node.dtype, node.shape)
        look = _Look(node_name(node), value_type, kind, str(node.device), _argument(node), node_words(node))
        return self._looks.setdefault(look, len(self._looks))

    @property
    def looks(self) -> list[Json]:
        return [look._asdict() for look in self._looks]
