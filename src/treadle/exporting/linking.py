"""Compiling an export's C and linking its objects, for any system, with the tools in the package ziglang."""

from __future__ import annotations

import importlib.util
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from treadle.exporting.interface import FUNCTIONS
from treadle.support.errors import MissingExtraError, verify
from treadle.targets.target import WASM, Target

_LINUX_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2")
"""The parts of the C library. Since glibc 2.34 the last two are empty, and musl takes them all to mean itself."""
_MATHS = "atan ceil cos erf erfc exp floor fma fmod ldexp log pow rint sin sqrt trunc"
_FLOAT32_MATHS = " ".join(f"{name}f" for name in _MATHS.split())
_WINDOWS_LIBRARIES = {
    "kernel32": (
        "AcquireSRWLockExclusive CloseHandle CreateFileMappingW CreateFileW CreateThread GetActiveProcessorCount "
        "GetFileSizeEx GetModuleFileNameW GetModuleHandleExW InitializeConditionVariable InitializeSRWLock "
        "MapViewOfFile MultiByteToWideChar QueryPerformanceCounter QueryPerformanceFrequency ReleaseSRWLockExclusive "
        "SleepConditionVariableSRW SwitchToThread TryAcquireSRWLockExclusive UnmapViewOfFile WaitForSingleObject "
        "WakeConditionVariable WideCharToMultiByte"
    ),
    "ntdll": "__chkstk",
    "ucrtbase": f"calloc free memcpy memmove memset {_MATHS} {_FLOAT32_MATHS}",
}
_WASM_STACK_BYTES = 1 << 20


def find_tools() -> Path:
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        raise MissingExtraError('exporting needs a linker. In Treadle\'s source folder, run: pip install ".[export]"')
    return Path(package.origin).parent


class Linker:
    """Works in a folder of its own, on file names that it makes itself, so no name of the user's is ever an option."""

    def __init__(self, folder: Path, target: Target, prefix: str) -> None:
        self._folder, self._target, self._prefix, self._tools = folder, target, prefix, find_tools()

    def _run(self, *arguments: str) -> None:
        caches = dict.fromkeys(("ZIG_LOCAL_CACHE_DIR", "ZIG_GLOBAL_CACHE_DIR"), str(self._folder))
        command = [str(self._tools / "zig"), *arguments]
        done = subprocess.run(command, cwd=self._folder, env=os.environ | caches, capture_output=True, text=True)
        verify(done.returncode == 0, f"{arguments[0]} failed on an export: {done.stderr[:2000]}")

    def _compile(self, name: str, source: str) -> str:
        """Compiles for the plainest processor of the family, so that the check of the processor runs on any."""
        (self._folder / f"{name}.c").write_text(source, encoding="utf-8")
        triple, headers = self._target.triple, str(self._tools / "lib" / "include")
        options = ["-std=gnu23", "-Os", "-w", "-ffreestanding", "-nostdinc", "-fno-stack-protector"]
        if self._target is not WASM and "windows" not in triple:
            options.append("-fPIC")
        if triple.startswith("aarch64"):
            options.append("-mno-outline-atomics")  # They would call the compiler's library, which is not linked.
        self._run("clang", f"--target={triple}", *options, "-isystem", headers, "-c", f"{name}.c", "-o", f"{name}.o")
        return f"{name}.o"

    def linked(self, source: str, objects: Sequence[bytes], name: str) -> bytes:
        """The bytes of the library whose file is to be called `name`."""
        files, suffix = [self._compile("library", source)], Path(name).suffix
        for number, code in enumerate(objects):
            files.append(f"{number}.o")
            (self._folder / files[-1]).write_bytes(code)
        (self._folder / "objects").write_text("\n".join(files))  # They may be more than a command line holds.
        public, out = [f"{self._prefix}_{each}" for each in FUNCTIONS], f"linked{suffix}"
        match suffix:
            case ".o":
                self._run("ld.lld", "-r", "@objects", "-o", out)
            case ".so":
                stubs = self._linux_stubs()
                self._run("ld.lld", "-shared", "-s", "-Bsymbolic", f"-soname={name}", "@objects", *stubs, "-o", out)
            case ".dll":
                exports, stubs = [f"/export:{each}" for each in public], self._windows_stubs()
                self._run("lld-link", "/dll", "/noentry", "/brepro", *exports, "@objects", *stubs, f"/out:{out}")
            case ".dylib":
                self._run(
                    "build-lib", "-dynamic", "-target", "aarch64-macos.11.0", "-fno-compiler-rt", "-fno-ubsan-rt",
                    "-fstrip", "@objects", "-install_name", f"@rpath/{name}", f"-femit-bin={out}",
                )  # fmt: skip
            case ".wasm":
                self._run(
                    "wasm-ld", "--no-entry", "-s", "--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}",
                    *(f"--export={each}" for each in public), "@objects", "-o", out,
                )  # fmt: skip
        return (self._folder / out).read_bytes()

    def _linux_stubs(self) -> Sequence[str]:
        """Empty libraries of the right names, so that the real ones need not be on this machine."""
        empty = self._compile("empty", "")
        for name in _LINUX_LIBRARIES:
            self._run("ld.lld", "-shared", f"-soname={name}", empty, "-o", name)
        return _LINUX_LIBRARIES

    def _windows_stubs(self) -> list[str]:
        """Import libraries for the system's DLLs, so that the real ones need not be on this machine."""
        for name, symbols in _WINDOWS_LIBRARIES.items():
            (self._folder / f"{name}.def").write_text("\n".join([f"LIBRARY {name}.dll", "EXPORTS", *symbols.split()]))
            self._run("dlltool", "-m", "i386:x86-64", "-d", f"{name}.def", "-l", f"{name}.lib")
        return [f"{name}.lib" for name in _WINDOWS_LIBRARIES]

    def import_library(self, name: str) -> bytes:
        """What a Windows program links against, to call the DLL `name`."""
        (self._folder / "own.def").write_text("\n".join(["EXPORTS", *(f"{self._prefix}_{each}" for each in FUNCTIONS)]))
        self._run("dlltool", "-m", "i386:x86-64", "-D", name, "-d", "own.def", "-l", "own.lib")
        return (self._folder / "own.lib").read_bytes()
