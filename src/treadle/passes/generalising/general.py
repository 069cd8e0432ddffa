"""The general graph of some examples of one skeleton: it has a variable or an expression wherever they differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.ir.dtype import Constant
from treadle.ir.graph import Graph, Step
from treadle.ir.index import Affine, Index, Shape, Symbol, evaluate, product
from treadle.ir.node import Node
from treadle.ir.ops import Op, Padding, Span
from treadle.passes.generalising.fitting import Fit, Series, SeriesShape, reshape_groups
from treadle.passes.generalising.scalars import decoded, encoded, scalar_variable
from treadle.passes.generalising.skeleton import Numbers, offsets_of


class GeneralGraph(NamedTuple):
    graph: Graph
    """Its variables are sizes, then offsets, then scalars, and last those that the examples had."""
    size_count: int
    """How many of the variables are sizes."""
    integer_places: tuple[int, ...]
    """For each size or offset among the variables, where in a graph's sizes and offsets its value is."""
    expressions: tuple[Index, ...]
    """The distinct ones among those of the sizes and offsets."""
    expression_numbers: tuple[int, ...]
    """For each of a graph's sizes and offsets, which of the expressions gives it."""
    scalar_places: tuple[int, ...]
    """For each scalar among the variables, which of a graph's constants is its value."""
    constants: tuple[Constant | int, ...]
    """For each of a graph's constants, what it must be, or the place of the one that it must equal."""

    def values_for(self, numbers: Numbers) -> list[int] | None:
        """The values of the new variables that give exactly `numbers`, or None if there are none."""
        integers, given = numbers.sizes + numbers.offsets, numbers.constants
        values = [integers[place] for place in self.integer_places]
        bound = dict(zip(self.graph.variables, values))
        if not all(variable.low <= value <= variable.high for variable, value in bound.items()):
            return None
        results = [evaluate(expression, bound) for expression in self.expressions]
        if tuple(map(results.__getitem__, self.expression_numbers)) != integers:
            return None
        if tuple([given[each] if isinstance(each, int) else each for each in self.constants]) != given:
            return None
        return values + [encoded(given[place]) for place in self.scalar_places]


class _StepSeries(NamedTuple):
    """The numbers of one step, over the examples."""

    shape: SeriesShape
    offsets: SeriesShape
    constant: tuple[Constant, ...]


def generalise(graph: Graph, examples: Sequence[Numbers]) -> GeneralGraph:
    """`examples` are the numbers of some graphs that have the skeleton of `graph`. The result serves them all."""
    sizes, offsets, constants = (list(zip(*kind)) for kind in zip(*examples))
    steps = _by_step(graph, sizes, offsets, constants)
    fit = _fitted_sizes(graph, steps)
    size_count = len(fit.variables)
    expressions = [*map(fit.size, sizes), *map(fit.offset, offsets)]
    varying = [series for series in dict.fromkeys(constants) if len(set(series)) > 1]
    scalars = {series: scalar_variable(f"s{number}", series[0].dtype) for number, series in enumerate(varying)}

    nodes: list[Node] = []
    for place, step in enumerate(graph.steps):
        node = _general_node(step, steps[place], nodes, steps, fit, scalars)
        if graph.origins:
            node = Node(node.op, node.sources, node.arg, *node.type, graph.origins.each[place])
        nodes.append(node)

    inputs, outputs = [node for node in nodes if node.op is Op.PARAMETER], [nodes[place] for place in graph.outputs]
    variables: tuple[Symbol, ...] = (*fit.variables, *scalars.values(), *graph.variables)
    integer_places, constant_places = _first_places([*sizes, *offsets]), _first_places(constants)
    numbering = {expression: number for number, expression in enumerate(dict.fromkeys(expressions))}
    return GeneralGraph(
        graph._replace(variables=variables).changed(inputs, outputs),
        size_count,
        tuple(integer_places[series] for series in fit.variables.values()),
        tuple(numbering),
        tuple(numbering[expression] for expression in expressions),
        tuple(constant_places[series] for series in scalars),
        tuple(constant_places[series] if series in scalars else series[0] for series in constants),
    )


