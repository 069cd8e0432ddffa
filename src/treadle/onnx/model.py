"""A loaded model: its inputs, its weights, and a compiled program for each signature."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import treadle as td
from treadle import ArgumentError, Context, DType, DTypeError, FileFormatError, ShapeError, Tensor
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.files import read_model
from treadle.onnx.graph import OnnxGraph
from treadle.onnx.parsing import Parser, constant, opsets_of
from treadle.onnx.values import Array, OnnxValue, Traversal, ValueNeededError, dtype_of, is_small, traversing
from treadle.onnx.weights import fold_weights, weight_names

Tensors = dict[str, Tensor]
MAX_PROGRAMS = 256
OVERRIDING_IR = 4
"""From this version of the format on, a stored tensor that is also listed as an input is that input's default."""


class Port(NamedTuple):
    """The `dtype` and `shape` that a model declares for an input or output. An open size is its name, or None."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.dtype or '?'}[{', '.join(sizes)}]"


def _port(info: onnx.ValueInfoProto) -> Port:
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"an input or output of {kind.replace('_', ' ')}")
    tensor = info.type.tensor_type
    sizes = [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
        for each in tensor.shape.dim
    ]
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Port(dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _as_input(name: str, given: Any, port: Port, device: str) -> Tensor:
    """Lists take the declared dtype. Arrays and tensors are only widened, within their kind."""
    try:
        if isinstance(given, Tensor):
            tensor = given
        elif hasattr(given, "__array__"):
            tensor = Tensor(given, device)
        else:
            tensor = Tensor(np.asarray(given), device)
            if port.dtype and (port.dtype.is_float or not tensor.dtype.is_float or not tensor.numel()):
                tensor = Tensor(given, device, port.dtype)
    except (ValueError, TypeError) as error:
        raise DTypeError(f"input {name!r} must be {port}: {error}") from None
    if port.dtype and tensor.dtype is not port.dtype:
        if tensor.dtype.kind != port.dtype.kind or tensor.dtype.itemsize >= port.dtype.itemsize:
            raise DTypeError(f"input {name!r} must be {port.dtype}, got {tensor.dtype}. Cast it first.")
        tensor = tensor.cast(port.dtype)
    shape = tensor.shape
    wanted = shape if port.shape is None else port.shape
    if not all(isinstance(size, int) for size in shape):
        raise ShapeError(f"input {name!r} needs constant sizes, got {shape}.")
    if len(shape) != len(wanted) or any(isinstance(own, int) and own != size for own, size in zip(wanted, shape)):
        raise ShapeError(f"input {name!r} must be {port}, got shape {shape}.")
    return tensor if tensor.device == device else tensor.to(device)


class Model:
    """What `load` gives. `inputs` and `outputs` map names to a `Port`, and `weights` maps names to tensors.

    The weights can be assigned and trained, and `nn.state` finds them.
    """

    def __init__(self, source: str | os.PathLike[str] | onnx.ModelProto, device: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike | onnx.ModelProto):
            raise DTypeError(f"load needs a path or an onnx.ModelProto, got {type(source).__name__}.")
        path = None if isinstance(source, onnx.ModelProto) else Path(source).expanduser()
        model = read_model(path) if path else source
        assert isinstance(model, onnx.ModelProto)
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self._defaults: dict[str, Port] = {}
        with Context(DEV=td.Device[device or td.Device.DEFAULT].name):
            self.device = td.Device.DEFAULT  # On an MPI rank, a GPU without a number is that rank's own.
            graph, arrays = self._parse(model, path)
            fold_weights(graph, arrays, self._defaults)
            self.weights = {name: Tensor(arrays.pop(name)) for name in weight_names(graph, arrays)}
            constants = {name: constant(array) for name, array in arrays.items()}

        def trace_graph(scope: dict[str, OnnxValue]) -> list[Any]:
            return graph.trace([], constants | scope)

        self._trace_graph = trace_graph  # A closure, in which `nn.state` does not look for weights.
        self._deciding: set[str] = set()
        """The inputs and weights whose values were found to decide a shape or a branch."""
        self._programs: dict[Hashable, Callable[[Tensors], Tensors]] = {}

    def _parse(self, model: onnx.ModelProto, path: Path | None) -> tuple[OnnxGraph, dict[str, Array]]:
        parser, proto = Parser(model, path), model.graph
        arrays = parser.arrays(proto)
        for info in proto.input:
            with parser.noting():
                if info.name not in arrays:
                    self.inputs[info.name] = _port(info)
                elif model.ir_version >= OVERRIDING_IR:
                    self._defaults[info.name] = _port(info)
        for info in proto.output:
            with parser.noting():
                self.outputs[info.name] = _port(info)
        graph = OnnxGraph([], list(self.outputs), parser.nodes(proto.node, opsets_of(model)), {})
        parser.raise_what_is_lacking()
        if not graph.outputs:
            raise FileFormatError("the model has no outputs.")
        if undefined := [name for name in graph.captured if name not in self.inputs and name not in arrays]:
            raise FileFormatError(f"the model reads {undefined[0]!r} before any node computes it.")
        return graph, arrays

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The outputs by name, for arrays or tensors by name. Each signature is traced and compiled once."""
        tensors = self._checked(inputs)
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())

        def run(known: dict[str, Array], is_differentiated: bool) -> Tensors:
            key = shapes, tuple((name, array.tobytes()) for name, array in known.items()), is_differentiated
            if (program := self._programs.get(key)) is None:
                for oldest in [*self._programs][: 1 - MAX_PROGRAMS]:
                    self._programs.pop(oldest, None)  # Another thread may be making room too.
                jitted = td.jit(functools.partial(self._traced, known, is_differentiated, False))
                program = self._programs.setdefault(key, jitted)
            try:
                return program(tensors)
            except ValueNeededError as need:
                if self._learn(need, tensors, known):
                    self._programs.pop(key, None)
                    return run(self._known(tensors), is_differentiated)
            program = self._programs[key] = functools.partial(self._without_jit, known, is_differentiated)
            return program(tensors)

        return run(self._known(tensors), self._is_differentiated(tensors))

    def lazy(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """As a call, but without `jit`: the outputs are not yet computed, so `td.plan` can show them."""
        tensors = self._checked(inputs)
        while True:
            known = self._known(tensors)
            traced = functools.partial(self._traced, known, self._is_differentiated(tensors))
            try:
                return traced(False, tensors)
            except ValueNeededError as need:
                if not self._learn(need, tensors, known):
                    return traced(True, tensors)

    def _checked(self, inputs: Mapping[str, Any]) -> Tensors:
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"a model takes a dict with the keys {list(self.inputs)}, got {type(inputs).__name__}.")
        ports = self.inputs | self._defaults
        faults = [f"{name!r} is missing" for name in self.inputs if name not in inputs]
        faults += [f"{name!r} is not one of them" for name in inputs if name not in ports]
        if faults:
            listed = ", ".join(f"{name}: {port}" for name, port in self.inputs.items()) or "none"
            raise ArgumentError(f"the model's inputs are {listed}, but {' and '.join(faults)}.")
        return {
            name: _as_input(name, inputs[name], port, self.device) for name, port in ports.items() if name in inputs
        }

    def _is_differentiated(self, tensors: Tensors) -> bool:
        return any(tensor.requires_grad for group in (tensors, self.weights) for tensor in group.values())

    def _known(self, tensors: Tensors) -> dict[str, Array]:
        given = self.weights | tensors if self._deciding else {}
        return {name: given[name].numpy() for name in sorted(self._deciding) if name in given and is_small(given[name])}

    def _learn(self, need: ValueNeededError, tensors: Tensors, known: dict[str, Array]) -> bool:
        """Puts what the value comes from into the signature, if it is a few numbers that are likely to recur."""
        sources = [(self.weights | tensors).get(name) for name in need.origins]
        can_enter = all(
            each is not None and is_small(each) and not (need.is_condition and each.dtype.is_float) for each in sources
        )
        if not can_enter or need.origins <= known.keys():
            return False
        self._deciding |= need.origins
        return True

    def _traced(self, known: dict[str, Array], is_differentiated: bool, can_read: bool, tensors: Tensors) -> Tensors:
        scope = {
            name: OnnxValue(tensor, known.get(name), frozenset([name]))
            for name, tensor in (self.weights | tensors).items()
        }
        try:
            with Context(DEV=self.device), traversing(Traversal(is_differentiated, can_read)):
                results = self._trace_graph(scope)
                if not all(isinstance(result, OnnxValue) for result in results):
                    raise UnsupportedError("the model has an output that is not a tensor.")
                return {name: result.tensor.clone() for name, result in zip(self.outputs, results)}
        except ShapeError as error:
            raise ShapeError(f"{self._disagreement(tensors)}{error}") from None

    def _without_jit(self, known: dict[str, Array], is_differentiated: bool, tensors: Tensors) -> Tensors:
        outputs = self._traced(known, is_differentiated, True, tensors)
        Tensor.realize(*outputs.values())
        return outputs

    def _disagreement(self, tensors: Tensors) -> str:
        """Exporters give one name to sizes that may differ, so this only explains a fault that came anyway."""
        seen: dict[object, tuple[str, Any]] = {}
        for name, port in self.inputs.items():
            for label, size in zip(port.shape or (), tensors[name].shape):
                first_name, first_size = seen.setdefault(label, (name, size))
                if isinstance(label, str) and first_size != size:
                    return f"{label} is {first_size} in input {first_name!r}, but {size} in {name!r}. "
        return ""


def load(source: str | os.PathLike[str] | onnx.ModelProto, device: str | None = None) -> Model:
    """The model in a file or an `onnx.ModelProto`, with its weights on `device`."""
    return Model(source, device)
