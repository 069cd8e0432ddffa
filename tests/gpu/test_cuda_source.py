"""The generated CUDA C gives the right values when g++ runs it on the CPU, and NVRTC accepts it."""

import contextlib
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from emulation import KernelFault, compiled
from emulation.simulated import emulated

import treadle as td
from treadle import AxisType, Opt, OptOps, Tensor, dtypes, nn
from treadle.backends.cuda.nvrtc import compile_cubin

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
gemm = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tiled_gemm.py"))["gemm"]


@contextlib.contextmanager
def checked(**settings):
    with emulated(**settings) as sources:
        yield sources
    assert sources
    for source, architecture in itertools.product(set(sources), ["sm_80", "sm_90"]):
        assert compile_cubin(source, architecture).startswith(b"\x7fELF")


def body(sources):
    """The kernels without the helpers that every source defines."""
    return "".join(source.partition("void tasks(")[2] for source in sources)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(getattr(dtypes, dtype).numpy)


def beside_reference(program, *arrays):
    with td.Context(DEV="REF"):
        expected = program(*map(Tensor, arrays)).numpy()
    with checked():
        return program(*map(Tensor, arrays)).numpy(), expected


def pairs(values, dtype):
    with np.errstate(over="ignore"):
        values = np.array(values, getattr(dtypes, dtype).numpy)
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops_at_their_edges(dtype):
    def program(a, b):
        results = [a + b, a - b, a * b, -a, a.abs(), a // b, a % b, a.fmod(b), a << b, a >> b, a & b, a | b, a ^ b]
        results += [a.maximum(b), a.minimum(b), a < b, a == b, (a <= b).where(a, b), a.bool() ^ b.bool()]
        results += [a.cast("int8"), a.cast("uint16"), a.float().bitcast("int32"), a.half().bitcast("int16")]
        return Tensor.stack(*(each.cast("int64") for each in results))

    kind = getattr(dtypes, dtype)
    edges = [kind.min, kind.min + 1, kind.max, -1, -7, 0, 1, 2, 7, kind.bits - 1, kind.bits, 0x5DEECE66D123457]
    np.testing.assert_array_equal(*beside_reference(program, *pairs([*map(kind.convert, edges)], dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_ops_and_casts_at_their_edges(dtype):
    def program(a, b):
        results = [a + b, a - b, a * b, a * b + a, a / b, -a, a.abs(), a.floor(), a.trunc(), a.round(), a.sqrt()]
        results += [a.fmod(b), a.maximum(b), a.minimum(b), a < b, a <= b, a != b, a.bool()]
        results += [a.cast(each) for each in INTEGERS + FLOATS]
        return Tensor.stack(*(each.double() for each in results))

    edges = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -1.5, 2.5, 1 / 3, 3e-6, 255.9, -129, 65519, 2.0**31, -1e19, 1e30]
    np.testing.assert_array_equal(*beside_reference(program, *pairs(edges, dtype)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-7), ("float32", 1e-6), ("float64", 1e-14)])
def test_functions(dtype, tolerance):
    def program(a, b):
        return Tensor.stack(a.exp(), a.log(), a.sin(), a.cos(), a.atan(), a.tanh(), a.sigmoid(), a.erf(), a**b)

    values = [np.nan, np.inf, -np.inf, 0, -2, 3, 40, *normal(8)]
    np.testing.assert_allclose(*beside_reference(program, *pairs(values, dtype)), rtol=tolerance, atol=1e-37)


PROGRAMS = {
    "views": lambda x: x.pad(((2, 1), (0, 3))).flip(0).T[1::2].reshape(-1).roll(5),
    "sum of all": lambda x: x.sum(),
    "columns": lambda x: x.max(0),
    "argmax": lambda x: x.argmax(1),
    "softmax": lambda x: x.softmax(1),
    "cumsum": lambda x: x.cumsum(1),
    "gather": lambda x: x[Tensor([3, -1, 3, 0])],
    "scatter": lambda x: x.scatter_reduce(0, Tensor(np.arange(5 * 70).reshape(5, 70) % 3), x[:5], "sum"),
    "product": lambda x: x @ x.T,
    "convolution": lambda x: x.reshape(1, 5, 37, 14).conv2d(x[:4, :45].reshape(4, 5, 3, 3), stride=2, padding=1),
    "run-time size": lambda x: x[: td.Variable("rows", 1, 37).bind(11)].sum(0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_views_reductions_and_indexing(name):
    np.testing.assert_allclose(*beside_reference(PROGRAMS[name], normal(37, 70)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_wide_accesses_serve_buffers_that_start_at_any_element(dtype):
    whole = (normal(1024 + 16) * 20).astype(dtype)
    with checked() as sources:
        opts = [Opt(OptOps.SPLIT, 0, (16 // whole.itemsize, AxisType.VECTOR))]
        (-Tensor(whole[:1024])).contiguous(opts=opts).realize()
    assert "load<ALIGNED" in body(sources) and "store<ALIGNED" in body(sources)
    for first, second in [(0, 0), (1, 0), (0, 2), (3, 1)]:
        out = np.zeros_like(whole)
        compiled(sources[0])(2, 1, 0, [out[first:].ctypes.data, whole[second:].ctypes.data])
        np.testing.assert_array_equal(out, np.pad(-whole[second : second + 1024], (first, 16 - first)))


def test_a_training_step_follows_pytorch():
    x, labels, first, second = normal(16, 24), np.arange(16) % 5, normal(32, 24) / 5, normal(5, 32) / 5
    theirs = [torch.tensor(each, requires_grad=True) for each in (first, second)]
    logits = (torch.tensor(x) @ theirs[0].T).relu() @ theirs[1].T
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    torch.optim.SGD(theirs, lr=0.5, momentum=0.9).step()
    with checked(), Tensor.train():
        ours = [Tensor(each, requires_grad=True) for each in (first, second)]
        optimiser = nn.optim.SGD(ours, lr=0.5, momentum=0.9)
        ((Tensor(x) @ ours[0].T).relu() @ ours[1].T).cross_entropy(Tensor(labels)).backward()
        optimiser.step()
        for got, expected in zip(ours, theirs):
            np.testing.assert_allclose(got.numpy(), expected.detach().numpy(), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_causal_attention_follows_pytorch(dtype, tolerance):
    operands = normal(3, 1, 2, 128, 32, dtype=dtype)
    expected = torch.nn.functional.scaled_dot_product_attention(*torch.tensor(operands.astype("f")), is_causal=True)
    with checked():
        got = Tensor.scaled_dot_product_attention(*map(Tensor, operands), is_causal=True).numpy()
    np.testing.assert_allclose(got.astype("f"), expected.numpy(), atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "kind", "size", "is_transposed"),
    [
        ("bfloat16", "bf16", (128, 64, 128), False),
        ("bfloat16", "bf16", (70, 50, 90), False),
        ("float16", "f16", (128, 64, 64), True),
        ("float32", "tf32", (64, 64, 128), False),
    ],
)
def test_tensor_cores_multiply_small_integers_exactly(dtype, kind, size, is_transposed):
    (rows, depth, columns), numpy = size, getattr(dtypes, dtype).numpy
    a, b = normal(rows, depth).round(), normal(depth, columns).round()
    with checked(ALLOW_TF32=kind == "tf32") as sources:
        left, right = (
            Tensor(each.T.astype(numpy, order="C")).T if is_transposed else Tensor(each.astype(numpy))
            for each in (a, b)
        )
        np.testing.assert_array_equal((left @ right).numpy().astype("f"), a @ b)
    assert f"_f32_{kind}_{kind}_f32(" in body(sources)


def test_the_tiled_gemm_example():
    a, b = normal(2, 64, 64)
    with checked():
        np.testing.assert_allclose(gemm(Tensor(a), Tensor(b)).numpy(), a @ b, atol=1e-4)


@pytest.mark.parametrize("number", [0, 1])
def test_a_missing_barrier_spoils_the_tiled_gemm(number):
    def without_barrier(source):
        parts = source.split("__syncthreads();")
        return "__syncthreads();".join([*parts[:number], parts[number] + parts[number + 1], *parts[number + 2 :]])

    a, b = normal(2, 64, 64)
    with emulated(without_barrier):
        assert not np.allclose(gemm(Tensor(a), Tensor(b)).numpy(), a @ b, atol=1)


def test_a_barrier_that_some_threads_skip_is_a_fault():
    with (
        emulated(lambda source: source.replace("__syncthreads();", "if (thread) __syncthreads();")),
        pytest.raises(KernelFault, match="only part of a block"),
    ):
        gemm(*map(Tensor, normal(2, 64, 64))).realize()
