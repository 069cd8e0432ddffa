"""Compile an ONNX model into a library that needs no Python."""

import argparse
from pathlib import Path

import treadle as td
from treadle.cli.onnx import add_model_arguments, made_up_inputs

USUAL_SIZE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, f"Code is tuned for up to about that size, and 1 stays fixed (default: {USUAL_SIZE})")
    add = parser.add_argument
    add("--output", required=True, metavar="PATH", help="the library; it ends in .so, .dylib, .dll, .o or .wasm")
    add("--target", default="host", help="the processor, such as avx2, avx512 or neon (default: one like this)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    model, path = td.onnx.load(arguments.model, device="CPU"), Path(arguments.output).expanduser()
    inputs = made_up_inputs(model.inputs, dict(arguments.size), USUAL_SIZE)
    is_open = any(port.shape is None or {*map(type, port.shape)} - {int} for port in model.inputs.values())
    try:
        td.export(model, inputs, path=path, target=arguments.target, dynamic=is_open)
    except td.ShapeError as error:
        raise td.ShapeError(f"{error} The inputs were made up; --size changes their shapes.") from None
    print(f"Wrote {path}, of {path.stat().st_size:,} bytes.")
