"""Internal: a graph becomes one that calls Treadle's regions, with whatever is left to PyTorch between them.

Region `k` runs after PyTorch's turn `k`. Most graphs are one region.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import fx
from torch._ops import OpOverload

from treadle.torch.placing import Place, places_of
from treadle.torch.regions import Region

Places = dict[fx.Node, Place]


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _earliest_turns(places: Places) -> dict[fx.Node, int]:
    """The first region that can compute each of Treadle's nodes, and the first turn for each of the others."""
    region: dict[fx.Node, int] = {}  # The first region that can read each node.
    turn: dict[fx.Node, int] = {}  # The first turn of PyTorch that can.
    for node, place in places.items():
        region[node] = max((region[each] for each in node.all_input_nodes), default=0)
        turn[node] = max((turn[each] for each in node.all_input_nodes), default=0)
        if _writes(node):  # It comes after everything that reads the old value.
            turn[node] = max(turn.values())
        if place is Place.TREADLE:
            turn[node] = region[node] + 1
        elif place is Place.PYTORCH:
            region[node] = turn[node]
    return {node: region[node] if place is Place.TREADLE else turn[node] for node, place in places.items()}


def _turns(places: Places) -> dict[fx.Node, int]:
    """PyTorch's nodes run as early as they can. Treadle's wait for their first reader, so they can be fused into it."""
    turns = _earliest_turns(places)
    deadlines: dict[fx.Node, list[int]] = defaultdict(list)
    for node, place in reversed(places.items()):
        if place is Place.PYTORCH:
            due = [] if node.op == "output" else [turns[node] - 1]
        elif place is Place.TREADLE:
            turns[node] = min(deadlines[node], default=turns[node])
            due = [turns[node]]
        else:
            due = sorted(deadlines[node])[:1]
        for each in node.all_input_nodes:
            deadlines[each] += due
    return turns


def _with_views(nodes: Iterable[fx.Node], places: Places) -> set[fx.Node]:
    """`nodes`, and the views and sizes that they read."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += (each for each in node.all_input_nodes if places[each] is Place.BOTH)
    return found


def _read_by(nodes: set[fx.Node]) -> set[fx.Node]:
    return {each for node in nodes for each in node.all_input_nodes} - nodes


def _as_function(region: Region) -> Callable[..., Any]:
    """FX needs a `__name__` for whatever a graph calls."""

    def treadle_region(*arguments: Any) -> Any:
        return region(arguments)

    return treadle_region


def split(module: fx.GraphModule, weights: Collection[int]) -> fx.GraphModule:
    """`weights` are the places of the inputs that seldom change."""
    places = places_of(module.graph)
    turns = _turns(places)
    groups: dict[tuple[Place, int], list[fx.Node]] = defaultdict(list)
    for node, place in places.items():
        groups[place, turns[node]].append(node)
    last = max(turns.values())
    regions = [_with_views(groups[Place.TREADLE, turn], places) for turn in range(last + 1)]
    in_pytorch = _with_views((node for node, place in places.items() if place is Place.PYTORCH), places)
    stored = _read_by(in_pytorch).union(*map(_read_by, regions))  # Read outside the part that computes them.
    placeholders = module.graph.find_nodes(op="placeholder")
    constant_inputs = {placeholders[place] for place in weights} | {*module.graph.find_nodes(op="get_attr")}

    graph, copies = fx.Graph(), {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for turn, members in enumerate(regions):
        for node in groups[Place.PYTORCH, turn]:
            if node.op != "output":
                copy_of(node)
        read = _read_by(members)
        inputs = [node for node in places if node in read]
        if outputs := [node for node in groups[Place.TREADLE, turn] if node in stored]:
            region = Region([node for node in places if node in members], inputs, outputs, constant_inputs)
            call = graph.call_function(_as_function(region), tuple(map(copy_of, inputs)))
            copies |= {node: graph.call_function(operator.getitem, (call, at)) for at, node in enumerate(outputs)}
    copy_of(module.graph.output_node())
    return fx.GraphModule(module, graph)
