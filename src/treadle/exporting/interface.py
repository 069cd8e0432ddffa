"""What a caller sees of an export: its named tensors, as a C header, as JSON and as a JavaScript module."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.exporting import c_text
from treadle.ir.dtype import DType, dtypes

MOST_AXES = 8
LARGEST_SIZE = (1 << 31) - 1
"""The greatest size of an axis whose size varies."""
DTYPES = (*dtypes.all, *dtypes.all_complex)
"""The header numbers them in this order."""
STATUSES = (
    "OK", "BAD_ARGUMENT", "BAD_SIZE", "BAD_INDEX", "BAD_VALUE", "OUT_OF_MEMORY", "BAD_WEIGHTS", "BAD_PROCESSOR", "BUSY",
)  # fmt: skip
FUNCTIONS = ("create", "run", "state", "reset", "destroy", "describe")


class Port(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    """None for a size that varies."""
    is_variable: bool = False

    @property
    def form(self) -> str:
        return f"{self.dtype.name}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


class Interface(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    state: list[Port]
    returns: str
    """Whether the function gives one `tensor`, a `dict`, or any other nest, which counts as a `tuple`."""
    needs: list[str]
    """The conditions of each trace, in words. A call must meet those of one."""


def text_beside(name: str) -> str:
    """A source file of this package that is not Python."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _identifier(name: str) -> str:
    """Names come from files and users, so no other part of one may reach C."""
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:100]


def prefix_of(path: Path) -> str:
    """The prefix of every symbol. With the stem alone, `timer.so` would replace the C library's `timer_create`."""
    name = _identifier(path.stem)
    # Three stems would give the names of the header's own types.
    return f"treadle_{name}_model" if name in ("", "tensor", "error", "status") else f"treadle_{name}"


def weights_path(path: Path) -> Path:
    """Weights are packed for a target, so exports that share a stem cannot share this file."""
    return path.with_name(f"{path.name}.weights")


def _enumeration(kind: str, ports: Sequence[Port]) -> str:
    lines: dict[str, str] = {}
    for number, port in enumerate(ports):
        name = f"{kind}_{_identifier(port.name).upper()}"
        while name in lines:
            name += f"_{number}"
        lines[name] = f"  {name}, /* {port.form} */\n"
    return f"enum {{\n{''.join(lines.values())}  {kind}S /* How many there are. */\n}};"


def header(interface: Interface, prefix: str) -> str:
    groups = {"INPUT": interface.inputs, "OUTPUT": interface.outputs, "STATE": interface.state}
    lines = "".join(f"\n   {c_text.string(each)}" for each in interface.needs)
    needs = lines.replace("*/", "* /").replace("/*", "/ *")  # So no name can end the comment.
    return string.Template(text_beside("header.h")).substitute(
        NEEDS=f"\n/* A call must meet one of these lines:{needs} */\n" if any(interface.needs) else "",
        PREFIX=prefix,
        UPPER=prefix.upper(),
        MOST_AXES=MOST_AXES,
        DTYPES=",\n".join(f"  TREADLE_{dtype.name.upper()}" for dtype in DTYPES),
        PORTS="\n\n".join(_enumeration(f"{prefix.upper()}_{kind}", ports) for kind, ports in groups.items()),
    )


def description(interface: Interface) -> str:
    def listed(ports: Sequence[Port]) -> list[dict[str, object]]:
        return [{"name": port.name, "dtype": port.dtype.name, "shape": port.shape} for port in ports]

    inputs, outputs, state, returns, needs = interface
    return json.dumps(
        {
            "inputs": listed(inputs),
            "outputs": listed(outputs),
            "state": listed(state),
            "returns": returns,
            "needs": needs,
        }
    )


def module(path: Path, weights: Path | None) -> str:
    facts = {
        "prefix": prefix_of(path), "wasm": path.name, "weights": weights and weights.name, "mostAxes": MOST_AXES,
        "dtypes": [dtype.name for dtype in DTYPES], "statuses": STATUSES,
    }  # fmt: skip
    return string.Template(text_beside("module.mjs")).substitute(EXPORT=json.dumps(facts))
