"""All that differs between Linux, macOS and Windows.

Native code has its share beside this: `posix.ll` and `windows.ll` for the thread pool, and `exported.c` for exports.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import stat
import string
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

HAS_JIT_LINK = sys.platform != "win32"
"""LLVM's newer loader of objects does not work on Windows, so the older one serves there."""

if sys.platform == "win32":
    now = time.perf_counter_ns
    APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_BINARY
else:
    now = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
    """The clock that native code reads too, in nanoseconds."""
    APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW


def loaded_triple(process: str) -> str:
    """The triple for code that this process loads. On Windows it is ELF, whose large code model reaches anywhere."""
    return process if HAS_JIT_LINK else f"{process}-elf"


def addressing(triple: str) -> dict[str, str]:
    """Options of a target machine. The older loader may put an object's constants gigabytes away from its code."""
    if triple.endswith("-elf"):
        return {"reloc": "static", "codemodel": "large"}
    return {"reloc": "pic", "codemodel": "small"}


def native_source(triple: str) -> str:
    """Threads, locks and the clock as LLVM IR, for the system that `triple` names."""
    text = Path(__file__).with_name("windows.ll" if "windows" in triple else "posix.ll").read_text(encoding="utf-8")
    clock = 6 if "apple" in triple else 1  # The value of CLOCK_MONOTONIC in that system's <time.h>.
    return string.Template(text).substitute(CLOCK_MONOTONIC=clock)


def c_library() -> ctypes.CDLL:
    """The C library. Except on Windows, it also finds the functions of every library that was loaded globally."""
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def at_fork(**hooks: Callable[[], Any]) -> None:
    """Takes the arguments of `os.register_at_fork`. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def untouched_pages(nbytes: int) -> mmap.mmap:
    """Zeros that take no memory until they are written, and that the child of a fork does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def is_private(status: os.stat_result) -> bool:
    """Whether no other user can have written a file. Windows tells no owner, but keeps a user's folders private."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def lock_file(file: IO[bytes], waits: bool) -> None:
    """Locks a file until it is closed or its process ends. Unless it `waits`, a held lock is `BlockingIOError`."""
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "a file that is open cannot be renamed on Windows, so no lock is taken")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def is_amx_granted() -> bool:
    """Asks Linux for the tile registers. It kills a process that touches one without having asked."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and not c_library().syscall(arch_prctl, request_permission, tile_data)


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of a core's data cache at `level`, or 0 where the system does not tell."""
    if sys.platform == "darwin":
        size, width = ctypes.c_int64(0), ctypes.c_size_t(8)
        name = b"hw.l1dcachesize" if level == 1 else b"hw.l2cachesize"
        c_library().sysctlbyname(name, ctypes.byref(size), ctypes.byref(width), None, ctypes.c_size_t(0))
        return size.value
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            if int((folder / "level").read_text()) == level and "Instruction" not in (folder / "type").read_text():
                return int((folder / "size").read_text().strip().removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return 0
