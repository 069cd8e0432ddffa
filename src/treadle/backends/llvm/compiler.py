"""From LLVM IR text to object code, and from object code to a function in this process."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from treadle.backends.llvm.llvmlite_private import emit_object_unlocked, free_pass_manager, global_lock
from treadle.support.background import Background
from treadle.support.forks import hold_across_forks
from treadle.support.platform import HAS_JIT_LINK, addressing
from treadle.support.settings import settings
from treadle.targets.target import Target

LOADS_PER_LINKER = 64
"""A linker keeps 9 KB for each object that it ever loaded, until it is itself freed. A new one costs a millisecond."""

_library_numbers = itertools.count()
_idle_machines: dict[tuple[str, str, str], list[tuple[Any, str]]] = collections.defaultdict(list)
# LLVM is also entered outside of compiling, to unload code for one, and a fork must not catch it there.
hold_across_forks(global_lock())


@dataclass(frozen=True)
class Loaded:
    """A function in memory. Its address is valid only while this object lives."""

    address: int


def compile_object(source: str, target: Target) -> bytes:
    """Object code for a module that names no triple or data layout."""
    with _optimised(source, target) as (machine, module):
        return bytes(machine.emit_object(module))


def compile_objects(sources: Iterable[str], target: Target, threads: int) -> Generator[bytes, None, None]:
    """What `compile_object` gives for each source. Threads generate machine code while the next sources are made."""
    if threads == 1:
        yield from (compile_object(source, target) for source in sources)
        return
    started: collections.deque[Background[bytes]] = collections.deque()
    try:
        for source in sources:
            started.append(_start(source, target))
            if len(started) == 2 * threads:  # More than the cores, so that a long one does not leave them idle.
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        for each in started:
            each.wait()


def _start(source: str, target: Target) -> Background[bytes]:
    held = ExitStack()
    machine, module = held.enter_context(_optimised(source, target))

    def finish() -> bytes:
        with held:
            return emit_object_unlocked(machine, module)

    return Background(finish)


def assembly(source: str, target: Target) -> str:
    """The instructions that `compile_object` would give, as text."""
    with _optimised(source, target) as (machine, module):
        return str(machine.emit_assembly(module))


def load(code: bytes, symbol: str) -> Loaded:
    """Links object code against this process, whose C and maths libraries it may call, and finds `symbol` in it."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    number = next(_library_numbers)
    linker = _linker(number // LOADS_PER_LINKER)
    library = builder.link(linker, f"treadle{number}")
    loaded = Loaded(library[symbol])
    # As attributes, the two could be collected in either order. At exit, workers may still be running the code.
    weakref.finalize(loaded, _unload, library, linker).atexit = False
    return loaded


def _unload(library: Any, kept_until_now: object) -> None:
    library.close()


@contextmanager
def _optimised(source: str, target: Target) -> Iterator[tuple[Any, Any]]:
    # A context keeps every constant that it has seen, so each module gets its own.
    with (
        _machine(target) as (machine, header),
        llvm.create_context() as context,
        llvm.parse_assembly(header + source, context) as module,
    ):
        if settings().VERIFY:
            module.verify()
        _run_passes(module, machine)
        yield machine, module


def _run_passes(module: Any, machine: Any) -> None:
    """Kernels arrive tiled, unrolled and vectorised, so a short clean-up does as well as LLVM's full pipeline."""
    passes = llvm.create_new_module_pass_manager()
    try:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        with llvm.create_pipeline_tuning_options() as options, llvm.create_pass_builder(machine, options) as builder:
            passes.run(module, builder)
    finally:
        free_pass_manager(passes)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def _machine(target: Target) -> Iterator[tuple[Any, str]]:
    """Lends a machine that no other thread is using."""
    idle = _idle_machines[kind := (target.triple, target.cpu, target.features)]
    try:
        lent = idle.pop()
    except IndexError:
        lent = _new_machine(*kind)
    yield lent
    idle.append(lent)


def _new_machine(triple: str, cpu: str, features: str) -> tuple[Any, str]:
    """A target machine, and a header for its modules: the parser needs the layout to give default alignments."""
    _initialise()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, **addressing(triple))
    # The header ends in no newline, so that errors give the source's own line numbers.
    return machine, f'target triple = "{triple}" target datalayout = "{machine.target_data}" '


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=HAS_JIT_LINK, suppress_errors=True)
