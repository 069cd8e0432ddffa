"""From a kernel as the planner made it to code in memory: choose its opts, render it, compile it, load it."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from treadle.backends.interface import Accelerator, Geometry, Place
from treadle.backends.llvm.cache import find_object, store_object
from treadle.backends.llvm.compiler import Loaded, compile_objects, load
from treadle.backends.llvm.render import SYMBOL, render
from treadle.backends.reference.simulator import simulate
from treadle.ir.opt import Opt
from treadle.kernel.ir.nest import Nest, verify_nest
from treadle.kernel.ir.reindex import with_grid
from treadle.kernel.ir.stages import Kernel, verify_kernel
from treadle.kernel.ir.text import kernel_text
from treadle.kernel.lower.lowering import lower
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.tuning import tuned
from treadle.planner.plan import Call
from treadle.runtime.devices import accelerator, backend_of, target_of
from treadle.runtime.features.trust import trust_in
from treadle.runtime.search import searched
from treadle.runtime.terminal import shown_text
from treadle.runtime.unit_checks import faulty_units
from treadle.support.caching import made_once
from treadle.support.counters import counters
from treadle.support.errors import DeviceError
from treadle.support.forks import fork_delay
from treadle.support.settings import Settings, settings
from treadle.targets.target import Target, runs_here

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
        if opts is None and chosen.NOOPT:
            opts = ()
        return Request(kernel, opts, target)


class Binary(NamedTuple):
    code: Loaded
    is_threaded: bool
    scratch_bytes: int
    iterations: int
    """Of all its stages together, at most."""


@functools.lru_cache(256)
def optimised(request: Request) -> Kernel:
    kernel, opts, target = request
    kernel = tuned(kernel, target) if opts is None else apply_opts(kernel, opts, target)
    if faulty := faulty_units(kernel, target):
        if opts is not None:
            raise DeviceError(f"the opts of {kernel.name} use {faulty.pop()}, which gives wrong results on this CPU.")
        sound = tuple(unit for unit in target.dot_units if unit not in faulty)
        return optimised(request._replace(target=replace(target, dot_units=sound)))
    if settings().VERIFY:
        verify_kernel(kernel)
        verify_nest(lower(kernel))
    return kernel


def source_of(request: Request) -> str:
    nest = lower(optimised(request))
    if not request.target.has_work_groups:
        return render(nest, request.target)
    from treadle.backends.gpu import render as gpu  # A process that has no GPU starts faster without these.
    from treadle.backends.gpu.c import dialects
    from treadle.backends.gpu.wgsl.dialect import WGSL

    dialect = {"opencl": dialects.OPENCL, "wgsl": WGSL}.get(request.target.triple, dialects.CUDA)
    return gpu.render(nest, request.target, dialect)


@functools.lru_cache(LOADED_KERNELS)
def name_of(request: Request) -> str:
    text = f"{kernel_text(request.kernel)}\n{request.opts}\n{request.target}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


_binaries: dict[str, Binary] = {}
"""The least recently used come first."""
_keeping = threading.Lock()


def _kept(name: str, binary: Binary) -> Binary:
    with _keeping:
        _binaries.pop(name, None)
        _binaries[name] = binary
        if len(_binaries) > LOADED_KERNELS:
            del _binaries[next(iter(_binaries))]
    return binary


def _loaded(name: str, entry: bytes) -> Binary:
    """An entry is a line of facts, then the object code. With both on disk, a later process runs no heuristics."""
    facts, _, code = entry.partition(b"\n")
    return _kept(name, Binary(load(code, SYMBOL), *json.loads(facts)))


def find_binary(name: str) -> Binary | None:
    """From memory, or else from disk."""
    if binary := _binaries.get(name):
        return _kept(name, binary)
    return _loaded(name, entry) if (entry := find_object(name)) else None


def _built(requests: dict[str, Request], threads: int) -> dict[str, Binary]:
    facts: dict[str, str] = {}

    def sources() -> Iterator[str]:
        for name, request in requests.items():
            kernel = optimised(request)
            iterations = sum(math.prod(axis.size for axis in stage.axes) for stage in kernel.stages)
            facts[name] = json.dumps([kernel.is_threaded, lower(kernel).scratch_bytes, iterations])
            yield source_of(request)

    binaries = {}
    (target,) = {request.target for request in requests.values()}
    with closing(compile_objects(sources(), target, min(threads, len(requests)))) as objects:
        for name, code in zip(requests, objects):
            counters.compiled += 1
            entry = f"{facts[name]}\n".encode() + code
            store_object(name, entry)
            binaries[name] = _loaded(name, entry)
    return binaries


def _binaries_for(requests: Sequence[Request], threads: int) -> dict[str, Binary]:
    """The code of kernels for one CPU. Those that no cache has are compiled side by side."""
    named = {name_of(request): request for request in requests}
    found = {name: binary for name in named if (binary := find_binary(name))}
    if missing := {name: request for name, request in named.items() if name not in found}:
        found |= _built(missing, threads)
    return found


class _AcceleratorKernel:
    def __init__(self, device: Accelerator, name: str) -> None:
        self._device, self._name, self._lock = device, f"{trust_in(device).identity} {name}", threading.RLock()
        self._code: object | None = None

    def _built(self, request: Request) -> bytes:
        nest = lower(optimised(request))
        if (sound := trust_in(self._device).sound_target(nest, request.target)) != request.target:
            if request.opts is not None and sound.matrix_units != request.target.matrix_units:
                raise DeviceError(f"the opts of {request.kernel.name} use a matrix unit that has failed its check.")
            return self._built(request._replace(target=sound))
        entry = f"{json.dumps(Geometry.of(nest))}\n".encode() + self._device.compile(nest, request.target)
        counters.compiled += 1
        store_object(self._name, entry)
        return entry

    def code(self, request: Request | None = None) -> object | None:
        """From memory or from disk; or else compiled, if there is a `request`."""
        with fork_delay.lock, self._lock:
            if self._code is not None:
                return self._code
            entry = find_object(self._name)
            if not entry and request:
                entry = self._built(request)
            if entry:
                geometry, _, code = entry.partition(b"\n")
                with self._device.lock:
                    self._code = self._device.load(code, Geometry(*json.loads(geometry)))
            return self._code


@made_once(LOADED_KERNELS)
def _kernel_on(device: Accelerator, name: str) -> _AcceleratorKernel:
    return _AcceleratorKernel(device, name)


def find_code(device: str, name: str) -> object | None:
    """What the back end of `device` launches for the kernel `name`, if a cache has it."""
    return find_binary(name) if backend_of(device) == "CPU" else _kernel_on(accelerator(device), name).code()


def _simulate(nest: Nest, places: Sequence[Place], values: Sequence[int]) -> None:
    arrays = []
    for buffer, (memory, offset) in zip(nest.buffers, places):
        length = min(buffer.size, max(len(memory.bytes) - offset, 0) // buffer.dtype.itemsize)
        arrays.append(memory.bytes[offset : offset + length * buffer.dtype.itemsize].view(buffer.dtype.numpy))
    simulate(nest, arrays, values)


def loaded_kernels(wanted: Sequence[tuple[str, Request]], chosen: Settings) -> dict[tuple[str, str], object]:
    """For each device and name of a kernel, what the device's back end launches."""
    native = [request for device, request in wanted if backend_of(device) == "CPU"]
    if native and not runs_here(native[0].target):
        raise DeviceError(f"this CPU cannot run code for TARGET={chosen.TARGET}. td.plan shows that code.")
    binaries = _binaries_for(native, chosen.THREADS)

    def loaded(device: str, request: Request) -> object:
        if backend_of(device) == "CPU":
            return binaries[name_of(request)]
        if backend_of(device) == "SIM":
            return functools.partial(_simulate, lower(optimised(request)))
        return _kernel_on(accelerator(device), name_of(request)).code(request)

    return {(device, name_of(request)): loaded(device, request) for device, request in wanted}


def describe(name: str, request: Request, level: int) -> None:
    """What DEBUG shows of a kernel when a plan that uses it is prepared."""
    kernel = optimised(request)
    print(f"{shown_text(name, kernel, sys.stderr)}\nopts={list(kernel.opts)}", file=sys.stderr)
    if level >= 4:
        print(source_of(request), file=sys.stderr)
