"""A loaded model: its inputs, its weights, and the jitted function that runs it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import treadle as td
from treadle import ArgumentError, Context, DTypeError, FileFormatError, ShapeError, Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.files import read_model
from treadle.onnx.graph import Expansion, OnnxGraph
from treadle.onnx.parsing import Parser, constant, opsets_of
from treadle.onnx.ports import Port, as_tensor, conformed, is_fixed, port_of
from treadle.onnx.storage import with_stored_codes
from treadle.onnx.traversal import DataNeededError, Traversal, traversing
from treadle.onnx.values import Array, OnnxValue
from treadle.onnx.weights import fold_weights, weight_names

Tensors = dict[str, Tensor]
OVERRIDING_IR = 4
"""From this version of the format on, a stored tensor that is also listed as an input is that input's default."""


class _Variant(NamedTuple):
    """What is settled for a call before it is traced."""

    names: tuple[str, ...]
    """The inputs that the call gives as tensors."""
    flags: tuple[tuple[str, bool], ...]
    """The names and values of the inputs that choose a branch, where the call gives them on the host."""
    is_differentiated: bool


def _is_flag(port: Port) -> bool:
    return port.dtype is td.dtypes.bool and port.shape in ((), (1,))


def _is_on_host(given: Any, port: Port) -> bool:
    return isinstance(given, np.ndarray | np.bool_) and given.dtype == bool and given.shape == port.shape


def _has_control_by_data(graph: OnnxGraph, flags: Container[str]) -> bool:
    """Whether there may be a loop or a branch in `graph` that is traced in another way for a gradient."""
    for node in graph.nodes:
        bodies = [node.action.body] if isinstance(node.action, Expansion) else node.subgraphs
        if node.kind == "Loop" or (node.kind == "If" and node.inputs[0] not in flags):
            return True
        # A body that is made while tracing cannot be inspected yet.
        if any(not isinstance(body, OnnxGraph) or _has_control_by_data(body, ()) for body in bodies):
            return True
    return False


