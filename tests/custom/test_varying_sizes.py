"""One custom kernel serves sizes that vary, and is checked for each of them."""

import runpy

import numpy as np
import pytest
from custom.test_custom import EXAMPLES, GLOBAL, LOOP, VECTOR, close, random, softmax, softmax_of

import treadle as td
from treadle import AxisType, Tensor, Variable
from treadle.support.errors import KernelError, OutOfRangeError, ShapeError


@pytest.fixture(params=["CPU", "SIM"])
def device(request):
    with td.Context(DEV=request.param, TARGET="sm_80" if request.param == "SIM" else "host"):
        yield


def serve(function, oracle, *calls, traces=1):
    """Each of `calls` has a shape for each argument. All are in one class, so only a new trace may compile."""
    traced = []
    jitted = td.jit(lambda *arguments: traced.append(None) or function(*arguments), dynamic=True)
    for shapes in calls:
        data, before = [random(*shape) for shape in shapes], (len(traced), td.counters.compiled)
        close(jitted(*map(Tensor, data)), oracle(*data))
        assert len(traced) > before[0] or td.counters.compiled == before[1]
    assert len(traced) == traces


def vectors(*sizes):
    return [[(size,)] for size in sizes]


@td.custom_kernel
def blur(k, x):
    (size,), out = x.shape, k.output(x.shape)
    spare = -size % 8
    i = k.axis((size + spare) // 8) * 8 + k.axis(8, VECTOR)
    padded = x.pad((1, 1 + spare))
    out.pad((0, spare))[i] = padded[i] + padded[i + 1] + padded[i + 2]
    return out


@td.custom_kernel
def running_sum(k, x, scale=1):
    out, total = k.output(x.shape), k.registers()
    total[...] = 0
    for i in k.loop(x.shape[0], name="v0"):
        total += x[i]
        out[i] = total * scale
    return out


@running_sum.gradient
def _(gradient, result, x, scale=1):
    return running_sum(gradient.flip(0), scale=scale).flip(0)


@td.custom_kernel
def transpose(k, x, wide):
    (rows, columns), out, tile = x.shape, k.output(x.shape[::-1]), k.local((4, 4))
    down, across = k.axes(GLOBAL, down=-(-rows // 4), across=-(-columns // 4))
    (i, j), edges = k.axes(wide, i=4, j=4), ((0, -rows % 4), (0, -columns % 4))
    tile[i, j] = x.pad(*edges)[down * 4 + i, across * 4 + j]
    out.pad(*edges[::-1])[across * 4 + i, down * 4 + j] = tile[j, i]
    return out


def as_kernel(body, shape=lambda x: x.shape):
    @td.custom_kernel
    def kernel(k, x):
        body(k, x, out := k.output(shape(x)))
        return out

    return kernel


def test_extents_tiles_and_pads_follow_the_sizes(device):
    wide = LOOP if Tensor(0).device == "CPU" else AxisType.LOCAL
    matrices = [[shape] for shape in [(3, 5), (16, 2), (8, 8), (7, 13)]]
    serve(lambda x: softmax(x, LOOP), softmax_of, *matrices)
    serve(lambda x: transpose(x, wide), np.transpose, *matrices)
    serve(blur, lambda x: np.convolve(x, np.ones(3), "same"), *vectors(19, 24, 17, 41))


def test_each_class_of_sizes_is_right():
    jitted = td.jit(lambda x: softmax(x, LOOP), dynamic=True)
    for shape in [(1, 1), (1, 9), (17, 1031), (2, 20_000)]:
        close(jitted(Tensor(x := random(*shape))), softmax_of(x))


VIEWS = {
    "slices": (lambda x: x[1:, ::-1][:, :-1], lambda x: x[1:, ::-1][:, :-1]),
    "sizes as indices": (lambda x: x[x.shape[0] // 2, -1:] + x[-1, 1 - x.shape[1]], None),
    "reshape": (lambda x: x.permute(1, 0).reshape(-1), lambda x: x.T.reshape(-1)),
    "expand": (lambda x: x[0].expand(x.shape[0] + 1, x.shape[1]), lambda x: np.r_[x, x[:1]] * 0 + x[0]),
    "strided": (lambda x: x.strided(x.shape[:1], (x.shape[1],), x.shape[1] - 1), lambda x: x[:, -1]),
    "pad": (lambda x: x.pad((x.shape[1], 0), None), lambda x: np.pad(x, ((x.shape[1], 0), (0, 0)))),
    "sizes as values": (lambda x: x.shape[0] * x / x.shape[1], None),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_take_sizes(name):
    view, oracle = VIEWS[name]
    kernel = as_kernel(lambda k, x, out: out.__setitem__(..., view(x)), lambda x: view(x).shape)
    serve(kernel, oracle or view, [(4, 6)], [(5, 3)], [(7, 7)])


def test_the_examples_serve_new_sizes():
    packed, tiled = (runpy.run_path(str(EXAMPLES / f"{name}_gemm.py"))["gemm"] for name in ("packed", "tiled"))
    serve(packed, np.matmul, [(19, 20), (20, 192)], [(30, 20), (20, 256)])
    with td.Context(DEV="SIM", TARGET="sm_80"):
        small = {"repeat": 1, "threads": 2, "depth": 2}
        serve(lambda a, b: tiled(a, b, **small), np.matmul, [(8, 4), (4, 12)], [(12, 6), (6, 8)])


def test_python_that_needs_the_number_gets_it():
    def unrolled(k, x, out):
        for i in range(x.shape[0]):
            out[i] = x[i] * i

    def staged(k, x, out):
        held = k.local(x.shape)
        held[:] = x * k.value(2)
        out[:] = held[::-1]

    def padded(k, x, out):
        i, j = k.axes(i=2, j=x.shape[0])
        out.pad((0, x.shape[0] - 1))[i * x.shape[0] + j] = x[j]

    calls = vectors(3, 4, 3)
    serve(as_kernel(unrolled), lambda x: x * np.arange(len(x)), *calls, traces=2)
    serve(as_kernel(staged), lambda x: 2 * x[::-1], *calls, traces=2)
    serve(as_kernel(padded, lambda x: x.shape[0] + 1), lambda x: np.r_[x, x[0]], *calls, traces=2)


def test_gradients_and_vmap_take_sizes_as_arguments():
    gradient = td.grad(lambda x: running_sum(x, scale=x.shape[0]).square().sum())
    serve(gradient, lambda x: 2 * len(x) ** 2 * x.cumsum()[::-1].cumsum()[::-1], *vectors(3, 4, 5))
    serve(td.vmap(running_sum), lambda x: x.cumsum(1), [(3, 5)], [(4, 2)], [(7, 7)])
    jitted = td.jit(lambda x: running_sum(x, x.shape[0]), dynamic=True)
    for size in (3, 4):
        x = Tensor(random(size), requires_grad=True)
        jitted(x).sum().backward()
        close(x.grad, size * np.arange(size, 0, -1))


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("bound", [16, None])
def test_variables_compile_once(bound, is_jitted):
    def function(x, n):
        return running_sum(x[:n], scale=n)

    function, x, counts = td.jit(function) if is_jitted else function, random(16), []
    for size in (5, 2, 16):
        found = function(Tensor(x), Variable("n", 1, bound).bind(size))
        np.testing.assert_allclose(found.numpy(), size * x[:size].cumsum(), 1e-4, 1e-5)
        counts.append(td.counters.compiled)
    assert len(set(counts)) == 1


def test_elements_that_only_some_sizes_leave_out_are_zero():
    def body(k, x, out):
        out[: x.shape[0]] = x

    jitted = td.jit(lambda x, n: as_kernel(body, lambda x: 8)(x[:n]))
    for size in (8, 3):
        close(jitted(Tensor(x := random(8)), Variable("n", 1, 8).bind(size)), np.r_[x[:size], np.zeros(8 - size)])


# Each is right for an `x` of 4 elements, and wrong for one of 5. `i` is an axis over those, and `s` is a local buffer.
REFUSALS = [
    ("out[i * 2] = x[i]", OutOfRangeError, "runs from 0 to 8"),
    ("out[0] = x[n - 1] + x[2 * n - 5]", OutOfRangeError, "runs from 5 to 5"),
    ("out[i % 4] = x[i]", KernelError, "different values of i write"),
    ("out[i] = x[i]; out[i] += out[7 - i]", KernelError, "one value of i reads"),
    ("s[:4] = 1; out[i] = s[i]", KernelError, "element 4 of local0"),
    ("s[: 12 - n] = 1; out[:] = s", KernelError, "element 7 of local0"),
    ("out[k.axis(5 - n)] = 1", KernelError, "extent of 1 or more"),
    ("out[0] = x.reshape(2, -1)[0, 0]", ShapeError, "same number of elements"),
    ("out[0] = x.pad((0, 4 - n))[0]", ShapeError, "0 or more"),
    ("out[0] = x.strided((2,), (2 * n - 5,))[0]", OutOfRangeError, "element 5 of 5"),
]


@pytest.mark.parametrize(("code", "error", "reason"), REFUSALS, ids=[code for code, _, _ in REFUSALS])
def test_every_new_size_is_checked(code, error, reason):
    def body(k, x, out):
        exec(code, {"k": k, "x": x, "out": out, "n": x.shape[0], "i": k.axis(x.shape[0], name="i"), "s": k.local(8)})

    kernel, n = as_kernel(body, lambda x: 8), Variable("n", 1, 8)
    dynamic, bounded = td.jit(kernel, dynamic=True), td.jit(lambda n: kernel(x[:n]))
    with td.Context(DEV="SIM"):
        x = Tensor(random(8)).realize()
        for call in (
            lambda size: dynamic(x[:size]),
            lambda size: bounded(n.bind(size)),
            lambda size: kernel(x[: n.bind(size)]),
            lambda size: td.loop(size - 3, lambda i: kernel(x[: i + 4]))[-1],
        ):
            close(call(4), kernel(x[:4]).numpy())
            with pytest.raises(error, match=reason):
                call(5)


def test_a_size_that_cannot_be_read_or_that_follows_an_axis_is_refused():
    x, n = Tensor(random(8)), Variable("n", 1, 8).bind(4)
    with pytest.raises(KernelError, match=r"local\(\) needs constant sizes"):
        td.jit(lambda n: as_kernel(lambda k, x, out: k.local(x.shape))(x[:n]))(n)
    with pytest.raises(KernelError, match="do not depend on an axis"):
        as_kernel(lambda k, x, out: k.axis(k.axis(4) + 1))(x)
