"""Internal: `gradient` inside a trace stops at the stand-ins. These checks refuse one that should have gone on.

It should have if the value behind one stand-in was computed from a target behind another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell, Cut, Trace, View
from treadle.lazy.history import history
from treadle.passes.autodiff.reverse import differentiable_order
from treadle.runtime.program import lock
from treadle.support.errors import TraceError


def cut_of(trace: Trace, order: Iterable[Node], targets: Iterable[tuple[Cell, View | None]]) -> Cut:
    """Where a gradient along `order` leaves `trace`, and those of its targets that were there before the trace."""
    outside = [
        (cell, view)
        for cell, view in targets
        if trace.parameters.get(cell) is cell.node and (view is None or view.trace is not trace)
    ]
    return Cut(frozenset(node for node in order if node.op is Op.PARAMETER), outside)


def refuse_dependence(values: Mapping[object, Node], targets: Sequence[tuple[object, Node]]) -> list[Node]:
    """Raises if a value comes from a target. Both are paired with their stand-ins. Gives the values' own order."""
    owners = {node: stand_in for stand_in, node in targets}
    with lock:
        order = differentiable_order(values.values())
        sources = {source for node in order for source in node.differentiable_sources}
        if history.may_be_ancestors(owners):
            sources.update(differentiable_order(history.ancestors(order)))
    if not sources.isdisjoint(owners) or any(owners.get(node, each) != each for each, node in values.items()):
        raise TraceError(
            "gradient in a jitted function, a loop or a vmap cannot go on into the history of a tensor that was "
            "computed from a target outside it, or in an earlier iteration, or that is the target under another name. "
            "Compute that tensor inside, or detach() it."
        )
    return order


def check_cuts(trace: Trace, before: Mapping[Node, Node], nexts: Mapping[Node, Node]) -> None:
    """For a loop or a vmap. `before` is what each stand-in holds at first, and `nexts` after an iteration.

    Only captured tensors count as targets: a carry or an example is a new value, from which nothing outside comes.
    """
    outer_cells = {shadow: cell for cell, shadow in trace.shadows.items()}
    cuts = [Cut(reached, [each for each in targets if each[0] in outer_cells]) for reached, targets in trace.cuts]
    for reached, targets in cuts:
        if not targets:
            continue
        stand_ins = [trace.parameters[cell] for cell, _ in targets]
        outer = [(outer_cells[cell], view) for cell, view in targets]
        firsts = [cell.read(view) for cell, view in outer]
        order = refuse_dependence({node: before[node] for node in reached if node in before}, [*zip(stand_ins, firsts)])
        if trace.parent is not None:
            trace.parent.cuts.append(cut_of(trace.parent, order, outer))
        lasts = [cell.read(view) for cell, view in targets]
        order = refuse_dependence({node: nexts[node] for node in reached if node in nexts}, [*zip(stand_ins, lasts)])
        # What the body leaves unwritten is still a target after any number of iterations.
        if not (earlier := cut_of(trace, order, targets)).reached <= reached:
            cuts.append(Cut(reached | earlier.reached, earlier.targets))
