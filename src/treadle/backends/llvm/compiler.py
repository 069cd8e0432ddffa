"""From LLVM IR text to object code, and from object code to a function in this process."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from treadle.backends.llvm.llvmlite_private import (
    emit_object_unlocked,
    free_pass_manager,
    global_lock,
    parse_unlocked,
    run_passes_unlocked,
)
from treadle.support.background import Background
from treadle.support.forks import fork_delay, hold_across_forks
from treadle.support.platform import HAS_JIT_LINK, addressing
from treadle.support.settings import settings
from treadle.targets.target import Target

LOADS_PER_LINKER = 64
"""A linker keeps 9 KB for each object that it ever loaded, until it is itself freed. A new one costs a millisecond."""
IN_FLIGHT_PER_THREAD = 3
"""More modules are under way than there are cores, so that a long one does not leave them idle."""

_library_numbers = itertools.count()
_idle_machines: dict[tuple[str, str, str], list[tuple[Any, str]]] = collections.defaultdict(list)
# LLVM is also entered outside of compiling, to unload code for one, and a fork must not catch it there.
hold_across_forks(global_lock())


@dataclass(frozen=True)
class Loaded:
    """A function in memory. Its address is valid only while this object lives."""

    address: int


class _Compilation:
    """One module on its way through LLVM. Making and closing it take llvmlite's lock, and the work between does not.

    Only that work goes to a background thread. The rest is dozens of short calls, after each of which such a thread
    would wait for the GIL with the lock held.
    """

    def __init__(self, source: str, target: Target) -> None:
        self._verifies = settings().VERIFY
        with ExitStack() as held:
            held.enter_context(fork_delay.lock)  # LLVM has locks of its own, which a child must not inherit taken.
            self.machine, header = held.enter_context(_machine(target))
            # A context keeps every constant that it has seen, so each module gets its own.
            self._context = held.enter_context(llvm.create_context())
            self._passes = _clean_up_passes()
            held.callback(free_pass_manager, self._passes)
            options = held.enter_context(llvm.create_pipeline_tuning_options())
            self._builder = held.enter_context(llvm.create_pass_builder(self.machine, options))
            self._text, self._held = header + source, held.pop_all()

    def optimised(self) -> Any:
        module = self._held.enter_context(parse_unlocked(self._text, self._context))
        if self._verifies:
            module.verify()
        run_passes_unlocked(self._passes, module, self._builder)
        return module

    def object_code(self) -> bytes:
        return emit_object_unlocked(self.machine, self.optimised())

    def close(self) -> None:
        self._held.close()


def _clean_up_passes() -> Any:
    """Kernels arrive tiled, unrolled and vectorised, so a short clean-up does as well as LLVM's full pipeline."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def compile_object(source: str, target: Target) -> bytes:
    """Object code for a module that names no triple or data layout."""
    with closing(_Compilation(source, target)) as compilation:
        return compilation.object_code()


def compile_objects(sources: Iterable[str], target: Target, threads: int) -> Generator[bytes, None, None]:
    """What `compile_object` gives for each source. Threads run LLVM while the next sources are made."""
    if threads == 1:
        yield from (compile_object(source, target) for source in sources)
        return
    started: collections.deque[tuple[_Compilation, Background[bytes]]] = collections.deque()

    def finish_oldest() -> Background[bytes]:
        compilation, work = started[0]
        work.wait()
        started.popleft()
        compilation.close()
        return work

    try:
        for source in sources:
            compilation = _Compilation(source, target)
            started.append((compilation, Background(compilation.object_code)))
            if len(started) == IN_FLIGHT_PER_THREAD * threads:
                yield finish_oldest().result()
        while started:
            yield finish_oldest().result()
    finally:
        while started:
            finish_oldest()


def assembly(source: str, target: Target) -> str:
    """The instructions that `compile_object` would give, as text."""
    with closing(_Compilation(source, target)) as compilation:
        return str(compilation.machine.emit_assembly(compilation.optimised()))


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


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def _machine(target: Target) -> Iterator[tuple[Any, str]]:
    """Lends a machine that no other thread is using."""
    kind = target.triple, target.cpu, target.features
    idle = _idle_machines[kind]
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
    """A new `generation` gets a new linker. The old one is freed with the last of its code."""
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=HAS_JIT_LINK, suppress_errors=True)
