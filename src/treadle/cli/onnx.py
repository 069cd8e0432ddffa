"""Show an ONNX model's inputs, outputs and plan, and time a run."""

import argparse
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

import treadle as td

PATIENCE = 1.0
"""Seconds after which no further run is started."""


def _size(text: str) -> tuple[str, list[int]]:
    name, _, value = text.rpartition("=")
    sizes = value.split("x")
    if not name or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected a form such as batch=8 or images=8x3x224x224, got {text!r}")
    return name, [int(size) for size in sizes]


def add_model_arguments(parser: argparse.ArgumentParser, size_help: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an .onnx file")
    add(
        "--size", type=_size, action="append", default=[], metavar="NAME=N",
        help=f"a named size, as batch=8, or an input's shape, as images=8x3x224x224. {size_help}",
    )  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "Each open size is otherwise 1")
    parser.set_defaults(run=run)


def made_up_inputs(ports: Mapping[str, Any], sizes: dict[str, list[int]], usual: int = 1) -> dict[str, td.Tensor]:
    """Floats are random. Integers are ones, which suit a mask, a token and a count alike."""
    labels = {size for port in ports.values() for size in port.shape or () if isinstance(size, str)}
    for name, value in sizes.items():
        if name not in ports and (name not in labels or len(value) != 1):
            raise td.ArgumentError(
                f"--size takes a number for one of {sorted(labels)}, or a shape for one of {[*ports]}, got {name!r}."
            )
    generator, inputs = np.random.default_rng(0), {}
    for name, port in ports.items():
        declared = [size if isinstance(size, int) else sizes.get(size, [usual])[0] for size in port.shape or ()]
        shape = sizes.get(name, declared)
        dtype = port.dtype or td.dtypes.float32
        inputs[name] = td.Tensor(generator.standard_normal(shape) if dtype.is_float else np.ones(shape), dtype=dtype)
    return inputs


def _show(title: str, ports: Mapping[str, Any], tensors: Mapping[str, td.Tensor] | None = None) -> None:
    print(title)
    for name, port in ports.items():
        # A name is the file's text, which must not steer the terminal.
        print(" ", repr(f"{name}: {port}")[1:-1], *([f"-> {tensors[name].shape}"] if tensors else []))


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
        raise td.ArgumentError(f"{error} The inputs were made up; --size changes their shapes.") from None
    _show("outputs", model.outputs, outputs)
    elements = sum(math.prod(weight.shape) for weight in model.weights.values())
    print(f"{len(model.weights)} weights of {elements:,} elements")
    if not model.device.startswith("REF"):
        print(td.plan(*outputs.values()), flush=True)
    first, times = _seconds(model, inputs), [_seconds(model, inputs)]
    while sum(times) < PATIENCE:
        times.append(_seconds(model, inputs))
    median = 1000 * statistics.median(times)
    print(f"on {model.device}: first run {first:.2f} s, then {median:,.3f} ms (median of {len(times)})")
