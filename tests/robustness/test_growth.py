"""Memory stays flat or bounded, and compiling takes linear work. `make test-growth` runs these at full size."""

import cProfile
import ctypes
import gc
import os
import sys
import time
import tracemalloc

import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor, nn
from treadle.backends.llvm import compiler as llvm
from treadle.lazy.history import history
from treadle.support.memory import Memory
from treadle.targets.target import target_for

IS_LONG = bool(os.environ.get("GROWTH_LONG"))
NEEDS_GLIBC = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc what is allocated")


class HeapReport(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def heap_bytes():
    """What malloc has handed out. Unlike the resident size, it does not hide a leak in pages that were freed before."""
    gc.collect()
    Memory._pool.blocks.clear()  # Freed tensors rise to a bound of their own, and then fall.
    Memory._pool.nbytes = 0
    sys._clear_type_cache()  # It holds the last few thousand attribute names, and NumPy makes some anew on each call.
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapReport
    report = mallinfo()
    return report.field4 + report.field7


@pytest.fixture(autouse=True)
def as_users_run():
    with td.Context(VERIFY=0):
        yield


@NEEDS_GLIBC
@pytest.mark.parametrize("is_jitted", [True, False])
@pytest.mark.long
def test_memory_is_flat_in_training(is_jitted):
    layers = [nn.Linear(8, 16), nn.Linear(16, 1)]
    optimiser = (nn.optim.Adam if IS_LONG else nn.optim.SGD)(nn.state.get_parameters(layers), lr=0.01)

    @Tensor.train()
    def step(x):
        optimiser.zero_grad()
        loss = (layers[1](layers[0](x).relu().dropout(0.1)) - x[:, :1]).square().mean().backward()
        optimiser.step()
        return loss

    run, usage = td.jit(step) if is_jitted else step, []
    steps = 10_000 if IS_LONG else 1000 if is_jitted else 100
    for part in range(4):
        for number in range(steps // 4):
            run(Tensor(normal(32, 8, seed=part * steps + number))).item()
        history._compact()  # It is bounded, but rises and falls by more than a leak would add.
        usage.append((heap_bytes(), sys.getallocatedblocks(), td.counters.live_bytes))
    heap, blocks, live = np.subtract(usage[-1], usage[1])
    print(f"\n{steps:,} steps, jit={is_jitted}: the second half adds {heap:,} bytes and {blocks} Python blocks")
    assert live == 0 and blocks < 300 and heap < 256 << 10


@NEEDS_GLIBC
def test_unloaded_code_leaves_nothing_behind():
    code, usage = llvm.compile_object("define i32 @f() { ret i32 7 }", target_for("host", 1)), []
    survivor = llvm.load(code, "f")
    for _ in range(2):
        for _ in range(4 * llvm.LOADS_PER_LINKER):
            llvm.load(code, "f")
        usage.append(heap_bytes())
    assert usage[1] - usage[0] < 1000 * 4 * llvm.LOADS_PER_LINKER
    assert ctypes.CFUNCTYPE(ctypes.c_int32)(survivor.address)() == 7


@NEEDS_GLIBC
@pytest.mark.skipif(not IS_LONG, reason="the caches of kernels fill only after 4,096 shapes")
def test_memory_is_bounded_over_5000_shapes():
    values, usage = normal(5002), [(heap_bytes(), sys.getallocatedblocks())]
    for size in range(2, 5002):
        assert_same(Tensor(values[:size]) * 2, values[:size] * 2)
        if size % 500 == 1:
            usage.append((heap_bytes(), sys.getallocatedblocks()))
    growth = np.diff(usage, axis=0)
    print(f"\nBytes and Python blocks that each 500 shapes add: {growth.tolist()}")
    assert (growth[-1] < growth[3] / 4).all() and growth[:, 0].sum() < 256 << 20


def deep_model(depth):
    """The gradients of residual blocks of attention and a perceptron."""
    x = Tensor(normal(8, 16))
    weights = [Tensor(normal(16, 16, seed=seed) / 16) for seed in range(3 * depth)]
    for mix, up, down in zip(*(weights[part::3] for part in range(3))):
        keys = x.layernorm() @ mix
        x = x + (keys @ keys.T).softmax(1) @ keys
        x = x + (x @ up).relu() @ down
    return x.square().mean().gradient(*weights)


def joined(method):
    def program(count):
        parts = [Tensor(normal(3, seed=seed)) for seed in range(count)]
        return [getattr(Tensor, method)(*parts) * 2]

    return program


PROGRAMS = {
    "layers": (deep_model, 8),
    "cat": (joined("cat"), 500 if IS_LONG else 20),
    "stack": (joined("stack"), 500 if IS_LONG else 20),
}


@pytest.mark.parametrize("name", PROGRAMS if IS_LONG else ["cat", "stack"])
def test_ten_times_the_program_is_ten_times_the_work(name):
    program, size = PROGRAMS[name]

    def cost(size):
        """Function calls and peak bytes in Python, and the lines of distinct kernels that LLVM gets."""
        outputs = program(size)
        tracemalloc.start()
        with cProfile.Profile() as profile:
            plan = td.plan(*outputs)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        sources = {call._request: call for call in plan.calls}.values()
        lines = sum(call.source.count("\n") for call in sources)
        return sum(entry.callcount for entry in profile.getstats()), peak, lines

    def seconds(size):
        start = time.process_time()
        Tensor.realize(*program(size))
        return round(time.process_time() - start, 2)

    times = [seconds(size), seconds(10 * size)]
    small, large = cost(size + 1), cost(10 * size + 10)
    print(f"\n{name} {size} and {10 * size}: first run {times} s; calls, bytes and lines {small} and {large}")
    assert all(after < 13 * before for before, after in zip(small, large))
    if name != "layers":
        expected = np.stack([normal(3, seed=seed) for seed in range(10 * size)]) * 2
        assert_close(program(10 * size)[0].flatten(), expected.flatten())
