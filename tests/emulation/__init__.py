"""Runs generated CUDA C on the CPU, through g++ and the header in this folder."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CHECKS = "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow,bounds"
ENTRY = 'extern "C" void entry(const long long* arguments) { emulated::call(treadle_kernel, arguments); }'
_folder = tempfile.TemporaryDirectory(prefix="treadle-emulation-")


class KernelFault(AssertionError):
    """A kernel did what a GPU forbids."""


def library(source, *options):
    path = Path(tempfile.mkdtemp(dir=_folder.name), "library.so")
    common = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", "-fno-strict-aliasing"]
    command = ["g++", *common, f"-I{HERE}", *options, "-o", path, "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:4000]
    return str(path)


@functools.cache
def _launch():
    threads = ctypes.CDLL(library('#include "threads.cpp"', "-O1", "-fcf-protection=none"), ctypes.RTLD_GLOBAL)
    threads.launch.restype = ctypes.c_char_p
    return threads.launch


@functools.cache
def compiled(source):
    """A function `run(blocks, block_size, shared_bytes, arguments)`. Arguments are host addresses, then variables."""
    launch = _launch()
    # Each kernel has templates of the same names, which must not be shared with another's.
    options = ["-nostdlib", "-fno-exceptions", "-fno-gnu-unique", "-Wl,-Bsymbolic", CHECKS]
    entry = ctypes.CDLL(library(f'#include "cuda_on_cpu.h"\n{source}\n{ENTRY}', *options)).entry

    def run(blocks, block_size, shared_bytes, arguments):
        if fault := launch(entry, blocks, block_size, shared_bytes, (ctypes.c_int64 * len(arguments))(*arguments)):
            raise KernelFault(fault.decode())

    return run
