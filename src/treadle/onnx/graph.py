"""Internal: a parsed graph, and tracing it into tensors.

Shape arithmetic, on small integers that are constants or sizes, is worked out by an operator's rule and runs no kernel.
Another node whose inputs are all constants is also traced on the host device. Its small results are computed there and
become constants. Large ones, such as a causal mask, stay lazy, so that the compiler sees how they are made.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treadle import ArgumentError, Context, FileFormatError, TreadleError
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.marks import marked
from treadle.onnx.registry import OPERATORS, Operator, Rule
from treadle.onnx.sizes import sizes_of
from treadle.onnx.values import HOST, Formula, OnnxValue, is_small, values_in

Scope = Mapping[str, Any]
"""By name: an `OnnxValue`, a list of them for a sequence, or None for an absent optional one."""
DEEPEST_FORMULA = 32
"""Solving a formula recurses into its sources. At the end of a longer chain, the value is read from its tensor."""


class Expansion(NamedTuple):
    """A function's body, or what makes it from the inputs."""

    body: OnnxGraph | Callable[[Sequence[Any]], OnnxGraph]


@dataclass
class OnnxNode:
    kind: str
    label: str
    inputs: list[str]
    """An optional input that is left out has an empty name."""
    outputs: list[str]
    action: Operator | Expansion
    attributes: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def subgraphs(self) -> list[OnnxGraph]:
        return [each for each in self.attributes.values() if isinstance(each, OnnxGraph)]

    @cached_property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured)]


@dataclass
class OnnxGraph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[OnnxNode]
    constants: dict[str, OnnxValue]

    @cached_property
    def captured(self) -> list[str]:
        """The names that this graph reads from the graphs around it."""
        own, captured = {*self.inputs, *self.constants}, []
        for node in self.nodes:
            captured += [name for name in node.reads if name not in own]
            own.update(node.outputs)
        return list(dict.fromkeys(captured + [name for name in self.outputs if name not in own]))

    def trace(self, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        scope = {name: outer[name] for name in self.captured if name in outer} | self.constants
        scope |= dict.fromkeys(self.inputs) | dict(zip(self.inputs, inputs))  # A call may leave out the last inputs.
        for node, spent in zip(self.nodes, self._spent):
            scope.update(zip(node.outputs, evaluate(node, scope)))
            for name in spent:
                scope.pop(name, None)
        # A function's body may leave out the optional outputs that it lists.
        return [scope.get(name) for name in self.outputs]

    @cached_property
    def _spent(self) -> list[set[str]]:
        """For each node, the values that nothing needs after it. Without jit, they would keep their memory."""
        needed, spent = set(self.outputs), []
        for node in reversed(self.nodes):
            spent.append({*node.reads, *node.outputs} - needed)
            needed.update(node.reads)
        return spent[::-1]


class Closure(NamedTuple):
    """A branch or a loop's body, with the values around it."""

    graph: OnnxGraph
    scope: Scope

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise FileFormatError(f"its body takes {len(self.graph.inputs)} inputs, and is given {len(inputs)}.")
        results = self.graph.trace(inputs, self.scope)
        if any(value.four_bit_type for value in values_in(results)):
            raise UnsupportedError("a body that gives a 4-bit type is not supported.")
        return results

    @property
    def captured(self) -> list[OnnxValue]:
        return list(values_in([self.scope[name] for name in self.graph.captured]))


def evaluate(node: OnnxNode, scope: Scope) -> Sequence[Any]:
    """The outputs of `node`. An error's message starts with the node's name."""
    inputs = [scope[name] if name else None for name in node.inputs]
    try:
        results = _results(node, inputs, scope)
        if any(node.outputs[len(results) :]):
            raise FileFormatError(f"it has {len(results)} outputs, not {len(node.outputs)}.")
        return results
    except TreadleError as error:
        error.args = (f"{node.label}: {error}",)
        raise
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
        shapes = [tuple(value.shape) for value in values_in(inputs)]
        raise ArgumentError(
            f"{node.label}: its inputs, of shapes {shapes}, or attributes are invalid: {error}"
        ) from error


def _results(node: OnnxNode, inputs: list[Any], scope: Scope) -> Sequence[Any]:
    action, attributes = node.action, node.attributes
    if isinstance(action, Expansion):
        body = action.body if isinstance(action.body, OnnxGraph) else action.body(inputs)
        return body.trace(inputs, {})
    if action.is_structural:
        closures = {name: Closure(each, scope) for name, each in attributes.items() if isinstance(each, OnnxGraph)}
        return marked(node.kind, inputs, attributes, action(inputs, attributes | closures))
    if action.on_codes and (product := action.on_codes(*inputs, **attributes)) is not None:
        return [OnnxValue(product)]
    return marked(node.kind, inputs, attributes, apply(action, inputs, attributes))


def apply(action: Operator, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any]) -> list[OnnxValue]:
    """The results of an operator on tensors, folded where they can be."""
    sources = list(values_in(inputs))
    if action.rule and all(is_small(source.shape) for source in sources):
        if any(source.is_data for source in sources):
            return _with_formulas(action.rule, inputs, attributes, _on_device(action, inputs, attributes))
        if solved := action.rule(inputs, attributes):
            return solved
    if action.is_random or any(source.known is None for source in sources):
        return _on_device(action, inputs, attributes)
    return _folded(action, inputs, attributes)


def result_of(kind: str, *inputs: OnnxValue, **attributes: Any) -> OnnxValue:
    """As `apply`, for an operator that has one result."""
    return apply(OPERATORS[kind], inputs, attributes)[0]


def _folded(action: Operator, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any]) -> list[OnnxValue]:
    """The inputs are constants. Small results are computed now, and large ones stay lazy on both devices."""
    with Context(DEV=HOST):
        copies = action([each and each.on_host() for each in inputs], attributes)
    folded = [OnnxValue(known=np.asarray(copy)) if is_small(sizes_of(copy)) else None for copy in copies]
    if all(folded):
        return list(filter(None, folded))
    return [value or OnnxValue(result, copy) for value, result, copy in zip(folded, action(inputs, attributes), copies)]


def _on_device(action: Operator, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any]) -> list[OnnxValue]:
    """An operator that does nothing gives the value itself, with what has been read of it."""
    given = {id(each.held): each for each in values_in(inputs) if each.is_data}
    return [given.get(id(result)) or OnnxValue(result) for result in action(inputs, attributes)]


def _with_formulas(
    rule: Rule, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any], results: list[OnnxValue]
) -> list[OnnxValue]:
    """Lets a shape that is built around a length from data read only that length, and keep its other sizes."""
    data = [source for source in values_in(inputs) if source.is_data]
    depth = 1 + max(source.formula.depth if source.formula else 0 for source in data)
    if depth > DEEPEST_FORMULA or any(source.dtype.is_float for source in data):
        return results

    def solve(number: int) -> OnnxValue | None:
        solved = rule(inputs, attributes)
        return solved[number] if solved else None

    # Solving reads every element of the sources, so a smaller result is cheaper to read from its own tensor.
    most = max(math.prod(source.shape) for source in data)
    for number, result in enumerate(results):
        if result not in data and is_small(result.shape) and math.prod(result.shape) >= most:
            result.formula = Formula(functools.partial(solve, number), depth)
    return results
