"""Every use of llvmlite's private API. A test checks that each part is still where this module looks for it."""

import ctypes
from typing import Any

from llvmlite.binding import ffi
from llvmlite.binding.module import ModuleRef
from llvmlite.binding.newpassmanagers import NewPassManager


def global_lock() -> Any:
    """The one lock that llvmlite holds around every call into LLVM."""
    return ffi.lib._lock._lock


def parse_unlocked(text: str, context: Any) -> Any:
    """`llvm.parse_assembly(text, context)`, outside that lock. LLVM asks only that threads share no context."""
    with ffi.OutputString() as error:
        address = ffi.lib.LLVMPY_ParseAssembly._cfn(context, text.encode(), error)
        if error:
            raise RuntimeError(f"LLVM IR parsing error\n{error}")
    return ModuleRef(address, context)


def run_passes_unlocked(passes: Any, module: Any, builder: Any) -> None:
    """`passes.run(module, builder)`, outside that lock."""
    ffi.lib.LLVMPY_RunNewModulePassManager._cfn(passes, module, builder)


def emit_object_unlocked(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, outside that lock. Threads must share no machine either."""
    with ffi.OutputString() as error:
        if not (code := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


def free_pass_manager(passes: Any) -> None:
    """`passes.close()` finds an empty `_dispose` in another base class first, and so frees nothing."""
    NewPassManager._dispose(passes)
    passes.detach()