class Model:
    """What `load` gives. `inputs` and `outputs` map names to a `Port`, and `weights` maps names to tensors.

    The weights can be assigned and trained, and `nn.state` finds them.
    """

    def __init__(self, source: str | os.PathLike[str] | onnx.ModelProto, device: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike | onnx.ModelProto):
            raise DTypeError(f"load needs a path or an onnx.ModelProto, got {type(source).__name__}.")
        if isinstance(source, onnx.ModelProto):
            path, model, raw_data = None, source, dict[int, memoryview]()
        else:
            path = Path(source).expanduser()
            model, raw_data = read_model(path)
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self._defaults: dict[str, Port] = {}
        """The inputs that a call may leave out, because the model stores a value for them."""
        with Context(DEV=td.Device[device or td.Device.DEFAULT].name):
            self.device = td.Device.DEFAULT  # On an MPI rank, a GPU without a number is that rank's own.
            graph, arrays = self._parse(model, path, raw_data)
            graph = fold_weights(graph, arrays, self._defaults)
            graph = dataclasses.replace(graph, nodes=with_stored_codes(graph.nodes, arrays, self._defaults))
            self.weights = {name: Tensor(arrays.pop(name)) for name in weight_names(graph, arrays)}
            constants = {name: constant(array) for name, array in arrays.items()}

        def trace_graph(scope: dict[str, OnnxValue]) -> list[Any]:
            return graph.trace([], constants | scope)

        self._trace_graph = trace_graph  # A closure, in which `nn.state` does not look for weights.
        self._ports = self.inputs | self._defaults
        conditions = {node.inputs[0] for node in graph.nodes if node.kind == "If"}
        self._flags = [name for name, port in self.inputs.items() if name in conditions and _is_flag(port)]
        """The inputs that choose a branch, such as a merged decoder's `use_cache_branch`."""
        self._has_control_by_data = _has_control_by_data(graph, self._flags)
        self._functions: dict[_Variant, Callable[..., Tensors]] = {}

    def _parse(
        self, model: onnx.ModelProto, path: Path | None, raw_data: dict[int, memoryview]
    ) -> tuple[OnnxGraph, dict[str, Array]]:
        parser, proto = Parser(model, path), model.graph
        arrays = parser.arrays(proto, raw_data)
        for info in proto.input:
            with parser.noting():
                if info.name not in arrays:
                    self.inputs[info.name] = port_of(info)
                elif model.ir_version >= OVERRIDING_IR:
                    self._defaults[info.name] = port_of(info)
        for info in proto.output:
            with parser.noting():
                self.outputs[info.name] = port_of(info)
        graph = OnnxGraph([], list(self.outputs), parser.nodes(proto.node, opsets_of(model)), {})
        parser.raise_what_is_lacking()
        if not graph.outputs:
            raise FileFormatError("the model has no outputs.")
        if undefined := [name for name in graph.captured if name not in self.inputs and name not in arrays]:
            raise FileFormatError(f"the model reads {undefined[0]!r} before any node computes it.")
        return graph, arrays

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The outputs by name, for arrays or tensors by name. One trace serves all values of the open sizes."""
        variant, tensors = self._arguments(inputs)
        if (function := self._functions.get(variant)) is None:
            function = self._functions.setdefault(variant, self._jitted(variant))
        try:
            return function(*tensors)
        except DataNeededError:
            function = self._functions[variant] = functools.partial(self._without_jit, variant)
        return function(*tensors)

    def lazy(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """As a call, but without `jit`: the outputs are not yet computed, so `td.plan` can show them."""
        variant, tensors = self._arguments(inputs)
        return self._traced(variant, False, *tensors)

    def _arguments(self, inputs: Mapping[str, Any]) -> tuple[_Variant, list[Tensor]]:
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"a model takes a dict with the keys {list(self.inputs)}, got {type(inputs).__name__}.")
        if inputs.keys() != self.inputs.keys():
            self._check_names(inputs)
        # A flag that is on the host already saves the call from reading it back.
        flags = {name: bool(inputs[name]) for name in self._flags if _is_on_host(inputs[name], self.inputs[name])}
        tensors = {
            name: as_tensor(name, inputs[name], port, self.device)
            for name, port in self._ports.items()
            if name in inputs and name not in flags
        }
        may_branch_on_data = self._has_control_by_data or len(flags) < len(self._flags)
        is_differentiated = may_branch_on_data and any(
            tensor.requires_grad for tensor in (*tensors.values(), *self.weights.values())
        )
        return _Variant(tuple(tensors), tuple(flags.items()), is_differentiated), list(tensors.values())

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        faults = [f"{name!r} is missing" for name in self.inputs if name not in inputs]
        faults += [f"{name!r} is not one of them" for name in inputs if name not in self._ports]
        if faults:
            listed = ", ".join(f"{name}: {port}" for name, port in self.inputs.items()) or "none"
            raise ArgumentError(f"the model's inputs are {listed}, but {' and '.join(faults)}.")

    def _jitted(self, variant: _Variant) -> Callable[..., Tensors]:
        function = functools.partial(self._traced, variant, True)
        function.__name__ = "ONNX model"  # type: ignore[attr-defined]
        return td.jit(function, dynamic=not all(is_fixed(self._ports[name]) for name in variant.names))

    def _traced(self, variant: _Variant, is_jitted: bool, *arguments: Tensor) -> Tensors:
        with Context(DEV=self.device), traversing(Traversal(variant.is_differentiated, is_jitted)):
            tensors = {
                name: conformed(name, tensor, self._ports[name], self.device)
                for name, tensor in zip(variant.names, arguments)
            }
            scope = {name: OnnxValue(tensor) for name, tensor in (self.weights | tensors).items()}
            for name, flag in variant.flags:
                scope[name] = OnnxValue(known=np.array(flag, ndmin=len(self.inputs[name].shape or ())))
            try:
                results = self._trace_graph(scope)
            except ShapeError as error:
                raise ShapeError(f"{self._disagreement(tensors)}{error}") from None
            if not all(isinstance(result, OnnxValue) for result in results):
                raise UnsupportedError("the model has an output that is not a tensor.")
            return {name: result.tensor.clone() for name, result in zip(self.outputs, results)}

    def _without_jit(self, variant: _Variant, *arguments: Tensor) -> Tensors:
        outputs = self._traced(variant, False, *arguments)
        Tensor.realize(*outputs.values())
        return outputs

    def _disagreement(self, tensors: Tensors) -> str:
        """A sentence on two input sizes that share a name but differ, if there are any.

        Exporters give one name to sizes that may differ, so that is no error in itself, but may explain one.
        """
        seen: dict[object, tuple[str, Any]] = {}
        for name, tensor in tensors.items():
            for label, size in zip(self._ports[name].shape or (), tensor.shape):
                first_name, first_size = seen.setdefault(label, (name, size))
                if isinstance(label, str) and first_size != size:
                    return f"{label} is {first_size} in input {first_name!r}, but {size} in {name!r}. "
        return ""


def load(source: str | os.PathLike[str] | onnx.ModelProto, device: str | None = None) -> Model:
    """The model in a file or an `onnx.ModelProto`, with its weights on `device`."""
    return Model(source, device)
