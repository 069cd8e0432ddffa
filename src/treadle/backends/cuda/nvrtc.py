"""From CUDA C to machine code with NVRTC, which needs no driver and no GPU."""

from __future__ import annotations

import functools
from typing import Any

from treadle.backends.cuda.driver import INSTALL
from treadle.support.errors import DeviceError


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the shared library.
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"compiling for CUDA needs NVRTC. {INSTALL}") from error
    return nvrtc


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_library(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}.")
    return list(results)


def _output(program: object, part: str) -> bytes:
    (size,) = _call(f"nvrtcGet{part}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{part}", program, buffer)
    return bytes(buffer)


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def compile_cubin(source: str, architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90`. Unlike PTX, it loads in a driver that is older than NVRTC."""
    return _compile(source, architecture, "CUBIN")


def compile_ptx(source: str, architecture: str) -> str:
    """The assembly that `compile_cubin` goes through, to read."""
    return _compile(source, architecture, "PTX").rstrip(b"\0").decode()


def _compile(source: str, architecture: str, part: str) -> bytes:
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--fmad=false", b"--disable-warnings"]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            raise DeviceError(f"NVRTC {version()} cannot compile a kernel for {architecture} ({status.name}): {log}")
        return _output(program, part)
    finally:
        _call("nvrtcDestroyProgram", program)
