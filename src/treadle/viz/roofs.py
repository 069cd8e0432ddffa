"""The roofs of the roofline plot: what Treadle's own matrix product and sum reach on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from treadle.support.counters import counters
from treadle.support.recorder import Profile, recorder
from treadle.support.settings import Context
from treadle.tensor.tensor import Tensor
from treadle.viz.places import Json

PRODUCT_SIDES = (256, 768, 2048, 4096)
SUM_SIDES = (6144, 12288)
"""Matrices of 144 and 576 MiB, which few caches hold."""
LONG_ENOUGH = 1_000_000
"""Nanoseconds. Devices differ a thousandfold, so sizes grow only until a run dwarfs the cost of starting it."""
TRIES, PATIENCE = 6, 200_000_000
"""Each size runs this many times, or until its runs have taken this many nanoseconds."""


def _best_nanoseconds(compute: Callable[[Tensor], Tensor], side: int) -> int:
    square, times = Tensor.ones(side, side).contiguous().realize(), list[int]()
    with recorder.recording(profile := Profile()), Context(VIZ=1):
        while len(times) < TRIES and sum(times) < PATIENCE:
            compute(square).realize()
            _, _, nanoseconds = profile.runs[-1].laps.T
            times.append(int(nanoseconds.sum()))
    return max(min(times), 1)


def _rate(compute: Callable[[Tensor], Tensor], sides: Sequence[int], amount: Callable[[int], int]) -> float:
    """The work for each nanosecond, where `amount(side)` is that of one run."""
    for side in sides:
        if (nanoseconds := _best_nanoseconds(compute, side)) >= LONG_ENOUGH:
            break
    return amount(side) / nanoseconds


@functools.cache
def roofs(device: str, threads: int, target: str) -> Json | None:
    """The two roofs, in operations and in bytes for each nanosecond. None if the device has no room to measure them."""
    compiled, peak_bytes = counters.compiled, counters.peak_bytes  # Measuring must not show in the user's counters.
    try:
        with Context(DEV=device, THREADS=threads, TARGET=target, NOOPT=0, BEAM=0, ALLOW_TF32=0, AUTOCAST="off"):
            return {
                "compute": _rate(lambda square: square @ square, PRODUCT_SIDES, lambda side: 2 * side**3),
                "memory": _rate(lambda square: square.sum(1), SUM_SIDES, lambda side: 4 * side**2),
            }
    except MemoryError:
        return None
    finally:
        counters.compiled, counters.peak_bytes = compiled, peak_bytes
