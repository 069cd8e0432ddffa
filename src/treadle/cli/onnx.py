"""Show an ONNX model's inputs, outputs and plan, and time a run."""

import argparse
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

import treadle as td
from treadle.cli.onnx_options import MADE_UP, add_model_arguments, made_up_inputs

PATIENCE = 1.0
"""Seconds after which no further run is started."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "Each open size is otherwise 1")
    parser.set_defaults(run=run)


def _show(title: str, ports: Mapping[str, Any], tensors: Mapping[str, td.Tensor] | None = None) -> None:
    print(title)
    for name, port in ports.items():
        # A name is the file's text, which must not steer the terminal, so it is escaped as in a string's repr.
        line = repr(f"{name}: {port}")[1:-1]
        if tensors:
            line += f" -> {tensors[name].shape}"
        print(f"  {line}")


def _seconds(model: Any, inputs: Mapping[str, td.Tensor]) -> float:
    start = time.perf_counter()
    td.Tensor.realize(*model(inputs).values())
    td.Device[model.device].synchronize()
    return time.perf_counter() - start


def run(arguments: argparse.Namespace) -> None:
    model = td.onnx.load(arguments.model)
    inputs = made_up_inputs(model.inputs, dict(arguments.size))
    _show("inputs", model.inputs, inputs)
    try:
        outputs = model.lazy(inputs)
    except (td.ShapeError, td.ArgumentError, td.OutOfRangeError) as error:
        raise td.ArgumentError(f"{error} {MADE_UP}") from None
    _show("outputs", model.outputs, outputs)
    elements = sum(math.prod(weight.shape) for weight in model.weights.values())
    print(f"{len(model.weights)} weights of {elements:,} elements")
    if not model.device.startswith("REF"):
        print(td.plan(*outputs.values()), flush=True)
    first = _seconds(model, inputs)
    times = [_seconds(model, inputs)]
    while sum(times) < PATIENCE:
        times.append(_seconds(model, inputs))
    median = 1000 * statistics.median(times)
    print(f"on {model.device}: first run {first:.2f} s, then {median:,.3f} ms (median of {len(times)})")
