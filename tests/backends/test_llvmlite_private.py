"""The private parts of llvmlite that Treadle uses are still there, and one module alone uses them."""

import operator
import re
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import pytest

import treadle

PRIVATE_MODULE = "backends/llvm/llvmlite_private.py"
PARTS = [
    "ffi.lib._lock._lock.acquire",
    "ffi.lib._lock._lock.release",
    "ffi.lib.LLVMPY_ParseAssembly._cfn",
    "ffi.lib.LLVMPY_RunNewModulePassManager._cfn",
    "ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn",
    "ffi.lib.LLVMPY_GetBufferStart",
    "ffi.lib.LLVMPY_GetBufferSize",
    "ffi.lib.LLVMPY_DisposeMemoryBuffer",
    "ffi.OutputString",
    "newpassmanagers.NewPassManager._dispose",
    "newpassmanagers.ModulePassManager.detach",
]


@pytest.mark.parametrize("part", PARTS)
def test_each_part_is_where_it_was(part):
    try:
        assert callable(operator.attrgetter(part)(llvm))
    except AttributeError as error:
        pytest.fail(f"llvmlite {llvmlite.__version__} has no binding.{part} ({error}). Update {PRIVATE_MODULE}.")


def test_one_module_uses_them():
    package, private = Path(treadle.__file__).parent, re.compile(r"\bffi\b|LLVMPY_|\._cfn\b|\._dispose\b")
    users = [path for path in package.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == [package / PRIVATE_MODULE]
