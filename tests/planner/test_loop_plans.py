"""What a loop costs: kernels, work in each iteration, and memory."""

import math

import numpy as np
import pytest

import treadle as td
from treadle import Context, Tensor


@pytest.fixture(autouse=True)
def on_the_cpu():
    with Context(DEV="CPU"):
        yield


def data(*shape):
    return Tensor(np.zeros(shape, np.float32))


def loops(plan):
    return [call for call in plan.calls if call.kind == "loop"]


def kernels(plan):
    return [each for call in plan.calls for each in (kernels(call) if call.kind == "loop" else [call])]


def widest(loop):
    return max(math.prod(axis.extent for axis in kernel.axes) for kernel in kernels(loop))


WRITES = {
    "row": lambda cache, i, x: cache.__setitem__((0, i), x),
    "in two steps": lambda cache, i, x: cache[1].__setitem__(i, x),
    "added": lambda cache, i, x: cache[0, i].__iadd__(x),
    "from the row before": lambda cache, i, x: cache.__setitem__((0, i + 1), cache[0, i].flip(0) + x),
    "reshaped": lambda cache, i, x: cache.reshape(-1, 8).__setitem__(i, x),
    "transposed": lambda cache, i, x: cache.permute(2, 0, 1).__setitem__((slice(None), 0, i), x),
    "tensor index": lambda cache, i, x: cache.reshape(-1, 8).__setitem__(i.clone(), x),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_cache_touches_only_its_slice(write):
    xs = data(500, 8)

    def step(carry, x):
        cache, i = carry
        td.loop(2, lambda j: WRITES[write](cache, j, x))
        return (cache, i), None

    (cache, _), _ = td.scan(step, (data(2, 1000, 8), 0), xs)
    assert widest(*loops(td.plan(cache))) <= 16


@pytest.mark.parametrize(
    "read",
    [lambda t, i: t[i], lambda t, i: t[999 - i] * t[i], lambda t, i: t.T[:, i], lambda t, i: t[i.clone()]],
    ids=["row", "two rows", "transposed", "gathered"],
)
def test_the_gradient_of_a_scanned_input_touches_only_its_row(read):
    xs = data(1000, 8)
    total = td.loop(1000, lambda i: read(xs, i).sin(), reduce="sum")
    assert max(map(widest, loops(td.plan(*total.sum().gradient(xs))))) <= 16


def test_so_does_it_in_the_inner_loops_of_a_checkpointed_scan():
    xs = data(10_000, 8)
    carry, _ = td.scan(lambda c, x: ((c * x).sin(), None), data(8), xs, checkpoint=True)
    assert max(map(widest, loops(td.plan(*carry.sum().gradient(xs))))) <= 100 * 8


def test_invariant_work_is_hoisted():
    w, xs = data(64, 64), data(10, 64)
    plan = td.plan(td.loop(10, lambda i: xs[i] * (w @ w).sum(0)))
    assert widest(*loops(plan)) <= 64 < widest(plan)


@pytest.mark.parametrize("depth", [1, 2])
def test_weights_are_packed_once_outside_every_loop(depth):
    w = data(128, 128)

    def repeated(x, depth):
        return td.scan(lambda c, _: (repeated(c, depth - 1), None), x, length=5)[0] if depth else (x @ w).tanh()

    plan = td.plan(repeated(data(8, 128), depth))
    sizes = [math.prod(axis.extent for axis in kernel.axes) for kernel in kernels(plan)]
    assert sizes.count(128 * 128) == 1
    assert sizes.index(128 * 128) < plan.calls.index(*loops(plan))


def recurrence(length, checkpoint=False):
    w = data(256)
    carry, _ = td.scan(lambda c, _: ((c * w).sin(), None), data(256), length=length, checkpoint=checkpoint)
    return carry, *carry.sum().gradient(w)


def test_a_value_and_its_gradient_share_the_forward_loop():
    assert len(loops(td.plan(*recurrence(20)))) == 2


def test_checkpointing_takes_the_square_root_of_the_memory():
    rows = []
    for checkpoint in (True, False):
        results = recurrence(10_000, checkpoint)
        td.counters.reset()
        before = td.counters.peak_bytes
        Tensor.realize(*results)
        rows.append((td.counters.peak_bytes - before) / (256 * 4))
    assert rows[0] <= 220
    assert rows[1] >= 10_000


def test_temporaries_take_one_iteration_s_memory():
    t = data(256)
    short, long = (td.plan(td.loop(n, lambda i: (t + i).cumsum(0).flip(0), reduce="max")) for n in (10, 10_000))
    assert short.scratch_bytes == long.scratch_bytes


def test_a_longer_loop_compiles_no_more_kernels():
    counts = []
    for length, size in ((10, 37), (100_000, 41)):
        td.counters.reset()
        total, _ = td.scan(lambda c, _: (c + 1, None), data(size), length=length)
        assert total.tolist() == [length] * size
        counts.append(td.counters.compiled)
    assert counts[0] == counts[1] > 0


def test_a_scanned_transformer_has_the_kernels_of_one_layer():
    def layer(x, weights):
        q, k, v = (x.layernorm() @ weights[each] for each in range(3))
        x = x + (q @ k.T).softmax(-1) @ v
        return x + (x @ weights[3]).gelu() @ weights[4], None

    shallow, deep = (td.plan(td.scan(layer, data(8, 16), data(depth, 5, 16, 16))[0]) for depth in (2, 24))
    assert [(each.name, each.axes) for each in kernels(shallow)] == [(each.name, each.axes) for each in kernels(deep)]
