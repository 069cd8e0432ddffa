"""Each distinct kernel: the work that it did, and its way from loops to assembly."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.backends.cuda.nvrtc import compile_ptx
from treadle.backends.llvm.compiler import assembly
from treadle.ir.graph import symbols_in
from treadle.ir.index import Symbol
from treadle.kernel.ir.expression import Dot, walk
from treadle.kernel.ir.nest import nest_text
from treadle.kernel.ir.stages import Kernel, expressions_of
from treadle.kernel.ir.work import bytes_touched, operations
from treadle.kernel.lower.lowering import lower
from treadle.kernel.opts.apply import apply_opt
from treadle.runtime.kernels import Request, optimised, source_of
from treadle.runtime.terminal import shown_text
from treadle.support.errors import DeviceError
from treadle.support.settings import Settings
from treadle.viz.places import Json
from treadle.viz.plans import PlanEntry
from treadle.viz.sizes import ranges

_PORTABLE = {"opencl": "OpenCL C", "wgsl": "WGSL"}
"""The languages of the targets whose drivers compile source text, by their triples."""


def _axes(kernel: Kernel) -> list[Json]:
    return [
        {"name": axis.name, "extent": str(axis.extent), "size": axis.size, "role": axis.type.name}
        for axis in kernel.axes
    ]


def _matrix_units(kernel: Kernel) -> list[str]:
    units: list[object] = []
    for stage in kernel.stages:
        units += [use.unit for use in (stage.unit, stage.tile_unit) if use]
        units += [expr.unit for expr in walk(expressions_of(stage.stores)) if isinstance(expr, Dot)]
    return sorted(set(map(str, units)))


class _Work(NamedTuple):
    operations: int
    nbytes: int


class _Site(NamedTuple):
    nanoseconds: int
    plan: PlanEntry
    call: int
    use: int


@dataclass(eq=False)
class KernelEntry:
    """One kernel, over all the calls that share its code."""

    number: int
    name: str
    """The name of its first call."""
    kind: str
    request: Request
    settings: Settings
    count: int = 0
    nanoseconds: int = 0
    operations: int = 0
    nbytes: int = 0
    _work: dict[tuple[int, ...], _Work] = field(default_factory=dict)
    """That of one call, by the values of the kernel's variables."""
    _sites: list[_Site] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tuned = optimised(self.request)

    def add_work(self, kernel: Kernel, values: Mapping[Symbol, int], count: int) -> None:
        """Counts `count` calls with these `values`. `kernel` is this kernel as the planner made it."""
        key = tuple(values.values())
        if key not in self._work:
            self._work[key] = _Work(operations(kernel, values), bytes_touched(kernel, values))
        self.count += count
        self.operations += count * self._work[key].operations
        self.nbytes += count * self._work[key].nbytes

    def add_site(self, plan: PlanEntry, call: int, use: int, nanoseconds: int) -> None:
        self._sites.append(_Site(nanoseconds, plan, call, use))
        self.nanoseconds += nanoseconds

    def summary(self) -> Json:
        target = self.request.target
        first_uses = [site for site in self._sites if site.use == 0]  # A call has the same words in every use.
        return {
            "name": self.name,
            "kind": self.kind,
            "axes": _axes(self.tuned),
            "words": sorted({word for site in first_uses for word in site.plan.words(site.call)}),
            "sizes": ranges(symbols_in(tuple(axis.extent for axis in self.tuned.axes))),
            "units": _matrix_units(self.tuned),
            "target": target.name,
            "cacheBytes": target.l2_bytes if target.has_work_groups else target.shared_cache_bytes,
            "count": self.count,
            "nanoseconds": self.nanoseconds,
            "operations": self.operations,
            "bytes": self.nbytes,
        }

    def _steps(self) -> list[Json]:
        """The kernel as it was planned, and after each of its opts."""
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
        if target.has_work_groups and not is_cuda and target.triple not in _PORTABLE:
            return {"noCode": "This target is only simulated, so its nest is all the code that it has."}
        source = source_of(self.request)
        if language := _PORTABLE.get(target.triple):
            return {"source": source, "language": language, "noCode": "This driver keeps its assembly to itself."}
        code = {"source": source, "language": "CUDA C" if is_cuda else "LLVM IR"}
        if not is_assembled:
            return code | {"noCode": "Assembly is left out of a notebook's picture, and for a page's quickest kernels."}
        try:
            return code | {"assembly": compile_ptx(source, target.cpu) if is_cuda else assembly(source, target)}
        except DeviceError as error:
            return code | {"noCode": str(error)}

    def details(self, is_assembled: bool) -> Json:
        nest = lower(self.tuned)
        _, plan, call, use = max(self._sites, key=lambda site: site.nanoseconds)
        return {
            "opts": list(map(repr, self.tuned.opts)),
            "pasting": plan.pasting(call, use, self.request, self.settings),
            "steps": self._steps(),
            "nest": nest_text(nest),
            "scratchBytes": nest.scratch_bytes,
            **self._code(is_assembled),
        }
