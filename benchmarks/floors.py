"""The least time that a case could take: its operations at the cores' peak, or its bytes as fast as they are read."""

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.work import CORES, Amount

CHAINS = 12
"""Independent multiply-adds: more than their latency times their ports, and fewer than there are registers."""
STEPS = 1 << 20
ROW = 4096


def _best_seconds(run: Callable[[], object], seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def peak_operations() -> float:
    """In a second, from a loop of nothing but multiply-adds on every core."""
    from treadle.backends.llvm.compiler import compile_object, load
    from treadle.targets.target import target_for

    target = target_for("host", CORES)
    vector = f"<{target.vector_bytes // 4} x float>"
    lines = ["define void @spin(ptr %data) {", "entry:", f"%x = load {vector}, ptr %data, align 4", "br label %loop"]
    lines += ["loop:", "%step = phi i64 [0, %entry], [%next, %loop]"]
    lines += [f"%s{n} = phi {vector} [splat (float {n}.0), %entry], [%t{n}, %loop]" for n in range(CHAINS)]
    lines += [f"%t{n} = call {vector} @llvm.fmuladd({vector} %x, {vector} %x, {vector} %s{n})" for n in range(CHAINS)]
    lines += [
        "%next = add i64 %step, 1",
        f"%more = icmp ult i64 %next, {STEPS}",
        "br i1 %more, label %loop, label %end",
    ]
    lines += ["end:", *(f"store volatile {vector} %t{n}, ptr %data, align 4" for n in range(CHAINS)), "ret void", "}"]
    code = load(compile_object("\n".join(lines), target), "spin")
    spin = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(code.address)
    runs = [functools.partial(spin, ctypes.create_string_buffer(64)) for _ in range(CORES)]
    with ThreadPoolExecutor(CORES) as pool:
        rates = [STEPS / seconds for seconds in pool.map(_best_seconds, runs, [3] * CORES)]
    return sum(rates) * CHAINS * 2 * (target.vector_bytes // 4)


@functools.cache
def read_seconds(nbytes: int) -> float:
    """For this many bytes, since the rate depends on which cache holds them."""
    import treadle as td

    rows, ones = (td.Tensor(np.ones(shape, np.float32), "CPU") for shape in [(nbytes // 4 // ROW, ROW), ROW])
    read = functools.partial(td.jit(td.Tensor.matmul), rows, ones)
    read()
    return _best_seconds(read, 0.5)


def floor_seconds(amount: Amount | None) -> float:
    """0 where nothing is known."""
    if amount is None:
        return 0
    reading = amount.passes * read_seconds(amount.nbytes) if amount.nbytes else 0
    return max(reading, amount.operations and amount.operations / peak_operations())
