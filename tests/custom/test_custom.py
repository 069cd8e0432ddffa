"""Custom kernels give NumPy's values on the CPU and on a simulated GPU, or are refused."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import treadle as td
from treadle import AxisType, Tensor, dtypes
from treadle.support.errors import DTypeError, GradientError, KernelError, OutOfRangeError, ShapeError

EXAMPLES = Path(__file__).parents[2] / "examples"
GLOBAL, LOCAL, LOOP, UPCAST, VECTOR = (AxisType[name] for name in ("GLOBAL", "LOCAL", "LOOP", "UPCAST", "VECTOR"))


@pytest.fixture
def gpu():
    with td.Context(DEV="SIM", TARGET="sm_80"):
        yield


@pytest.fixture(params=["cpu", "gpu"])
def wide(request):
    """Runs the test on each device, and is the role of the axis that goes across a task there."""
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return LOCAL if request.param == "gpu" else LOOP


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close(found, expected):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-5)


def run(body, x, shape=None):
    """The output of `body(k, x, out)`, which has the shape of `x` unless told."""

    @td.custom_kernel
    def kernel(k, x):
        body(k, x, out := k.output(x.shape if shape is None else shape))
        return out

    return kernel(Tensor(x))


@td.custom_kernel
def softmax(k, x, wide):
    out, largest, total = k.output(x.shape), k.registers(), k.registers()
    row, column = k.axis(x.shape[0], GLOBAL), k.axis(x.shape[1], wide)
    x[row, column].reduce_into(largest, column, "max")
    weight = (x[row, column] - largest).exp()
    weight.reduce_into(total, column)
    out[row, column] = weight / total
    return out


def softmax_of(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_softmax_is_lazy_and_runs_under_jit(wide):
    x = random(3, 13)
    close(softmax(Tensor(x) * 2, wide) + 1, softmax_of(x * 2) + 1)
    compiled = td.jit(lambda x: softmax(x, wide))
    for shift in range(3):
        close(compiled(Tensor(x * shift)), softmax_of(x * shift))


def test_the_plan_has_the_name_and_the_source(wide):
    (call,) = td.plan(softmax(Tensor(random(3, 13)).realize(), wide)).calls
    assert call.name == "softmax" and "softmax[3x13" in repr(call)
    assert ("exp(" if wide is LOCAL else "define i64 @kernel") in call.source
    assert ("barrier" in call.nest) == (wide is LOCAL)


def test_a_cube_is_summed_through_16_reused_registers(wide):
    def body(k, x, out):
        plane, line = k.axes(plane=16, line=16)
        column, held = k.axis(16, UPCAST), k.registers(16)
        held[column] = x[plane, line, column]
        held[column].reduce_into(out, (plane, line, column))

    x = random(16, 16, 16)
    close(run(body, x, ()), x.sum(dtype=np.float64))


@td.custom_kernel
def hand_indexed_gemm(k, a, b):
    out, a_tile, b_tile, sums = k.output(64 * 32), k.local(256), k.local(256), k.registers(16)
    a, b = a.reshape(-1), b.reshape(-1)
    block, (y, x) = k.axis(2, GLOBAL), k.axes(LOCAL, y=8, x=8)
    sums[:] = 0
    for step in k.loop(2):
        for part in k.loop(4):
            a_tile[x * 32 + y * 4 + part] = a[(block * 32 + y * 4 + part) * 16 + step * 8 + x]
            b_tile[y * 32 + x * 4 + part] = b[(step * 8 + y) * 32 + x * 4 + part]
        for term in k.loop(8):
            for i in k.loop(4):
                for j in k.loop(4):
                    sums[i * 4 + j] += a_tile[term * 32 + y * 4 + i] * b_tile[term * 32 + x * 4 + j]
    for i in k.loop(4):
        for j in k.loop(4):
            out[(block * 32 + y * 4 + i) * 32 + x * 4 + j] = sums[i * 4 + j]
    return out


def test_the_tiled_gemm_matches_numpy_and_its_hand_indexed_twin(gpu):
    path = EXAMPLES / "tiled_gemm.py"
    assert len(path.read_text().splitlines()) < 60
    a, b = random(64, 16), random(16, 32)
    found = runpy.run_path(str(path))["gemm"](Tensor(a), Tensor(b))
    close(found, a @ b)
    close(hand_indexed_gemm(Tensor(a), Tensor(b)).reshape(64, 32), found.numpy())


def test_the_packed_gemm_matches_numpy():
    a, b = random(13, 20), random(20, 128)
    close(runpy.run_path(str(EXAMPLES / "packed_gemm.py"))["gemm"](Tensor(a), Tensor(b)), a @ b)


def test_a_block_reduces_through_shared_memory(wide):
    def body(k, x, out):
        row, thread, shared = k.axis(3, GLOBAL), k.axis(8, wide), k.local(8)
        shared[thread] = x[row, thread]
        for half in (4, 2, 1):
            thread = k.axis(half, wide)
            shared[thread] += shared[thread + half]
        out[row] = shared[0]

    close(run(body, x := random(3, 8), 3), x.sum(1))


def test_a_transpose_has_ragged_tiles(wide):
    def body(k, x, out):
        (down, across), (i, j), tile = k.axes(GLOBAL, down=2, across=3), k.axes(wide, i=4, j=4), k.local((4, 4))
        tile[i, j] = x.pad((0, 1), (0, 2))[down * 4 + i, across * 4 + j]
        out.pad((0, 2), (0, 1))[across * 4 + i, down * 4 + j] = tile[j, i]

    close(run(body, x := random(7, 10), (10, 7)), x.T)


@pytest.mark.parametrize("role", [None, UPCAST, VECTOR])
def test_a_stencil_is_padded_on_loads_and_stores(wide, role):
    def body(k, x, out):
        i = k.axis(4, GLOBAL) * 4 + k.axis(4, role or wide) + 1
        zeros, sevens = x.pad((2, 5)), x.pad((2, 5), value=7)
        out.pad((2, 4))[i] = sevens[i - 1] + 2 * zeros[i] + zeros[i + 1]

    x = random(11)
    close(run(body, x), np.r_[7, x[:-1]] + 2 * x + np.r_[x[1:], 0])


@pytest.mark.parametrize("role", [None, UPCAST, VECTOR])
def test_a_padded_reduction_reads_nothing_outside(wide, role):
    def body(k, x, out):
        i, j = k.axis(3) * 4 + k.axis(4, role or wide), k.axis(5)
        x.pad((3, 2), None)[i, j].reduce_into(out.pad((3, 2))[i], j, "max")

    close(run(body, x := -abs(random(7, 5)), 7), x.max(1))


@pytest.mark.parametrize("is_task", [True, False])
def test_a_prefix_sum_starts_again_for_each_row(wide, is_task):
    def body(k, x, out):
        row, total = k.axis(3, GLOBAL if is_task else wide), k.registers()
        total[...] = 0
        for i in k.loop(9):
            out[row, i] = total
            total += x[row, i]

    close(run(body, x := random(3, 9)), x.cumsum(1) - x)


def test_one_statement_reads_what_other_threads_stored_an_iteration_before(wide):
    def body(k, x, out):
        i = k.axis(8, wide)
        out[0, i] = x[i]
        for step in k.loop(3):
            out[step + 1, i] = out[step, (i + 1) % 8] * 2

    x = random(8)
    close(run(body, x, (4, 8)), [np.roll(x, -step) * 2**step for step in range(4)])


def test_threads_add_to_overlapping_windows_in_order(wide):
    def body(k, x, out):
        i = k.axis(8, wide)
        for step in k.loop(3):
            out[i + step] += x[i]

    close(run(body, x := random(8), 10), np.convolve(x, np.ones(3)))


def test_a_buffer_is_reused_in_two_phases(wide):
    def body(k, x, out):
        (row, other), i, shared = k.axes(row=4, other=4), k.axis(6, wide), k.local(6)
        shared[i] = x[row, i]
        out[0, row, i] = shared[5 - i]
        shared[:3] = x[other, 3:]
        shared[3:] = x[other, :3]
        out[1, other, i] = shared[i]

    close(run(body, x := random(4, 6), (2, 4, 6)), [x[:, ::-1], np.roll(x, 3, 1)])


def test_an_update_along_an_inherited_axis_starts_from_the_same_value(wide):
    def body(k, x, out):
        row, i, held = k.axis(4), k.axis(6, wide), k.local(6)
        held[i] = x[0, i]
        held[i] += x[row, i]
        out[row, i] = held[5 - i]

    close(run(body, x := random(4, 6)), (x + x[0])[:, ::-1])


@pytest.mark.parametrize("op", ["sum", "max", "min", "product"])
def test_accumulators_are_reset_for_each_row(wide, op):
    def body(k, x, out):
        row, part, i, total = k.axis(3), k.axis(2), k.axis(5, wide), k.registers()
        x[row, part, i].reduce_into(total, (part, i), op)
        out[row, i] = total + k.value(i)

    x = -abs(random(3, 2, 5))
    close(run(body, x, (3, 5)), getattr(np, op.removesuffix("uct"))(x, (1, 2))[:, None] + np.arange(5))


def test_idle_threads_do_not_read_an_accumulator_that_is_also_a_term(wide):
    def body(k, x, out):
        i, thread, shared, one = k.axis(4), k.axis(4, wide), k.local(4), k.registers()
        shared[thread], one[...] = x[thread], 1
        (shared[i] * one).reduce_into(shared[0], i)
        out[thread] = shared[thread] * one

    close(run(body, x := random(4)), [x.sum(), *x[1:]])


def test_an_expanded_accumulator_reduces(wide):
    close(run(lambda k, x, out: x.reduce_into(out.expand(4, 6)), x := random(4, 6), 6), x.sum(0))


def test_a_long_sum_shares_its_loop_with_a_staged_buffer(wide):
    def body(k, x, out):
        row, i, shared = k.axis(1031), k.axis(2, wide), k.local(2)
        shared[i] = x[row, i]
        shared[1 - i].reduce_into(out[i], row)

    close(run(body, x := abs(random(1031, 2)), 2), x.sum(0)[::-1])


VIEWS = {
    "reshape, permute": (
        lambda x: x.reshape(2, -1, 3).permute(2, 0, 1).reshape(6, 4),
        lambda x: x.reshape(2, -1, 3).transpose(2, 0, 1).reshape(6, 4),
    ),
    "expand": (lambda x: x[:, None, 2].expand(2, 4, 3), lambda x: np.broadcast_to(x[:, None, 2], (2, 4, 3))),
    "strides": (
        lambda x: x.strided((2, 3, 2), (0, -7, 1), 20),
        lambda x: np.stack([x.ravel()[[[20, 21], [13, 14], [6, 7]]]] * 2),
    ),
    "nested padding": (
        lambda x: x.pad((1, 0), None, value=3).reshape(3, 10).pad(None, (0, 2), value=-1)[::-1, 1::2],
        lambda x: np.c_[np.r_[np.full(6, 3), x.ravel()].reshape(3, 10), -np.ones((3, 2))][::-1, 1::2],
    ),
    "arithmetic": (
        lambda x: (~(x > 0)).where(np.float32(2) * abs(x[np.int64(1)]), 1 / (x + 1)),
        lambda x: np.where(x <= 0, 2 * abs(x[1]), 1 / (x + 1)),
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_match_numpy(wide, name):
    (view, oracle), x = VIEWS[name], random(4, 6)
    close(run(lambda k, x, out: out.__setitem__(..., view(x)), x, oracle(x).shape), oracle(x))


def test_elements_that_are_not_stored_are_zero(wide):
    def body(k, x, out):
        out.permute(1, 0)[::2] = x

    expected = np.zeros((3, 4))
    expected[:, ::2] = (x := random(2, 3)).T
    close(run(body, x, (3, 4)), expected)


@td.custom_kernel
def sine_and_sign(k, x, scale=1):
    sine, sign = k.output(x.shape), k.output(x.shape, dtypes.bool)
    sine[...], sign[...] = x.sin() * scale, x > 0
    return sine, sign


@sine_and_sign.gradient
def _(gradients, results, x, scale=1):
    return gradients[0] * x.cos() * scale


def test_two_outputs_and_a_gradient(wide):
    x = random(5)
    sine, sign = sine_and_sign(Tensor(x), scale=3)
    close(sine, 3 * np.sin(x))
    assert sign.tolist() == (x > 0).tolist()
    gradient = td.grad(lambda x: sine_and_sign(x, scale=3)[0].square().sum())
    for function in (gradient, td.jit(gradient)):
        close(function(Tensor(x)), 18 * np.sin(x) * np.cos(x))


def test_a_result_can_be_assigned_to_its_own_argument(wide):
    @td.custom_kernel
    def reverse(k, x):
        out = k.output(x.shape)
        out[:] = x[::-1]
        return out

    x, step = Tensor(random(9)).realize(), td.jit(lambda x: x.assign(reverse(x)))
    for _ in range(3):
        step(x)
    close(x, random(9)[::-1])


@pytest.mark.parametrize("dtype", ["float16", "int8", "int64", "float64"])
def test_sums_of_other_dtypes_are_exact(wide, dtype):
    @td.custom_kernel
    def total(k, x):
        out, i, j = k.output((), x.dtype), k.axis(1024), k.axis(3, wide)
        x[i, j].reduce_into(out, (i, j))
        return out

    x = (random(1024, 3) > -1).astype(dtype)
    assert total(Tensor(x)).item() == x.sum(dtype=np.int64).astype(dtype)


BYTES, HALVES = np.array([0, 1, 100, 200], np.uint8), np.array([0, 0.25, -0.5, 0.125], np.float16)
BEYOND_THE_TYPE = {
    "bytes < 300": (BYTES, lambda x, i: x < 300),
    "bytes > -1": (BYTES, lambda x, i: x > -1),
    "bytes == 256": (BYTES, lambda x, i: x == 256),
    "int32 < 2**40": (BYTES.astype(np.int32), lambda x, i: x < 2**40),
    "bytes < index": (BYTES, lambda x, i: x < 129 * i),
    "maximum of bytes and index": (BYTES, lambda x, i: x.maximum(129 * i)),
    "bytes or index": (BYTES, lambda x, i: (x < 50).where(x, 129 * i)),
    "halves * 2**17": (HALVES, lambda x, i: x / 2 * 2**17),
    "halves / 2**17": (HALVES, lambda x, i: x / 2**17),
}


@pytest.mark.parametrize("name", BEYOND_THE_TYPE)
def test_a_number_or_an_index_is_not_squeezed_into_the_type_of_a_buffer(name):
    x, function = BEYOND_THE_TYPE[name]

    def body(k, x, out):
        i = k.axis(4)
        out[i] = function(x[i], i)

    expected = function(Tensor(x.astype(np.float64)), Tensor.arange(4))
    np.testing.assert_array_equal(run(body, x).numpy(), expected.numpy())


def test_padding_keeps_the_sign_of_zero():
    padded = run(lambda k, x, out: out.__setitem__(..., x.pad((1, 0), value=-0.0)), np.ones(1, np.float32), 2)
    assert np.signbit(padded.numpy()).tolist() == [True, False]


def test_axes_of_one_element_work(wide):
    close(softmax(Tensor(random(1, 1)), wide), [[1]])


def test_a_missing_or_misshapen_gradient_is_refused():
    kernel = td.custom_kernel(softmax.__wrapped__)
    gradient = td.grad(lambda x: kernel(x, LOOP).sum())
    with pytest.raises(GradientError, match="has no gradient"):
        gradient(Tensor(random(2, 3)))
    kernel.gradient(lambda gradient, *_: gradient[0])
    with pytest.raises(GradientError, match=r"float32\[2, 3\]"):
        gradient(Tensor(random(2, 3)))


# Each is the body of a kernel from `x` to `out`, which have 8 elements. `i`, `t` and `b` are serial, thread and task
# axes of 4, `s` is a local buffer of 8, and `r` is a register.
REFUSALS = [
    ("out[:4] = x", ShapeError, r"\(8,\)"),
    ("out[0] = x", ShapeError, "needs a value of shape"),
    ("x.reshape(3, -1)", ShapeError, "same number of elements"),
    ("x.pad((1, -1))", ShapeError, "0 or more"),
    ("x.strided((-1,), (0,))", ShapeError, "positive size"),
    ("out[i * 3] = 1", OutOfRangeError, "runs from 0 to 9"),
    ("x[i - 1]", OutOfRangeError, "runs from -1"),
    ("x.strided((3,), (4,))", OutOfRangeError, "element 8 of 8"),
    ("x[x[0]]", KernelError, "an index must be"),
    ("x[..., ...]", td.TreadleError, "one ellipsis"),
    ("x[i : i + 2 : 0]", KernelError, "a positive step"),
    ("x.cast('uint8').maximum(300)", td.ArgumentError, "uint8 holds"),
    ("(x > 0).where(x.cast('uint8'), -1)", td.ArgumentError, "uint8 holds"),
    ("k.local(1, 'int8')[0] = 128", td.ArgumentError, "int8 holds"),
    ("k.local(1, 'int8').pad((1, 0), value=128)", td.ArgumentError, "int8 holds"),
    ("out[0] = x[t]", KernelError, "different values of t write"),
    ("out[0] = x[b]", KernelError, "different values of b write"),
    ("out[0] = x[i]", KernelError, "different values of i write"),
    ("out[0] += x[i]", KernelError, "reduce over i"),
    ("out[t // 2] = x[t]", KernelError, "different values of t write"),
    ("out[b + t] = x[t]", KernelError, "races"),
    ("out.pad((1, 0))[b + i] = x[i]", KernelError, "races"),
    ("out.strided((8,), (0,))[:] = x", KernelError, "races"),
    ("out[:] = x; out[1:] = out[:-1]", KernelError, "reads an element that another writes"),
    ("s[:] = x; s[t] = s[3 - t]; out[:] = s", KernelError, "one value of t reads"),
    ("out[b] = x[b]; out[b + 4] = out[3 - b]", KernelError, "one value of b reads"),
    ("out[:] = 0; out[b] = x[b]", KernelError, "different values of b write"),
    ("r[...] = x[i]; s[i] = r; out[i] = s[3 - i] + r", KernelError, "one value of i reads"),
    ("r[...] = x[i]; out[7] += 1; out[i] = r", KernelError, "repeated for each i"),
    ("s[0] = x[i]; s[0].reduce_into(r, i); out[i] = s[0] - r", KernelError, "before i is reduced"),
    ("x[i].reduce_into(out[i], i)", KernelError, "both reduces over i"),
    ("x[b].reduce_into(out[0], b)", KernelError, "not tasks"),
    ("x[i].reduce_into(out[0], i, 'mean')", KernelError, "sum, max, min or product"),
    ("(x[i] > 0).reduce_into(k.registers((), 'bool'), i)", DTypeError, "use max and min"),
    ("s[b] = 1; out[b] = s[b]", KernelError, "a buffer of its own"),
    ("out[:] = s", KernelError, "nothing has written"),
    ("s[t] = x[t]; out[:] = s", KernelError, "element 4 of local0"),
    ("x[0] = 1", KernelError, "is an argument"),
    ("pass", KernelError, "never stores"),
    ("out[:] = x; k.output(1)", KernelError, "must return each buffer"),
    ("if x[0] > 0: pass", KernelError, "where"),
    ("for j in k.loop(8): out[j] = 1; break", KernelError, "run to its end"),
    ("for j in k.loop(2):\n for n in k.loop(4): out[j * 4 + n] = 1; break", KernelError, "run to its end"),
    ("for j in k.loop(8): total = x[j] + 1\nout[0] = total", KernelError, "after its loop"),
    ("s[:] = x; old = s * 2; s[:] = 0; out[:] = old", KernelError, "after a store to local0"),
    ("r[...] = 1; old = r * 2\nfor j in k.loop(8): out[j] = old; r += 1", KernelError, "after a store to registers0"),
    ("big = k.local(1 << 20); big[:] = 1; out[:] = big[:8]", KernelError, "shared memory"),
    ("out[0] = td.Tensor(1.0)", DTypeError, "its own buffers"),
    ("k.axis(0)", KernelError, "extent of 1 or more"),
    ("k.axis(2, name='a b')", KernelError, "identifier"),
]


@pytest.mark.parametrize(("code", "error", "reason"), REFUSALS, ids=[code for code, _, _ in REFUSALS])
def test_refusals(gpu, code, error, reason):
    def body(k, x, out):
        axes = {name: k.axis(4, role, name) for name, role in zip("itb", (LOOP, LOCAL, GLOBAL))}
        exec(code, dict(axes, td=td, k=k, x=x, out=out, s=k.local(8), r=k.registers()))

    with pytest.raises(error, match=reason):
        run(body, random(8))


@pytest.mark.parametrize("columns", [5, 6])
def test_padding_hides_a_race_only_if_it_covers_the_overlap(columns):
    def body(k, x, out):
        i, j = k.axes(i=3, j=8)
        out.strided((3, columns), (5, 1)).pad(None, (0, 8 - columns))[i, j] = x[i, j]

    x = random(3, 8)
    if columns == 5:
        close(run(body, x, 16), np.r_[x[:, :5].ravel(), 0])
    else:
        with pytest.raises(KernelError, match="races"):
            run(body, x, 16)


def test_a_race_between_the_ends_of_long_axes_is_found():
    def body(k, x, out):
        out[k.axis(1000, GLOBAL) * 99_999 + k.axis(100_000)] = x[0]

    with pytest.raises(KernelError, match="races"):
        run(body, random(1), 10**8)


def test_threads_need_work_groups():
    with pytest.raises(KernelError, match="work groups"):
        softmax(Tensor(random(2, 3)), LOCAL)


def test_arguments_must_be_hashable():
    with pytest.raises(KernelError, match="hashable"):
        softmax(Tensor(random(2, 3)), [LOOP])


def test_views_and_axes_of_another_kernel_are_refused():
    kept = {}

    def keep(k, x, out):
        kept.update(x=x, out=out, axis=k.axis(8, name="foreign"))
        out[:] = x

    run(keep, x := random(8))
    for body, reason in [
        (lambda k, x, out: out.__setitem__(..., kept["x"] + 1), "another kernel"),
        (lambda k, x, out: kept["out"].__setitem__(..., 1), "another kernel"),
        (lambda k, x, out: out.__setitem__(kept["axis"], 1), "this kernel's axes"),
    ]:
        with pytest.raises(KernelError, match=reason):
            run(body, x)
