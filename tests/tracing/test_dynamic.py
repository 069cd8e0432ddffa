"""`jit(dynamic=True)`: one trace for many sizes, and another only where Python would have gone another way."""

import gc
import math
import pickle

import numpy as np
import pytest

import treadle as td
from treadle import ShapeError, Tensor, TraceError, Variable

rng = np.random.default_rng(0)


def random(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def counted(function, **options):
    """The jitted function, and a list that grows with each trace."""
    traces = []

    def traced(*arguments):
        traces.append(None)
        return function(*arguments)

    return td.jit(traced, **options), traces


def close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-5)


def test_one_trace_serves_every_size():
    w = random(12, 8)
    weight = Tensor(w)
    f, traces = counted(lambda x: (x @ weight).relu().sum(1) / x.shape[1], dynamic=True)
    for batch, length in [(3, 3), (2, 7), (13, 2), (5, 16)]:
        x = random(batch, length, 12)
        close(f(Tensor(x)), np.maximum(x @ w, 0).sum(1) / length)
    assert len(traces) == 1


def test_sizes_take_part_in_arithmetic_slices_and_shapes():
    def f(x):
        n = x.shape[0]
        return x[: n // 2] + Tensor.arange(n // 2), x.reshape(1, n).expand(n + 1, n), 2 * n - 1

    jitted, traces = counted(f, dynamic=True)
    for n in (9, 4, 14):
        x = random(n)
        half, square, number = jitted(Tensor(x))
        close(half, x[: n // 2] + np.arange(n // 2, dtype=np.float32))
        close(square, np.broadcast_to(x, (n + 1, n)))
        assert type(number) is int and number == 2 * n - 1
    assert len(traces) == 1


READERS = {
    "comparison": (lambda n: 1 if n > 5 else 2, 2),
    "equality": (lambda n: 1 if n == 6 else 2, 2),
    "fraction": (lambda n: 1 if 4.5 < n <= 7.0 else 2, 2),
    "shift": (lambda n: (n >> 1) + (n << 2), 1),
    "parity": (lambda n: 1 if n % 2 else 2, 2),
    "minimum": (lambda n: min(n, 6), 2),
    "quotient": (lambda n: int(n // 6), 2),
    "range": (lambda n: sum(range(n)), 4),
    "float": (lambda n: 1 / math.sqrt(n), 4),
    "key": (lambda n: {6: 10}.get(n, 20), 4),
    "text": (lambda n: len(f"{n}") + len(str(n * 20)), 4),
    "numpy": (lambda n: float(np.sqrt(n) + np.ones(n).sum()), 4),
    "numpy integer": (lambda n: np.int64(3) * n, 1),
}


@pytest.mark.parametrize("name", READERS)
def test_python_that_reads_a_size_stays_right(name):
    read, count = READERS[name]
    f, traces = counted(lambda x: x * read(x.shape[0]), dynamic=True)
    for n in (6, 3, 7, 4, 6, 3):
        x = random(n)
        close(f(Tensor(x)), x * np.float32(read(n)))
    assert len(traces) == count


def test_sizes_that_were_equal_may_differ_and_those_that_do_not_fit_raise():
    outer, traces = counted(lambda a, b: a[:, None] * b, dynamic=True)
    add = td.jit(dynamic=True)(lambda a, b: a[1:] + b)
    for n, m in [(4, 4), (3, 5)]:
        a, b = random(n), random(m)
        close(outer(Tensor(a), Tensor(b)), a[:, None] * b)
    assert len(traces) == 1
    for n, m in [(5, 4), (2, 6), (4, 1), (3, 2)]:
        a, b = random(n), random(m)
        close(add(Tensor(a), Tensor(b)), a[1:] + b)
    with pytest.raises(ShapeError, match=r"got \(4,\) and \(7,\)"):
        add(Tensor(random(5)), Tensor(random(7)))


def test_a_size_that_divides_is_split():
    f, traces = counted(lambda x: x.reshape(-1, 4).sum(1), dynamic=True)
    for n in (8, 12, 4):
        x = random(n)
        close(f(Tensor(x)), x.reshape(-1, 4).sum(1))
    assert len(traces) == 1
    with pytest.raises(ShapeError):
        f(Tensor(random(10)))


def test_gradients_inside_and_through():
    w = Tensor(random(3), requires_grad=True)

    @td.jit(dynamic=True)
    def inside(x):
        (x * x * w).sum().backward()

    through = td.jit(lambda x: (x * x * w).sum(0), dynamic=True)
    for n in (4, 7):
        for run in (inside, lambda x: through(x).sum().backward()):
            x, w.grad = Tensor(values := random(n, 3), requires_grad=True), None
            run(x)
            run(x)
            close(w.grad, 2 * (values * values).sum(0))
            close(x.grad, 4 * values * w.numpy())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_size_from_data_is_found_on_each_call(dynamic):
    total = Tensor.zeros(()).realize()

    def f(x):
        doubled = x * 2
        count = (doubled > 0).sum().as_size()
        head = doubled[:count]
        total.assign(total + head.sum())
        return head, Tensor.arange((head > 0).sum().as_size()), "many" if count > 3 else "few"

    jitted, traces = counted(f, dynamic=dynamic)
    expected = 0
    for positives in (2, 5, 0, 6, 1, 3):
        x = rng.permutation(np.abs(random(6)) * np.where(np.arange(6) < positives, 1, -1).astype(np.float32))
        head, steps, word = jitted(Tensor(x))
        close(head, 2 * x[:positives])
        assert steps.tolist() == list(range((x[:positives] > 0).sum()))
        assert word == ("many" if positives > 3 else "few")
        expected += 2 * x[:positives].sum()
    assert total.item() == pytest.approx(expected, abs=1e-4)
    assert len(traces) == 2


def test_a_size_from_data_may_be_any_int64():
    f = td.jit(lambda n: n.as_size() - 1)
    numbers = [2**63 - 1, 5, -(2**62), 2**62, 2**63 - 1, -3]
    assert [f(Tensor(n, dtype="int64")) for n in numbers] == [n - 1 for n in numbers]


def test_a_gradient_through_a_size_from_data_stops_compiling():
    w = Tensor(values := random(3, 2), requires_grad=True)
    f = td.jit(lambda x: (h := x @ w)[h > 0], dynamic=True)
    for n in range(70, 80):
        td.counters.reset()
        x, w.grad = random(n, 3), None
        x[: n // 2], x[n // 2 :] = np.abs(x[: n // 2]), -np.abs(x[: n - n // 2])
        f(Tensor(x)).sum().backward()
        close(w.grad, x.T @ (x @ values > 0).astype(np.float32))
    assert td.counters.compiled == 0


def test_a_custom_kernel_takes_a_size_of_one_beside_one_that_varies():
    @td.custom_kernel
    def twice(k, x):
        out, i, j = k.output(x.shape), k.axis(x.shape[0]), k.axis(x.shape[1])
        out[i, j] = x[i, j] * 2
        return out

    x = random(1, 3)
    close(td.jit(twice, dynamic=True)(Tensor(x)), 2 * x)


def test_a_variable_is_checked_only_on_the_way_that_the_data_takes():
    f = td.jit(lambda x, at: x[at] if (x > 0).sum().as_size() > 1 else x[0])
    at = Variable("at", 0, 9)
    assert f(Tensor([1, 2, 3]), at.bind(2)).item() == 3
    assert f(Tensor([4, 0, 0]), at.bind(7)).item() == 4
    with pytest.raises(IndexError):
        f(Tensor([1, 2, 3]), at.bind(7))


def test_a_variable_needs_no_bound():
    length = Variable("length", 0)
    f, traces = counted(lambda n: Tensor.arange(n).float().sum())
    for n in (5, 0, 1, 3000):
        assert f(length.bind(n)).item() == n * (n - 1) / 2
    assert len(traces) == 1
    assert Tensor.arange(length.bind(4)).dtype is td.dtypes.int32


def test_a_size_that_escapes_has_no_value():
    kept = []
    td.jit(lambda x: kept.append(x.shape[0]), dynamic=True)(Tensor.ones(3))
    with pytest.raises(TraceError, match="escaped"):
        int(kept[0])


def test_a_function_that_is_traced_for_each_size_says_why():
    f = td.jit(lambda x: len(x), dynamic=True)
    with pytest.warns(UserWarning, match="needs a size as a number"):
        assert [f(Tensor.ones(n)) for n in range(2, 12)] == list(range(2, 12))


def test_a_copy_is_dynamic_and_a_dropped_function_frees_what_it_assumed():
    f = pickle.loads(pickle.dumps(td.jit(Tensor.exp, dynamic=True)))
    for n in (2, 3):
        f(Tensor.ones(n))
    (traces,) = f._traces.values()
    reference = traces.replays[0].bind.__wrapped__.__self__._parts[0].defined.popitem()[0].owner
    del f, traces
    gc.collect()
    assert reference() is None
