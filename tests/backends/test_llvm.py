"""Compiling and loading LLVM IR."""

import ctypes
import dataclasses
import math
import threading
from pathlib import Path

import pytest

from treadle.backends.llvm.compiler import assembly, compile_object, compile_objects, load
from treadle.targets.target import target_for

HOST = target_for("host", 1)
NEEDS_PROC = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads this process's memory from /proc")

CALLS_LIBM = """
define double @f(double %x, double %y) {
  %power = call double @llvm.pow.f64(double %x, double %y)
  %sine = call double @llvm.sin.f64(double %power)
  %shifted = fadd double %sine, 2.5
  %rest = frem double %shifted, %y
  ret double %rest
}
"""


def multiply_add(lanes):
    vector = f"<{lanes} x float>"
    return f"""
define void @f(ptr %a, ptr %b) {{
  %slot = alloca {vector}
  %x = load {vector}, ptr %a, align 4
  store {vector} %x, ptr %slot
  %y = load {vector}, ptr %b, align 4
  %z = load {vector}, ptr %slot
  %sum = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %x, {vector} %y, {vector} %z)
  store {vector} %sum, ptr %a, align 4
  ret void
}}
"""


def test_loaded_code_runs_and_can_call_the_maths_library():
    loaded = load(compile_object(CALLS_LIBM, HOST), "f")
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double)(loaded.address)
    assert function(1.7, 0.6) == pytest.approx(math.fmod(math.sin(1.7**0.6) + 2.5, 0.6), rel=1e-14)


@pytest.mark.parametrize("can_start_threads", [True, False])
def test_compiling_side_by_side_gives_the_same_code(monkeypatch, can_start_threads):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    if not can_start_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    sources = [multiply_add(lanes) for lanes in range(1, 25)]
    assert list(compile_objects(sources, HOST, 3)) == [compile_object(source, HOST) for source in sources]
    with pytest.raises(RuntimeError, match="parsing error"):
        list(compile_objects([*sources[:4], "nonsense"], HOST, 3))


def test_functions_of_one_name_stay_apart():
    loaded = [load(compile_object(f"define i32 @f() {{ ret i32 {n} }}", HOST), "f") for n in range(3)]
    del loaded[1]
    assert [ctypes.CFUNCTYPE(ctypes.c_int32)(each.address)() for each in loaded] == [0, 2]


@pytest.mark.parametrize(
    ("name", "instruction", "register"),
    [("avx512", "vfmadd", "zmm"), ("avx2", "vfmadd", "ymm"), ("sse2", "mulps", "xmm"), ("neon", "fmla", ".4s")],
)
def test_a_full_vector_is_one_instruction_and_stays_off_the_stack(name, instruction, register):
    target = target_for(name, 1)
    text = assembly(multiply_add(target.vector_bytes // 4), target)
    (line,) = [line for line in text.splitlines() if instruction in line]
    assert register in line
    assert "rsp" not in text and "[sp" not in text


def test_a_cpu_tuned_for_half_width_still_gets_full_registers():
    target = dataclasses.replace(target_for("avx512", 1), cpu="skylake-avx512")
    text = assembly(multiply_add(16), target)
    assert "zmm" in text and "ymm" not in text


def test_bad_source_raises_and_leaves_the_compiler_usable():
    with pytest.raises(RuntimeError, match=":2:"):
        compile_object("define void @f() {\n  nonsense\n}", HOST)
    with pytest.raises(RuntimeError, match="dominate"):
        compile_object("define i32 @f() { %a = add i32 %b, 1 %b = add i32 1, 1 ret i32 %a }", HOST)
    assert load(compile_object(CALLS_LIBM, HOST), "f").address


def test_a_missing_symbol_raises():
    with pytest.raises(RuntimeError, match="absent"):
        load(compile_object(CALLS_LIBM, HOST), "absent")
    with pytest.raises(RuntimeError):
        load(compile_object("declare void @absent() define void @f() { call void @absent() ret void }", HOST), "f")


@NEEDS_PROC
def test_dropped_code_is_unmapped():
    def executable_bytes():
        mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [span.split("-") for span, permissions, *_ in mappings if "x" in permissions]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    code = compile_object(CALLS_LIBM, HOST)
    loaded = [load(code, "f") for _ in range(50)]
    while_loaded = executable_bytes()
    del loaded
    assert while_loaded - executable_bytes() >= 50 * 4096


def test_the_pass_manager_is_freed(monkeypatch):
    from llvmlite.binding.newpassmanagers import NewPassManager

    freed, dispose = [], NewPassManager._dispose
    monkeypatch.setattr(NewPassManager, "_dispose", lambda self: freed.append(dispose(self)))
    compile_object(CALLS_LIBM, HOST)
    assert len(freed) == 1
