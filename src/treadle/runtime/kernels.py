"""From a kernel as the scheduler made it to code in memory: choose its opts, render it, compile it, load it."""

from __future__ import annotations

import functools
import json
import sys
from typing import NamedTuple

from treadle.backends.cpu.cache import cached_object
from treadle.backends.cpu.llvm import Loaded, compile_object, load
from treadle.backends.cpu.render import SYMBOL, render
from treadle.ir.opt import AxisType, Opt
from treadle.kernel.form import Kernel, verify_kernel
from treadle.kernel.heuristics import tuned
from treadle.kernel.lower import lower
from treadle.kernel.nest import nest_text, verify_nest
from treadle.kernel.opts import apply_opts
from treadle.kernel.reindex import with_grid
from treadle.kernel.target import Target
from treadle.kernel.text import kernel_text
from treadle.runtime.devices import backend_of, target_of
from treadle.runtime.search import searched
from treadle.runtime.terminal import coloured, shown_text
from treadle.schedule.plan import Call
from treadle.support.counters import counters
from treadle.support.settings import Settings, settings

LOADED_KERNELS = 4096
"""Kept beyond those that programs hold. Each takes two memory mappings, of which a process has about 65,000."""


class Request(NamedTuple):
    """All that decides a kernel's code. With no `opts`, the heuristics choose them."""

    kernel: Kernel
    opts: tuple[Opt, ...] | None
    target: Target

    @staticmethod
    def of(call: Call, chosen: Settings) -> Request:
        target, kernel, opts = target_of(call.device, chosen), call.kernel, call.opts
        if target.has_work_groups and not kernel.title:
            kernel = with_grid(kernel)
        if opts is None and chosen.BEAM and backend_of(call.device) != "SIM":
            opts = searched(kernel, target, chosen)
        return Request(kernel, () if opts is None and chosen.NOOPT else opts, target)


class Binary(NamedTuple):
    code: Loaded
    name: str
    is_threaded: bool
    scratch_bytes: int
    roles: list[str]

    def label(self, width: int) -> str:
        """Its name for standard error, padded to `width` columns."""
        return coloured(self.name, [AxisType[role] for role in self.roles], sys.stderr) + " " * (width - len(self.name))


@functools.lru_cache(256)
def optimised(request: Request) -> Kernel:
    kernel, opts, target = request
    kernel = tuned(kernel, target) if opts is None else apply_opts(kernel, opts, target)
    if settings().VERIFY:
        verify_kernel(kernel)
        verify_nest(lower(kernel))
    return kernel


def source_of(request: Request) -> str:
    nest = lower(optimised(request))
    return nest_text(nest) if request.target.has_work_groups else render(nest, request.target)


def _build(request: Request) -> bytes:
    """A line of facts, then the object code. With both on disk, a later process runs no heuristics either."""
    kernel = optimised(request)
    is_threaded = any(axis.type is AxisType.THREAD for axis in kernel.axes)
    facts = json.dumps(
        [kernel.name, is_threaded, lower(kernel).scratch_bytes, [axis.type.name for axis in kernel.axes]]
    )
    code = compile_object(source_of(request), request.target)
    counters.compiled += 1
    return f"{facts}\n".encode() + code


@functools.lru_cache(LOADED_KERNELS)
def binary_for(request: Request) -> Binary:
    key = f"{kernel_text(request.kernel)}\n{request.opts}\n{request.target}"
    facts, _, code = cached_object(key, lambda: _build(request)).partition(b"\n")
    return Binary(load(code, SYMBOL), *json.loads(facts))


def describe(request: Request, level: int) -> None:
    """What DEBUG shows of a kernel when a plan that uses it is prepared."""
    kernel = optimised(request)
    print(f"{shown_text(kernel, sys.stderr)}\nopts={list(kernel.opts)}", file=sys.stderr)
    if level >= 4:
        print(source_of(request), file=sys.stderr)
