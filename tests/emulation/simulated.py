"""Puts the generated CUDA C in the simulator's place, so that DEV=SIM with an NVIDIA target runs it."""

import contextlib
import functools
import math
from unittest import mock

import treadle as td
from emulation import compiled
from treadle.backends.gpu.dialects import CUDA
from treadle.backends.gpu.render import render
from treadle.kernel.target import GPUS
from treadle.runtime import kernels

MOST_BLOCKS = 3
"""Few, so that blocks go on to further tasks."""


@functools.cache
def source_of(nest):
    return render(nest, GPUS["sm_80"], CUDA)


@contextlib.contextmanager
def emulated(edit=lambda source: source, **settings):
    """Gives a list that gains the source of each kernel that runs."""
    sources = []

    def launch(nest, arrays, values):
        sources.append(edit(source_of(nest)))
        blocks = min(math.prod(axis.size for axis in nest.threads), MOST_BLOCKS)
        arguments = [*(array.ctypes.data for array in arrays), *values]
        compiled(sources[-1])(blocks, nest.block_size, nest.scratch_bytes, arguments)

    with mock.patch.object(kernels, "simulate", launch), td.Context(DEV="SIM", TARGET="sm_80", **settings):
        yield sources
