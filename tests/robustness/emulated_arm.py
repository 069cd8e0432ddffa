"""Runs kernels as aarch64 code under qemu-user, on the real thread pool.

It takes the simulator's place, so tensors on SIM with TARGET=neon use it. Each launch is a process that maps one file,
at a fixed address, with the table of calls and the buffers in it.
"""

import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np

from treadle.backends.llvm import pool
from treadle.backends.llvm.compiler import compile_object
from treadle.backends.llvm.render import SYMBOL, render
from treadle.support.memory import aligned
from treadle.targets.target import target_for

LINKER, EMULATOR, SYSTEM = "aarch64-linux-gnu-ld", "qemu-aarch64", Path("/usr/aarch64-linux-gnu")
INSTALL = "apt-get install qemu-user binutils-aarch64-linux-gnu libc6-dev-arm64-cross"
THREADS = 3
TARGET = target_for("neon", THREADS)
BASE, SLOTS = 1 << 40, 1 << 16
"""Where the file is mapped, and the offset of the slots in it. The table comes first."""
MAIN = f"""
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i64 @lseek(i32, i64, i32)
declare i64 @run(ptr, ptr)
declare i64 @{SYMBOL}(ptr, i64, i64, ptr)
define i32 @main() {{
  %size = call i64 @lseek(i32 0, i64 0, i32 2)
  ; Standard input, to read and write, shared and fixed.
  %table = call ptr @mmap(ptr inttoptr (i64 {BASE} to ptr), i64 %size, i32 3, i32 17, i32 0, i64 0)
  %kernel.at = getelementptr i8, ptr %table, i64 {pool._HEADER_BYTES + 8}
  store ptr @{SYMBOL}, ptr %kernel.at
  %slots = getelementptr i8, ptr %table, i64 {SLOTS}
  %outcome = call i64 @run(ptr %table, ptr %slots)
  %stop.at = getelementptr i8, ptr %table, i64 %outcome
  %stop = load i64, ptr %stop.at
  %has_failed = icmp ne i64 %stop, {pool._STOP}
  %status = zext i1 %has_failed to i32
  ret i32 %status
}}
"""


def is_installed():
    return all(map(shutil.which, (LINKER, EMULATOR))) and (SYSTEM / "lib/crt1.o").exists()


class Emulator:
    def __init__(self, folder, target=TARGET, processor="cortex-a53"):
        self.folder, self.target, self.processor, self.launches = folder, target, processor, 0
        self._common = [self._object("main", MAIN), self._object("pool", pool.runner_source(self.target))]
        self._linked = functools.cache(self._link)

    def _object(self, name, source):
        path = self.folder / f"{name}.o"
        path.write_bytes(compile_object(source, self.target))
        return path

    def _link(self, source):
        program, libraries = self.folder / f"program{self.launches}", SYSTEM / "lib"
        objects = [*(libraries / f"crt{part}.o" for part in "1in"), *self._common, self._object("kernel", source)]
        shared = [libraries / name for name in ("libm.so.6", "libc.so.6", "ld-linux-aarch64.so.1")]
        command = [LINKER, "-o", program, "-dynamic-linker", "/lib/ld-linux-aarch64.so.1", *objects, *shared]
        subprocess.run(command, check=True)
        return program

    def __call__(self, nest, arrays, values):
        count = len(arrays) + len(values)
        sizes = [8 * (count + pool._STATE_WORDS), 8 * THREADS, pool.POOL_BYTES, *[nest.scratch_bytes] * THREADS]
        sizes += [array.nbytes for array in arrays]
        starts = SLOTS + np.cumsum([0, *(2 * aligned(size) for size in sizes)])
        _, scratches, state, *rest = (BASE + starts[:-1]).tolist()
        # Buffers that are one in memory, as in a write in place, stay one.
        places = {}
        for array, address in sorted(zip(arrays, rest[THREADS:]), key=lambda pair: pair[0].nbytes):
            places[array.ctypes.data] = address
        addresses = [places[array.ctypes.data] for array in arrays]
        table = [state, THREADS, scratches, count, count, 0, pool._THREADED_CALL, 0, -1, count]
        table += [*(number for slot in range(count) for number in (slot, 0)), pool._STOP]
        frame = [*addresses, *values, pool._HEADER_BYTES, 0, rest[0]]
        words = {BASE: table, BASE + SLOTS: frame, scratches: rest[:THREADS]}

        path = self.folder / "memory"
        memory = np.memmap(path, np.uint8, "w+", shape=starts[-1])
        for address, data in [*((at, np.array(each, np.int64)) for at, each in words.items()), *zip(addresses, arrays)]:
            memory[address - BASE :][: data.nbytes] = data.view(np.uint8)
        with path.open("r+b") as file:
            command = [EMULATOR, "-cpu", self.processor, "-L", SYSTEM, self._linked(render(nest, self.target))]
            subprocess.run(command, stdin=file, check=True, timeout=300)
        self.launches += 1
        for address, array in zip(addresses, arrays):
            if array.flags.writeable:
                array.view(np.uint8)[:] = memory[address - BASE :][: array.nbytes]
