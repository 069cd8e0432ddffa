"""Run-time sizes: a class of them compiles once, memory follows the actual size, and too large a one is refused."""

import numpy as np
import pytest

import treadle as td
from treadle import Context, ShapeError, Tensor, Variable
from treadle.runtime.versions import class_of
from treadle.support import memory

rng = np.random.default_rng(0)


def random(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


CASES = {
    "product": (lambda a, b: a @ b, np.matmul, lambda n, m, k: [(n, k), (k, m)]),
    "transpose": (lambda a, b: a.T + b, lambda a, b: a.T + b, lambda n, m, k: [(n, m), (m, n)]),
    "softmax": (lambda x: x.softmax(-1), softmax, lambda n, m, k: [(n, m)]),
    "column sums": (lambda x: (x * x).sum(0), lambda x: (x * x).sum(0), lambda n, m, k: [(n, m)]),
    "joined": (
        lambda a, b: a.cat(b, dim=1)[:, 1:].flip(1),
        lambda a, b: np.concatenate([a, b], 1)[:, :0:-1],
        lambda n, m, k: [(n, m), (n, k)],
    ),
    "merged and parted": (
        lambda x: x.transpose(0, 1).flatten().exp().reshape(x.shape[0], -1).sum(1),
        lambda x: np.exp(x.T).reshape(x.shape[0], -1).sum(1),
        lambda n, m, k: [(n, m)],
    ),
    "attention": (
        lambda q, k: (q @ k.T).softmax(-1) @ k,
        lambda q, k: softmax(q @ k.T) @ k,
        lambda n, m, k: [(n, k), (m, k)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_class_of_sizes_compiles_once(name):
    ours, theirs, shapes = CASES[name]
    f = td.jit(ours, dynamic=True)
    for number, sizes in enumerate([(40, 50, 33), (17, 64, 61), (64, 17, 64), (47, 47, 17)]):
        arrays = [random(*shape) / 2 for shape in shapes(*sizes)]
        td.counters.reset()
        np.testing.assert_allclose(f(*map(Tensor, arrays)).numpy(), theirs(*arrays), rtol=1e-4, atol=1e-4)
        assert number == 0 or td.counters.compiled == 0


def test_the_classes_cover_every_size():
    for size in [*range(-2, 1100), 1 << 40]:
        least, most = class_of(size)
        assert least <= size <= most and class_of(least) == class_of(most) == (least, most)


def test_merged_axes_are_one_loop_with_no_division():
    n, m = Variable("n", 2, 9).bind(3), Variable("m", 2, 9).bind(5)
    x = Tensor(random(9, 9, 8))[:n, :m].contiguous().realize()
    with Context(NOOPT=1):
        (call,) = td.plan((x.reshape(n * m, 8).relu().reshape(n, m, 8) + x).exp()).calls
        assert len(call.axes) == 1
        (call,) = td.plan(x.transpose(0, 1).reshape(n * m, 8).exp()).calls
        assert len(call.axes) == 3 and "//" not in str(call)


def test_memory_follows_the_actual_size(monkeypatch):
    monkeypatch.setattr(
        memory, "MOST_SPARE", 1
    )  # Otherwise a temporary may take a larger block that another test freed.
    rows, columns = (Variable(name, 1, 131_072).bind(256) for name in ("rows", "columns"))
    a, b = Tensor.arange(rows).float(), Tensor.arange(columns).float()
    before = td.counters.live_bytes
    td.counters.reset()
    table = (a[:, None] * b).contiguous()
    np.testing.assert_array_equal((table + table.T[:rows, :columns]).numpy(), 2 * np.outer(range(256), range(256)))
    assert td.counters.peak_bytes - before < 3 * 256 * 256 * 4


def test_a_loop_takes_memory_for_its_own_trips():
    x = random(40, 300)

    @td.jit(dynamic=True)
    def f(x):
        return td.loop(x.shape[0], lambda i: (x[: i + 1] * 2).contiguous().cumsum(0)[i])

    given = Tensor(x)
    before = td.counters.live_bytes
    td.counters.reset()
    np.testing.assert_allclose(f(given).numpy(), 2 * x.cumsum(0), rtol=1e-4, atol=1e-4)
    assert td.counters.peak_bytes - before < 6 * x.nbytes


def test_captured_weights_are_packed_once_for_every_size_and_trace():
    w = random(256, 256)
    weight = Tensor(w)
    f = td.jit(lambda x: x @ weight, dynamic=True)
    before = td.counters.live_bytes
    for shape in [(1, 20, 256), (1, 200, 256), (3, 20, 256)]:
        x = random(*shape)
        np.testing.assert_allclose(f(Tensor(x)).numpy(), x @ w, rtol=1e-3, atol=1e-3)
    assert td.counters.live_bytes - before == w.nbytes
    weight.assign(-weight).realize()
    for shape in [(1, 21, 256), (2, 21, 256)]:
        x = random(*shape)
        np.testing.assert_allclose(f(Tensor(x)).numpy(), x @ -w, rtol=1e-3, atol=1e-3)


def test_a_size_that_overflows_is_refused():
    size = Variable("size", 0)
    cube = td.jit(lambda n: (Tensor.arange(n).float() * Tensor.ones(n, n, 1)).sum())
    with pytest.raises(ShapeError, match="more elements than an index can count"):
        cube(size.bind(1 << 22))
    with pytest.raises(ShapeError, match="more elements than an index can count"):
        (Tensor.arange(1 << 22).float() * Tensor.ones(1 << 22, 1 << 22, 1)).sum().item()
    with pytest.raises(MemoryError, match="cannot allocate"):
        td.jit(lambda n: Tensor.arange(n).float() * Tensor.ones(n, 1))(size.bind(1 << 27))
    assert cube(size.bind(3)).item() == 27
