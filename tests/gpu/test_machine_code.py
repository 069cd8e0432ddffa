"""What NVRTC makes of the largest kernels, read with NVIDIA's disassembler."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

import treadle as td
from treadle import Tensor
from treadle.backends.cuda import nvrtc
from treadle.runtime import devices


def tool(name):
    return next(file.locate() for file in metadata.files(f"nvidia-cuda-{name}") if file.name == name)


def dump(path, option):
    environment = {**os.environ, "NVDISASM_PATH": str(tool("nvdisasm").parent)}
    return subprocess.check_output([tool("cuobjdump"), option, path], env=environment, text=True)


def matmul():
    a, b = (Tensor.empty(4096, 4096, dtype="bfloat16") for _ in range(2))
    return a @ b


def bytes_product():
    a, b = (Tensor.empty(4096, 4096, dtype="int8").int() for _ in range(2))
    return a @ b.T


def attention():
    query, key, value = (Tensor.empty(4, 16, 4096, 128, dtype="bfloat16") for _ in range(3))
    return query.scaled_dot_product_attention(key, value, is_causal=True)


@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.long), "sm_90"])
@pytest.mark.parametrize("program", [matmul, pytest.param(bytes_product, marks=pytest.mark.long), attention])
def test_tensor_cores_are_used_and_nothing_spills(program, architecture, tmp_path, monkeypatch):
    monkeypatch.setitem(devices.opened, "CUDA", "TARGET counts only where there is no card.")
    with td.Context(DEV="CUDA", TARGET=architecture):
        source = max((call.source for call in td.plan(program()).calls), key=len)
    (path := tmp_path / "kernel.cubin").write_bytes(nvrtc.compile_cubin(source, architecture))
    instructions = dump(path, "--dump-sass")
    product = "IMMA.16832.S8.S8" if program is bytes_product else "HMMA.16816.F32.BF16"
    assert all(name in instructions for name in (product, "LDSM", "LDGSTS.E.BYPASS.128", "LDGDEPBAR"))
    assert not re.search(r"\b(STL|LDL)\b", instructions)
    assert "STACK:0 " in dump(path, "--dump-resource-usage")


def test_a_source_that_does_not_compile_gives_the_log():
    with pytest.raises(td.DeviceError, match='identifier "missing" is undefined'):
        nvrtc.compile_cubin("__global__ void kernel() { missing(); }", "sm_80")


def test_an_unknown_architecture_is_named():
    with pytest.raises(td.DeviceError, match=r"sm_1 .*INVALID_OPTION"):
        nvrtc.compile_cubin("", "sm_1")


def test_without_nvrtc_one_line_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(td.DeviceError, match=r"^[^\n]*source folder.*\[cuda\][^\n]*$"):
        nvrtc.compile_cubin("", "sm_80")


def test_shared_memory_is_not_counted_as_scratch():
    a = Tensor.empty(256, 256, dtype="float16", device="CUDA")
    with td.Context(THREADS=4):
        plan = td.plan(a @ a)
    assert "__shared__" in plan.calls[0].source and plan.scratch_bytes == 0
