"""Compile an ONNX model into a library that needs no Python."""

import argparse
from pathlib import Path

import treadle as td
from treadle.cli.onnx_options import MADE_UP, add_model_arguments, made_up_inputs

USUAL_SIZE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, f"Code is tuned for up to about that size, and 1 stays fixed (default: {USUAL_SIZE})")
    add = parser.add_argument
    add("--output", required=True, metavar="PATH", help="the library; it ends in .so, .dylib, .dll, .o or .wasm")
    add("--target", default="host", help="the processor, such as avx2, avx512 or neon (default: one like this)")
    parser.set_defaults(run=run)


def _is_open(shape: tuple[int | str | None, ...] | None) -> bool:
    """Whether a declared shape leaves its rank or one of its sizes to the caller."""
    return shape is None or not all(isinstance(size, int) for size in shape)


def run(arguments: argparse.Namespace) -> None:
    model, path = td.onnx.load(arguments.model, device="CPU"), Path(arguments.output).expanduser()
    inputs = made_up_inputs(model.inputs, dict(arguments.size), USUAL_SIZE)
    is_open = any(_is_open(port.shape) for port in model.inputs.values())
    try:
        td.export(model, inputs, path=path, target=arguments.target, dynamic=is_open)
    except td.ShapeError as error:
        raise td.ShapeError(f"{error} {MADE_UP}") from None
    print(f"Wrote {path}, of {path.stat().st_size:,} bytes.")
