"""`export`: from a function and an example of its arguments to files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from treadle.exporting.capture import captures
from treadle.exporting.interface import Interface, header, module, prefix_of, weights_path
from treadle.exporting.library import INSIDE_WEIGHTS, Kernels, c_source
from treadle.exporting.linking import Linker, find_tools
from treadle.exporting.planning import Planner
from treadle.exporting.ports import interface_of
from treadle.exporting.systems import export_target
from treadle.exporting.weights import Weights
from treadle.ir.index import Affine, Symbol, evaluate, fresh_symbol
from treadle.lazy.cell import active_trace
from treadle.nn.replacing import replacing
from treadle.support.collector import collector_paused
from treadle.support.errors import ArgumentError, DTypeError, TraceError
from treadle.support.settings import Context
from treadle.support.tree import flatten_tree
from treadle.targets.target import Target
from treadle.tensor.tensor import Tensor
from treadle.tracing.jit import Jit


def _stand_in(example: Any) -> Any:
    """Only an example's form counts, so two that share their values or their sizes are still two inputs."""
    if isinstance(example, np.ndarray):
        example = Tensor(example)
    if isinstance(example, Tensor):
        return Tensor.empty(tuple(map(evaluate, example._value.shape)), dtype=example.dtype)
    if isinstance(example, Affine):
        atom, _ = example.terms[0]
        name = atom.name if isinstance(atom, Symbol) else "variable"
        return fresh_symbol(name, example.low, example.high, evaluate(example)).index
    return example


def export(
    fn: Callable[..., Any], *examples: Any, path: str | os.PathLike[str], target: str = "host", dynamic: bool = False
) -> None:
    """Compiles `fn` into a library that needs no Python. The suffix of `path` picks the system.

    The tensors, arrays and bound `Variable`s among `examples` become its inputs. Captured tensors become its weights,
    or its state if `fn` writes to them. With `dynamic`, the inputs' sizes may vary, except those that are 0 or 1 in
    the examples. A C header or a JavaScript module goes beside the library, and so do large weights.
    """
    if not callable(fn):
        raise DTypeError(f"export needs a function or a model to call, got {type(fn).__name__}.")
    if active_trace.get() is not None:
        raise TraceError("export cannot be called inside a jitted function or a loop.")
    path = Path(path).expanduser()
    machine, prefix = export_target(path, target), prefix_of(path)
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot export to {path}: there is no folder {path.parent}.")
    find_tools()
    dynamic = dynamic or (isinstance(fn, Jit) and fn._is_dynamic)
    leaves: list[Any] = []
    structure = flatten_tree(examples, leaves)
    with Context(DEV="CPU", TARGET="host"), collector_paused():
        traces = captures(fn, structure, [*map(_stand_in, leaves)], dynamic)
        state = [*dict.fromkeys(cell for each in traces for cell in each.written)]
        interface, planner, weights = interface_of(fn, structure, traces, state), Planner(machine, {*state}), Weights()
        plans = [*map(planner.planned, traces)]
        kernels = Kernels(planner.kernels, prefix, machine)
        source = c_source(path, machine, interface, state, plans, kernels, weights)
    _write_files(path, machine, interface, source, kernels, weights)


def _write_files(
    path: Path, target: Target, interface: Interface, source: str, kernels: Kernels, weights: Weights
) -> None:
    """Links the library, and writes it and the files that go beside it."""
    prefix = prefix_of(path)
    with tempfile.TemporaryDirectory() as name, ExitStack() as written:
        # No file takes its place until all have been written.
        def new(file: Path) -> Path:
            return written.enter_context(replacing(file))

        beside = None if weights.are_inside else weights_path(path)
        with open(new(beside) if beside else Path(name, INSIDE_WEIGHTS), "wb") as stored:
            weights.write(stored)
        linker = Linker(Path(name), target, prefix)
        new(path).write_bytes(linker.linked(source, kernels.objects, path.name))
        if path.suffix == ".wasm":
            new(path.with_suffix(".mjs")).write_text(module(path, beside), encoding="utf-8")
        else:
            new(path.with_suffix(".h")).write_text(header(interface, prefix), encoding="utf-8")
        if path.suffix == ".dll":
            new(path.with_suffix(".lib")).write_bytes(linker.import_library(path.name))
