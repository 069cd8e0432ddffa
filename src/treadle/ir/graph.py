"""A graph as a flat, hashable value with its data and run-time integers taken out: the key of a plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

from treadle.ir.dimensions import resolved
from treadle.ir.dtype import Constant, DType
from treadle.ir.index import UNBOUNDED, Affine, Index, Shape, Symbol, substitute, symbols
from treadle.ir.node import AnyOperation, Node, topological_order
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.support.errors import ShapeError
from treadle.support.origins import Origins
from treadle.support.recorder import recorder

Step = tuple[Op, tuple[int, ...], Any, Shape, DType, str]
"""A node's op, the places of its sources among the steps, and its arg, shape, dtype and device.

A step is a plain tuple because one is made for every op that plain code runs, and a named one takes far longer to make.
"""

_WITHOUT_SIZES = frozenset([Op.CONSTANT, Op.CAST, Op.PERMUTE, Op.REDUCE])
"""Common ops whose arg never holds a run-time size, so that `record` need not search it."""
_SHAPING = frozenset([Op.RESHAPE, Op.EXPAND])
"""Ops whose arg is their shape."""
_MAY_FAIL = frozenset([Op.CHECK, Op.CONTIGUOUS, Op.LOOP])
"""With an arg, these may raise after the line that wrote them has ended. Their graphs keep origins, to name it."""


class Graph(NamedTuple):
    """The `steps` have sources first, and `outputs` are places among them. `variables` are the run-time integers."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    variables: tuple[Symbol, ...]
    origins: Origins | None = None

    @property
    def devices(self) -> set[str]:
        return {device for _, _, _, _, _, device in self.steps}

    @property
    def input_devices(self) -> tuple[str, ...]:
        devices = {arg: device for op, _, arg, _, _, device in self.steps if op is Op.PARAMETER}
        return tuple(devices[number] for number in sorted(devices))

    @property
    def vast_shapes(self) -> set[Shape]:
        """The shapes that may have more elements than an index can count."""
        shapes = {shape for _, _, _, shape, _, _ in self.steps}
        return {shape for shape in shapes if capacity(shape) > UNBOUNDED}

    def rebuild(
        self, make_input: Callable[[Node], Node] = lambda node: node, values: Sequence[Index] = ()
    ) -> list[Node]:
        """The outputs, as new nodes. `make_input` replaces each PARAMETER, and `values` the variables."""
        renamed = dict(zip(self.variables, values))
        nodes: list[Node] = []
        for op, sources, arg, shape, dtype, device in self.steps:
            if renamed:
                arg, shape = map_sizes((arg, shape), lambda size: substitute(size, renamed))
            if op is Op.SIZE and isinstance(arg, int):
                op, arg = Op.CONSTANT, Constant.of(arg, dtype)
            origin = self.origins and self.origins.each[len(nodes)]
            operands = tuple(map(nodes.__getitem__, sources))
            node = Node(op, operands, arg, shape, dtype, device, origin.copy() if origin else recorder.origin())
            nodes.append(make_input(node) if op is Op.PARAMETER else node)
        return [nodes[place] for place in self.outputs]

    def opened(self) -> tuple[list[Node], list[Node]]:
        """The inputs and the outputs, as new nodes."""
        inputs = [place for place, (op, _, _, _, _, _) in enumerate(self.steps) if op is Op.PARAMETER]
        nodes = self._replace(outputs=(*inputs, *self.outputs)).rebuild()
        return nodes[: len(inputs)], nodes[len(inputs) :]

    def narrowed(self, values: Sequence[Index]) -> Graph:
        """The graph with `values` for its variables. Each is a number, or a symbol that takes the variable's place."""
        renamed = dict(zip(self.variables, values))
        change = functools.cache(lambda size: substitute(size, renamed))
        steps: Any = tuple(
            (op, sources, *map_sizes((arg, shape), change), *rest) for op, sources, arg, shape, *rest in self.steps
        )
        variables = tuple(next(iter(symbols(new)), old) for old, new in renamed.items())
        return Graph(steps, self.outputs, variables, self.origins)

    def changed(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """Closes the nodes that a pass has made from `opened` ones. Parameters and variables keep their numbers."""
        places = {node: place for place, node in enumerate(topological_order([*inputs, *outputs]))}
        steps = tuple((node.op, tuple(map(places.__getitem__, node.sources)), node.arg, *node.type) for node in places)
        origins = self.origins and Origins([node.origin for node in places])
        return Graph(steps, tuple(map(places.__getitem__, outputs)), self.variables, origins)


class Recording(NamedTuple, Generic[AnyOperation]):
    """A graph, and what its parameters and variables stand for."""

    graph: Graph
    inputs: list[AnyOperation]
    """One for each distinct buffer or parameter, in the order of the graph's PARAMETER numbers."""
    variables: list[Symbol]


def require_countable(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > UNBOUNDED:
        raise ShapeError(f"a value of shape {shape} has more elements than an index can count, which is 2**60.")


def map_sizes(value: Any, change: Callable[[Affine], Index]) -> Any:
    """`value`, with `change` applied to each run-time size in it or in its tuples."""
    if isinstance(value, Affine):
        return change(value)
    if not isinstance(value, tuple):
        return value
    items: Any = [item if type(item) is int else map_sizes(item, change) for item in value]
    return tuple(items) if type(value) is tuple else type(value)(*items)


def symbols_in(value: Any) -> frozenset[Symbol]:
    """The symbols of the run-time sizes in `value` or in its tuples."""
    if isinstance(value, tuple):
        return frozenset().union(*[symbols_in(item) for item in value if type(item) is not int])
    return symbols(value) if isinstance(value, Affine) else frozenset()


def uses_symbol(value: object, symbol: Symbol) -> bool:
    """Whether a size in `value`, or in its tuples, depends on `symbol`."""
    return symbol in symbols_in(value)


class Renaming:
    """Gives run-time integers standard names, in the order that they are met."""

    def __init__(self) -> None:
        self.standard: dict[Symbol, Symbol] = {}
        self._sizes: dict[Affine, Index] = {}

    def __call__(self, size: Affine) -> Index:
        if size not in self._sizes:
            simplest = resolved(size)
            new = [each for each in symbols(simplest) if each not in self.standard]
            for symbol in sorted(new, key=lambda each: (each.name, each.serial)):
                self.standard[symbol] = Symbol(f"v{len(self.standard)}", symbol.low, symbol.high)
            self._sizes[size] = substitute(simplest, {each: self.standard[each].index for each in symbols(simplest)})
        return self._sizes[size]


@functools.lru_cache(1024)
def _is_static(arg: tuple[Any, ...]) -> bool:
    return not symbols_in(arg)


def record(
    order: Sequence[AnyOperation], outputs: Sequence[AnyOperation], stored: Mapping[AnyOperation, Hashable] = {}
) -> Recording[AnyOperation]:
    """The graph of `outputs`. `order` has all that they need, sources first.

    The values in `stored` become parameters. It gives the buffer of each, and values in one buffer share a parameter.
    """
    places: dict[AnyOperation, int] = {}
    numbers: dict[object, int] = {}
    inputs: list[AnyOperation] = []
    steps: list[Step] = []
    rename, place_of, may_fail = Renaming(), places.__getitem__, False
    for node in order:
        places[node] = len(steps)
        shape = map_sizes(node.shape, rename) if Affine in map(type, node.shape) else node.shape
        if node in stored or node.op is Op.PARAMETER:
            number = numbers.setdefault(stored.get(node, node), len(inputs))
            if number == len(inputs):
                inputs.append(node)
            steps.append((Op.PARAMETER, (), number, shape, node.dtype, node.device))
        else:
            arg = node.arg
            if node.op in _SHAPING:
                arg = shape
            elif arg is not None and node.op not in _WITHOUT_SIZES and not (node.op is Op.SLICE and _is_static(arg)):
                arg = map_sizes(arg, rename)
                may_fail = may_fail or node.op in _MAY_FAIL
            steps.append((node.op, tuple(map(place_of, node.sources)), arg, shape, node.dtype, node.device))
    origins = Origins([node.origin for node in order]) if recorder.askers or may_fail else None
    graph = Graph(tuple(steps), tuple(map(place_of, outputs)), tuple(rename.standard.values()), origins)
    return Recording(graph, inputs, list(rename.standard))
