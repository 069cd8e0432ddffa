"""Fourier transforms."""

import math

from benchmarks.kernels import Kernel
from benchmarks.work import Row, flops

SIGNALS = 256


def real_transform(length: int) -> Kernel:
    """Its operations are counted by the usual convention, 2.5 n log2 n for a real signal, whatever the method."""
    operations = round(SIGNALS * 2.5 * length * math.log2(length))
    return Kernel(f"{SIGNALS} rows of {length}", [(SIGNALS, length)], lambda ops, x: ops.rfft(x), flops(operations))


SPECTRA_ROWS = [
    Row("rfft", "256 rows of 4,096, and of 1,000", [real_transform(4096), real_transform(1000)], 0.7, ("torch",))
]