def _first_places(items: Iterable[Any]) -> dict[Any, int]:
    places: dict[Any, int] = {}
    for place, item in enumerate(items):
        places.setdefault(item, place)
    return places


def _by_step(
    graph: Graph, sizes: Iterable[Series], offsets: Iterable[Series], constants: Iterable[tuple[Constant, ...]]
) -> list[_StepSeries]:
    sizes, offsets, constants = iter(sizes), iter(offsets), iter(constants)
    return [
        _StepSeries(
            tuple(itertools.islice(sizes, len(shape))),
            tuple(itertools.islice(offsets, len(offsets_of(op, arg)))),
            next(constants) if op is Op.CONSTANT else (),
        )
        for op, _, arg, shape, _, _ in graph.steps
    ]


def _fitted_sizes(graph: Graph, steps: Sequence[_StepSeries]) -> Fit:
    fit = Fit()
    for (op, sources, arg, *_), own in zip(graph.steps, steps):
        shapes = [steps[source].shape for source in sources]
        if op is Op.RESHAPE:
            fit.note_reshape(shapes[0], own.shape)
        elif op is Op.CONCATENATE:
            fit.note_concatenation(own.shape[arg], tuple(shape[arg] for shape in shapes))
        elif op is Op.WINDOW:
            for window in arg:
                fit.note_window(shapes[0][window.axis], own.shape[window.axis], window)
        elif op is Op.SLICE:
            for length, start, size, span in zip(shapes[0], own.offsets, own.shape, arg):
                fit.note_slice(length, start, size, span.step)
    fit.settle(size for step in steps for size in step.shape)
    return fit


def _general_node(
    step: Step, own: _StepSeries, nodes: Sequence[Node], steps: Sequence[_StepSeries], fit: Fit,
    scalars: Mapping[tuple[Constant, ...], Symbol],
) -> Node:  # fmt: skip
    """The node for `step`, whose numbers are `own`. `nodes` are those of the steps before it."""
    op, sources, arg, _, dtype, device = step
    operands, shape = [nodes[source] for source in sources], tuple(map(fit.size, own.shape))
    if own.constant in scalars:
        return decoded(scalars[own.constant], dtype, device).expand(shape)
    if op is Op.CONSTANT:
        return Node(op, (), own.constant[0], shape, dtype, device)
    if not sources:
        return Node(op, (), arg, shape, dtype, device)
    if op is Op.RESHAPE:
        return _regrouped(operands[0], steps[sources[0]].shape, own.shape, fit).apply(op, arg=shape)
    pairs = zip(offsets_of(op, arg), own.offsets)
    offsets = [given if isinstance(given, Affine) else fit.offset(series) for given, series in pairs]
    arg = _general_arg(op, arg, operands, shape, offsets)
    return _resized(operands[0].apply(op, *operands[1:], arg=arg), shape)


def _general_arg(op: Op, arg: Any, sources: Sequence[Node], shape: Shape, offsets: Sequence[Index]) -> Any:
    match op:
        case Op.EXPAND:
            return shape
        case Op.SLICE | Op.UPDATE:
            sizes = shape if op is Op.SLICE else sources[1].shape
            return tuple(Span(start, size, span.step) for start, size, span in zip(offsets, sizes, arg))
        case Op.PAD:
            widths = [(before, new - old - before) for before, old, new in zip(offsets, sources[0].shape, shape)]
            return Padding(tuple(widths), arg.fill)
        case Op.CHECK if offsets:
            return offsets[0]
    return arg


def _resized(node: Node, shape: Shape) -> Node:
    """`node`, under other expressions for the sizes that it has in every graph that is served."""
    return node if node.shape == shape else node.apply(Op.SLICE, arg=tuple(Span(0, size) for size in shape))


def _regrouped(node: Node, old: SeriesShape, new: SeriesShape, fit: Fit) -> Node:
    """`node`, whose shape is `old`, with the expression for its number of elements that `new` has."""
    if product(node.shape) == product(map(fit.size, new)):
        return node
    groups = reshape_groups(old, new)
    merged = node.reshape(product(map(fit.size, before)) for before, _ in groups)
    return _resized(merged, tuple(product(map(fit.size, after)) for _, after in groups))
