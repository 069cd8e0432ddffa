"""Internal: the options that name an ONNX file and its sizes, and the inputs that commands make up from them."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

import treadle as td

MADE_UP = "The inputs were made up; --size changes their shapes."
"""Added to an error that the inputs may have caused."""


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


def made_up_inputs(ports: Mapping[str, Any], sizes: dict[str, list[int]], usual: int = 1) -> dict[str, td.Tensor]:
    """A tensor for each port. Floats are random. Integers are ones, which suit a mask, a token or a count."""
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
