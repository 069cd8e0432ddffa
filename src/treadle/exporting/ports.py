"""The names and forms of an export's inputs, outputs and state."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle.exporting.capture import Capture, is_input
from treadle.exporting.conditions import conditions_of
from treadle.exporting.interface import MOST_AXES, Interface, Port
from treadle.ir.dtype import dtypes
from treadle.ir.index import Affine
from treadle.lazy.cell import Cell
from treadle.nn.members import named_tensors
from treadle.support.errors import ArgumentError, TraceError
from treadle.support.tree import argument_names, leaf_paths


def _kind_of(structure: Any) -> str:
    """As `Interface.returns` names the kinds of nest."""
    if structure is None:
        return "tensor"
    _, keys, _ = structure
    return "dict" if keys else "tuple"


def _names(structure: Any, name: str, is_alone: bool) -> list[str]:
    """Those of a nest's leaves. The keys of a dict that is the only argument or the result serve as they are."""
    if is_alone and _kind_of(structure) == "dict":
        _, keys, parts = structure
        return [path for key, part in zip(keys, parts) for path in leaf_paths(part, str(key))]
    return leaf_paths(structure, name)


def _common(rows: Iterable[Sequence[Any]]) -> tuple[int | None, ...]:
    """For each column of sizes, the number that all rows have there, or None."""
    return tuple(first if type(first) is int and {*rest} <= {first} else None for first, *rest in zip(*rows))


def _inputs(function: Callable[..., Any], structure: Any, traces: Sequence[Capture]) -> list[Port]:
    _, _, parts = structure
    ports = []
    names = (_names(part, name, len(parts) == 1) for part, name in zip(parts, argument_names(function, len(parts))))
    sizes = iter(_common(each.fixed_integers() for each in traces))
    for name, leaf in zip(itertools.chain(*names), traces[0].leaves):
        if isinstance(leaf, Affine):
            next(sizes)
            ports.append(Port(name, dtypes.int64, (), is_variable=True))
        elif is_input(leaf):
            ports.append(Port(name, leaf.dtype, tuple(itertools.islice(sizes, leaf.ndim))))
    return ports


def _outputs(traces: Sequence[Capture]) -> list[Port]:
    names = itertools.compress(_names(traces[0].structure, "output", True), traces[0].are_tensors)
    ports = []
    for name, types in zip(names, zip(*(each.types[len(each.written) :] for each in traces))):
        _, dtype, _ = types[0]
        ports.append(Port(name, dtype, _common(shape for shape, _, _ in types)))
    return ports


def _indirectness(name: str) -> tuple[bool, int]:
    """A model's name for a weight says more than its place in an optimiser's list."""
    return name.rpartition(".")[2].isdecimal(), len(name)


def _state_names(function: Callable[..., Any]) -> dict[Cell, str]:
    """Each tensor's path from the variables that the function reads, as in `model.layers.0.weight`."""
    plain = inspect.unwrap(function)
    roots: dict[str, Any] = {"": getattr(plain, "__self__", plain)}
    if inspect.isroutine(plain):
        nonlocals, globals_, _, _ = inspect.getclosurevars(plain)
        roots |= {**nonlocals, **globals_}
    names: dict[Cell, str] = {}
    for prefix, root in roots.items():
        for name, tensor in named_tensors({prefix: root} if prefix else root):
            if tensor._view is None:
                names[tensor._cell] = min(names.get(tensor._cell, name), name, key=_indirectness)
    return names


def _state(function: Callable[..., Any], cells: Sequence[Cell], traces: Sequence[Capture]) -> list[Port]:
    names, ports = _state_names(function) if cells else {}, {}
    for number, cell in enumerate(cells):
        ports[cell] = Port(names.get(cell, f"state[{number}]"), cell.value.dtype, _common([cell.value.shape]))
    for trace in traces:
        for cell, new in zip(trace.written, trace.types):
            if None in ports[cell].shape or new != cell.value.type:
                raise TraceError(f"an export's state keeps its shape and dtype, but {ports[cell].name} does not.")
    return [*ports.values()]


def interface_of(
    function: Callable[..., Any], structure: Any, traces: Sequence[Capture], state: Sequence[Cell]
) -> Interface:
    inputs = _inputs(function, structure, traces)
    needs = [", ".join(each.words for each in conditions_of(trace, inputs)) for trace in traces]
    returns = _kind_of(traces[0].structure)
    interface = Interface(inputs, _outputs(traces), _state(function, state, traces), returns, needs)
    for port in (*interface.inputs, *interface.outputs, *interface.state):
        if len(port.shape) > MOST_AXES:
            raise ArgumentError(f"{port.name} has {len(port.shape)} axes; an export's limit is {MOST_AXES}.")
    if not interface.outputs and not interface.state:
        raise TraceError("this function returns no tensor and writes to none, so there is nothing to export.")
    return interface
