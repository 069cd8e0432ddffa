"""Treadle as an `onnx.backend`, for ONNX's test runner and the tools that expect one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

import treadle as td
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.model import Model
from treadle.onnx.registry import OPERATORS

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_RANDOM = {"Bernoulli", *(name for name, operator in OPERATORS.items() if operator.is_random)} - {"Dropout"}
"""The operators that always draw random numbers. Dropout draws none outside training."""


class Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs as arrays, by position or name, for inputs in a list or a dict."""
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(self.model.inputs):
                raise td.ArgumentError(f"the model's inputs are {list(self.model.inputs)}, got {len(inputs)} values.")
            inputs = dict(zip(self.model.inputs, inputs))
        arrays = {
            name: onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each
            for name, each in inputs.items()
        }
        outputs = self.model(arrays)
        return namedtupledict("Outputs", list(outputs))(*(tensor.numpy() for tensor in outputs.values()))


def _kinds(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """The operator of each node, including those in subgraphs."""
    for node in nodes:
        yield node.op_type
        for attribute in node.attribute:
            yield from _kinds(attribute.g.node)


def supports_device(device: str) -> bool:
    try:
        td.Device[device].synchronize()
    except td.TreadleError:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str | None = None, **_: Any) -> Prepared:
    """Back ends are there to be compared, so this refuses random numbers, whose generator ONNX leaves open."""
    if drawing := sorted(_RANDOM.intersection(_kinds(model.graph.node))):
        raise UnsupportedError(
            f"{', '.join(drawing)} would draw other numbers than another back end. Use td.onnx.load."
        )
    return Prepared(Model(model, device))


def is_compatible(model: onnx.ModelProto, device: str | None = None, **_: Any) -> bool:
    try:
        prepare(model, device)
    except UnsupportedError:
        return False
    return True


def run_model(model: onnx.ModelProto, inputs: Any, device: str | None = None, **_: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str | None = None, outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """Runs one node in the opset `opset_version`, by default the latest. `inputs` has an array for each named input."""
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
    reads = [onnx.ValueInfoProto(name=name) for name in arrays]
    writes = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opset = onnx.helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", reads, writes), opset_imports=[opset])
    return run_model(model, arrays, device)
