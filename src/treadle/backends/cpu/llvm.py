"""From LLVM IR text to object code, and from object code to a function in this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from treadle.kernel.target import Target
from treadle.support.settings import settings

_library_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class Loaded:
    """A function in memory. Its address is valid only while this object lives."""

    address: int
    library: object = field(repr=False)


def compile_object(source: str, target: Target) -> bytes:
    """Object code for a module that names no triple or data layout."""
    with _optimised(source, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(source: str, target: Target) -> str:
    """The instructions that `compile_object` would give, as text."""
    with _optimised(source, target) as (machine, module):
        return str(machine.emit_assembly(module))


def load(code: bytes, symbol: str) -> Loaded:
    """Links object code against this process, whose C and maths libraries it may call, and finds `symbol` in it."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    library = builder.link(_linker(), f"treadle{next(_library_numbers)}")
    return Loaded(library[symbol], library)


@contextmanager
def _optimised(source: str, target: Target) -> Iterator[tuple[Any, Any]]:
    machine, header = _machine(target.triple, target.cpu, target.features)
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(header + source, context) as module:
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
        # `close` finds an empty `_dispose` in another base class first, and so frees nothing.
        NewPassManager._dispose(passes)
        passes.detach()


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> tuple[Any, str]:
    """A target machine, and a header for its modules: the parser needs the layout to give default alignments."""
    _initialise()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, reloc="pic", codemodel="small")
    # The header ends in no newline, so that errors give the source's own line numbers.
    return machine, f'target triple = "{triple}" target datalayout = "{machine.target_data}" '


@functools.cache
def _linker() -> Any:
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
