"""`gradient` inside a trace stops at the stand-ins. These checks refuse one that should have gone on.

It should have if the value behind one stand-in was computed from a target behind another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from treadle.ir.ops import Op
from treadle.lazy.autograd import differentiable_order
from treadle.lazy.cell import Cell, ViewStep
from treadle.lazy.history import history
from treadle.lazy.trace import Boundary, Trace
from treadle.lazy.value import Value
from treadle.support.errors import TraceError


def boundary_of(trace: Trace, order: Iterable[Value], targets: Iterable[tuple[Cell, ViewStep | None]]) -> Boundary:
    """Where a gradient along `order` leaves `trace`, and those of its targets that were there before the trace."""
    outside = [
        (cell, view)
        for cell, view in targets
        if trace.parameters.get(cell) is cell.value and (view is None or view.trace is not trace)
    ]
    return Boundary(frozenset(value for value in order if value.op is Op.PARAMETER), outside)


def refuse_dependence(values: Mapping[object, Value], targets: Sequence[tuple[object, Value]]) -> list[Value]:
    """Raises if one of `values` comes from a target. Both are given by their stand-ins.

    Returns the `differentiable_order` of the values.
    """
    owners = {value: stand_in for stand_in, value in targets}
    order = differentiable_order(values.values())
    sources = {source for value in order for source in value.differentiable_sources}
    if history.may_be_ancestors(owners):
        sources.update(differentiable_order(history.ancestors(order)))
    has_two_names = any(owners.get(value, stand_in) != stand_in for stand_in, value in values.items())
    if has_two_names or not sources.isdisjoint(owners):
        raise TraceError(
            "gradient in a jitted function, a loop or a vmap cannot go on into the history of a tensor that was "
            "computed from a target outside it, or in an earlier iteration, or that is the target under another name. "
            "Compute that tensor inside, or detach() it."
        )
    return order


def check_boundaries(trace: Trace, before: Mapping[Value, Value], nexts: Mapping[Value, Value]) -> None:
    """For a loop or a vmap. `before` is what each stand-in holds at first, and `nexts` after an iteration.

    Only captured tensors count as targets: a carry or an example is a new value, from which nothing outside comes.
    """
    outer_cells = {shadow: cell for cell, shadow in trace.shadows.items()}
    boundaries = [
        Boundary(reached, [(cell, view) for cell, view in targets if cell in outer_cells])
        for reached, targets in trace.boundaries
    ]
    for reached, targets in boundaries:
        if not targets:
            continue
        stand_ins = [trace.parameters[cell] for cell, _ in targets]
        outer = [(outer_cells[cell], view) for cell, view in targets]
        first_targets = [(stand_in, cell.read(view)) for stand_in, (cell, view) in zip(stand_ins, outer)]
        order = refuse_dependence({value: before[value] for value in reached if value in before}, first_targets)
        if trace.parent is not None:
            trace.parent.boundaries.append(boundary_of(trace.parent, order, outer))
        next_targets = [(stand_in, cell.read(view)) for stand_in, (cell, view) in zip(stand_ins, targets)]
        order = refuse_dependence({value: nexts[value] for value in reached if value in nexts}, next_targets)
        # What the body leaves unwritten is still a target after any number of iterations.
        earlier = boundary_of(trace, order, targets)
        if not earlier.reached <= reached:
            boundaries.append(Boundary(reached | earlier.reached, earlier.targets))
