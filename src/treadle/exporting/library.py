"""All the C of an export as one text, and its kernels and thread pool as objects."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from treadle.backends.llvm.compiler import compile_objects
from treadle.backends.llvm.pool import POOL_ALIGNMENT, POOL_BYTES, pool_source
from treadle.backends.llvm.render import SYMBOL
from treadle.exporting import c_text
from treadle.exporting.interface import (
    DTYPES,
    LARGEST_SIZE,
    Interface,
    Port,
    description,
    header,
    prefix_of,
    text_beside,
    weights_path,
)
from treadle.exporting.planning import Planned, buffer_in
from treadle.exporting.plans_in_c import PlanWriter
from treadle.exporting.systems import features_of
from treadle.exporting.weights import Weights
from treadle.kernel.lower.lowering import lower
from treadle.lazy.cell import Cell
from treadle.planner.tasks import FAULT_WORDS
from treadle.runtime.kernels import Request, optimised, source_of
from treadle.support import platform
from treadle.support.cpus import MAX_THREADS
from treadle.support.memory import aligned
from treadle.support.settings import settings
from treadle.targets.target import WASM, Target

INSIDE_WEIGHTS = "weights.bin"
"""The C text includes this file, if the weights are small."""
_TYPES = """
typedef struct { const char *text; treadle_tensor tensor; int is_variable; } port;
typedef struct { int64_t word : 24, addend : 40; } argument;
"""


class Kernels:
    """The compiled objects of all kernels and of the thread pool, and what the C must know of them."""

    def __init__(self, names: Mapping[Request, str], prefix: str, target: Target) -> None:
        self.names, self.threaded, self.scratch_bytes = [*names.values()], set[str](), 0
        sources = self._sources(names, prefix, target)
        self.objects = [*compile_objects(sources, target, settings().THREADS)]

    def _sources(self, names: Mapping[Request, str], prefix: str, target: Target) -> Iterable[str]:
        for request, name in names.items():
            kernel = optimised(request)
            self.scratch_bytes = max(self.scratch_bytes, aligned(lower(kernel).scratch_bytes))
            if kernel.is_threaded:
                self.threaded.add(name)
            yield source_of(request).replace(f"define i64 @{SYMBOL}(", f"define hidden i64 @{prefix}_{name}(", 1)
        if target is not WASM:
            yield pool_source(target) + string.Template(text_beside("workers.ll")).substitute(PREFIX=prefix)


def _port(port: Port) -> str:
    """An initialiser for the C type `port`."""
    shape = c_text.braced(-1 if size is None else size for size in port.shape)
    text = c_text.string(f"{port.name!r}, which is {port.form},")
    tensor = c_text.braced([shape, len(port.shape), DTYPES.index(port.dtype)])
    return c_text.braced([text, tensor, int(port.is_variable)])


def _table(declaration: str, items: Iterable[object]) -> str:
    """A constant array. It ends in a zero, because C allows no empty one."""
    return f"static const {declaration}[] = {c_text.braced([*items, '{0}'])};"


def c_source(
    path: Path, target: Target, interface: Interface, state: Sequence[Cell], plans: Sequence[Planned], kernels: Kernels,
    weights: Weights,
) -> str:  # fmt: skip
    """The C of the library. The constants that the plans read are added to `weights`."""
    prefix, writer = prefix_of(path), PlanWriter(interface, state, kernels.threaded, weights)
    functions = writer.text(plans)
    # State that starts as zeros, as a cache does, takes no room.
    offsets = [weights.offset(each) if each.memory.bytes.any() else -1 for each in map(buffer_in, state)]
    constants = {
        "NAME": prefix, "NAMED(name)": f"{prefix}_##name", "TARGET": c_text.string(target.name),
        "INPUTS": len(interface.inputs), "OUTPUTS": len(interface.outputs), "STATES": len(state),
        "DESCRIPTION": c_text.string(description(interface)), "LARGEST_SIZE": LARGEST_SIZE,
        "MOST_BLOCKS": writer.most_blocks, "MOST_ARGUMENTS": writer.most_arguments, "FAULT_WORDS": FAULT_WORDS,
        "MOST_THREADS": MAX_THREADS, "PLANNED_THREADS": target.threads, "POOL_BYTES": POOL_BYTES,
        "SCRATCH_BYTES": f"(int64_t){kernels.scratch_bytes}", "ALIGNMENT": POOL_ALIGNMENT,
        "WEIGHTS_BYTES": weights.nbytes, "WEIGHTS_ARE_INSIDE": int(weights.are_inside),
        "WEIGHTS_NAME": c_text.string(weights_path(path).name),
    }  # fmt: skip
    features = (c_text.braced([c_text.string(name), *feature]) for name, feature in features_of(target).items())
    tables = [
        _table("int element_bytes", (dtype.itemsize for dtype in DTYPES)),
        _table("feature features", features),
        _table("port input_ports", map(_port, interface.inputs)),
        _table("port state_ports", map(_port, interface.state)),
        _table("int64_t state_offsets", offsets),
        _table("uint8_t weights_label", weights.label),
        _table("argument arguments", map(c_text.braced, writer.arguments)),
    ]
    if weights.are_inside:
        tables.append(f'static _Alignas(ALIGNMENT) const uint8_t inside_weights[] = {{\n#embed "{INSIDE_WEIGHTS}"\n}};')
    return "\n".join(
        [
            header(interface, prefix),
            Path(platform.__file__).with_name("exported.c").read_text(encoding="utf-8"),
            *(f"#define {name} {value}" for name, value in constants.items()),
            _TYPES,
            *tables,
            text_beside("runtime.c"),
            *(f'__attribute__((visibility("hidden"))) kernel NAMED({name});' for name in kernels.names),
            functions,
        ]
    )
