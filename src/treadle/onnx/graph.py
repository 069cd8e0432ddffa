"""Internal: a parsed graph, and tracing it into tensors.

A node whose inputs are all known without the model's data is also traced on the host device. Its small results are
computed there and become constants, which is all of shape arithmetic. Large ones, such as a causal mask, stay lazy, so
that the compiler sees how they are made.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treadle import ArgumentError, Context, FileFormatError, Tensor, TreadleError
from treadle.onnx.registry import Operator
from treadle.onnx.values import HOST, OnnxValue, current_traversal, derived, is_small, values_in

Scope = Mapping[str, Any]
"""By name: an `OnnxValue`, a list of them for a sequence, or None for an absent optional one."""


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

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        return [each for each in self.attributes.values() if isinstance(each, OnnxGraph)]

    @property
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

    @cached_property
    def _last_readers(self) -> dict[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.reads if name not in self.outputs}

    def trace(self, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        live: dict[str, Any] = dict.fromkeys(self.inputs) | dict(zip(self.inputs, inputs))
        scope = ChainMap(live, self.constants, outer)  # type: ignore[arg-type]
        current_traversal().scopes.append(live)
        try:
            for node in self.nodes:
                results = zip(node.outputs, evaluate(node, scope))
                for name in node.reads:
                    if self._last_readers.get(name) is node:
                        live.pop(name, None)
                live.update(
                    (name, value) for name, value in results if name in self._last_readers or name in self.outputs
                )
        finally:
            current_traversal().scopes.pop()
        return [scope.get(name) for name in self.outputs]


class Closure(NamedTuple):
    """A branch or a loop's body, with the values around it."""

    graph: OnnxGraph
    scope: Scope

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise FileFormatError(f"its body takes {len(self.graph.inputs)} inputs, and is given {len(inputs)}.")
        return self.graph.trace(inputs, self.scope)

    @property
    def captured(self) -> list[OnnxValue]:
        return list(values_in([self.scope[name] for name in self.graph.captured]))


def evaluate(node: OnnxNode, scope: Scope) -> Sequence[Any]:
    """The outputs of `node`. A fault is told with the node's name."""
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
        return action(inputs, attributes | closures)
    return apply(action, inputs, attributes)


def apply(action: Operator, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any]) -> list[OnnxValue]:
    """The results of an operator on tensors, folded where they can be."""
    sources = list(values_in(inputs))
    if action.is_random or any(source.known is None for source in sources):
        return [_value(result, sources) for result in action(inputs, attributes)]
    with Context(DEV=HOST):
        copies = action([each and each.on_host() for each in inputs], attributes)
    # A float that comes from an input or a weight stays a tensor, or its gradient would be lost.
    has_origins = any(source.origins for source in sources)
    folded = [
        OnnxValue(known=np.asarray(copy))
        if not isinstance(copy, Tensor) or (is_small(copy) and not (has_origins and copy.dtype.is_float))
        else None
        for copy in copies
    ]
    if all(folded):
        return list(filter(None, folded))
    return [
        value or _value(result, sources, copy)
        for value, result, copy in zip(folded, action(inputs, attributes), copies)
    ]


def _value(result: Any, sources: Sequence[OnnxValue], copy: Tensor | None = None) -> OnnxValue:
    return derived(result, sources, copy) if isinstance(result, Tensor) else OnnxValue(known=result)
