"""The roofs of the roofline plot: what Treadle's own matrix product and sum reach on a device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from treadle.runtime.devices import is_on_host
from treadle.support.counters import counters
from treadle.support.recorder import Session, recorder
from treadle.support.settings import Context
from treadle.tensor.tensor import Tensor
from treadle.viz.places import Json

CPU_SIZES, GPU_SIZES = (768, 6144), (4096, 12288)
"""The sides of a product that keeps the processor busy, and of a matrix (144 and 576 MiB) that few caches hold."""
TRIES = 6


def _best_nanoseconds(compute: Callable[[], Tensor]) -> int:
    with recorder.recording(session := Session()), Context(VIZ=1):
        for _ in range(TRIES):
            compute().realize()
    return min(int(run.laps[:, 2].sum()) for run in session.runs)


@functools.cache
def roofs(device: str, threads: int, target: str) -> Json | None:
    """In operations and bytes for each nanosecond. None if the device has no room to measure them."""
    (side, wide), before = CPU_SIZES if is_on_host(device) else GPU_SIZES, dataclasses.asdict(counters)
    try:
        with Context(DEV=device, THREADS=threads, TARGET=target, NOOPT=0, BEAM=0, ALLOW_TF32=0):
            square, large = (Tensor.ones(size, size).contiguous().realize() for size in (side, wide))
            return {
                "compute": 2 * side**3 / _best_nanoseconds(lambda: square @ square),
                "memory": 4 * wide**2 / _best_nanoseconds(lambda: large.sum(1)),
            }
    except MemoryError:
        return None
    finally:
        counters.compiled, counters.peak_bytes = before["compiled"], before["peak_bytes"]
