"""Each distinct kernel: the work that it did, and its way from loops to assembly."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.backends.cuda.nvrtc import compile_ptx
from treadle.backends.llvm.compiler import assembly
from treadle.ir.index import Symbol
from treadle.kernel.ir.nest import nest_text
from treadle.kernel.ir.stages import Kernel
from treadle.kernel.ir.work import bytes_touched, operations
from treadle.kernel.lower.lowering import lower
from treadle.kernel.opts.apply import apply_opt
from treadle.runtime.kernels import Request, optimised, source_of
from treadle.runtime.terminal import shown_text
from treadle.support.errors import DeviceError
from treadle.viz.places import Json


def _axes(kernel: Kernel) -> list[Json]:
    return [
        {"name": axis.name, "extent": str(axis.extent), "size": axis.size, "role": axis.type.name}
        for axis in kernel.axes
    ]


@dataclass(eq=False)
class KernelEntry:
    """One kernel, over all the calls that share its code."""

    number: int
    name: str
    """That of the first call."""
    kind: str
    request: Request
    count: int = 0
    nanoseconds: int = 0
    operations: int = 0
    nbytes: int = 0
    _work: dict[tuple[int, ...], tuple[int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tuned = optimised(self.request)

    def add_work(self, kernel: Kernel, values: Mapping[Symbol, int], count: int) -> None:
        """`kernel` is this one as the planner made it."""
        if (key := tuple(values.values())) not in self._work:
            self._work[key] = operations(kernel, values), bytes_touched(kernel, values)
        self.count += count
        self.operations += count * self._work[key][0]
        self.nbytes += count * self._work[key][1]

    def summary(self) -> Json:
        return {
            "name": self.name,
            "kind": self.kind,
            "axes": _axes(self.tuned),
            "target": self.request.target.name,
            "count": self.count,
            "nanoseconds": self.nanoseconds,
            "operations": self.operations,
            "bytes": self.nbytes,
        }

    def _steps(self) -> list[Json]:
        first, _, target = self.request
        opts = self.tuned.opts[len(first.opts) :]
        kernels = itertools.accumulate(opts, lambda kernel, opt: apply_opt(kernel, opt, target), initial=first)
        return [
            {"opt": opt and repr(opt), "text": shown_text(self.name, kernel), "axes": _axes(kernel)}
            for opt, kernel in zip([None, *opts], kernels)
        ]

    def _code(self, is_assembled: bool) -> Json:
        target = self.request.target
        is_cuda = target.triple.startswith("nvptx")
        if target.has_work_groups and not is_cuda and target.triple != "opencl":
            return {"noCode": "This target is only simulated, so its nest is all the code that it has."}
        source = source_of(self.request)
        if target.triple == "opencl":
            excuse = "An OpenCL driver keeps its assembly to itself."
            return {"source": source, "language": "OpenCL C", "noCode": excuse}
        code = {"source": source, "language": "CUDA C" if is_cuda else "LLVM IR"}
        if not is_assembled:
            return code | {"noCode": "Assembly is left out of a notebook's picture, and for a page's quickest kernels."}
        try:
            return code | {"assembly": compile_ptx(source, target.cpu) if is_cuda else assembly(source, target)}
        except DeviceError as error:
            return code | {"noCode": str(error)}

    def details(self, is_assembled: bool) -> Json:
        nest = lower(self.tuned)
        return {
            "opts": list(map(repr, self.tuned.opts)),
            "steps": self._steps(),
            "nest": nest_text(nest),
            "scratchBytes": nest.scratch_bytes,
            **self._code(is_assembled),
        }
