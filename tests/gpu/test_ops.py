"""Generated code gives the right values on each device. NVRTC must accept all the CUDA C that is emulated here."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from fuzz import chains
from gpu_scope import CHECKED, sweep
from tensor.oracle import assert_same

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor, dtypes, nn
from treadle.backends.cuda.nvrtc import compile_cubin

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture(autouse=True)
def compiled_by_nvrtc(device, request):
    is_emulated = device == "CUDA" and not CHECKED
    sources = request.getfixturevalue("cuda_driver").sources if is_emulated else []
    yield
    assert bool(sources) == is_emulated
    for source, architecture in itertools.product(sources, ["sm_80", "sm_90"]):
        assert compile_cubin(source, architecture).startswith(b"\x7fELF")


def uses_cores(tensor):
    return any(opt.op is OptOps.TC for call in td.plan(tensor).calls for opt in call.opts)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(getattr(dtypes, dtype).numpy)


def beside_reference(program, *arrays):
    def computed(device):
        with Context(DEV=device):
            results = program(*map(Tensor, arrays))
        Tensor.realize(*results)
        values = np.stack([each.numpy() for each in results])
        return values.astype("f") if values.dtype == dtypes.bfloat16.numpy else values

    return computed(td.Device.DEFAULT), computed("REF")


def pairs(values, dtype):
    with np.errstate(over="ignore"):
        values = np.array(values, getattr(dtypes, dtype).numpy)
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("dtype", sweep(INTEGERS, ["int8", "int32", "uint64"]))
def test_integer_ops_at_their_edges(dtype):
    def program(a, b):
        results = [a + b, a - b, a * b, -a, a.abs(), a // b, a % b, a.fmod(b), a << b, a >> b, a & b, a | b, a ^ b]
        results += [a.maximum(b), a.minimum(b), a < b, a == b, (a <= b).where(a, b), a.bool() ^ b.bool()]
        results += [a.cast("int8"), a.cast("uint16"), a.float().bitcast("int32"), a.half().bitcast("int16")]
        return [each.cast("int64") for each in results]

    kind = getattr(dtypes, dtype)
    edges = [kind.min, kind.min + 1, kind.max, -1, -7, 0, 1, 2, 7, kind.bits - 1, kind.bits, 0x5DEECE66D123457]
    np.testing.assert_array_equal(*beside_reference(program, *pairs([*map(kind.convert, edges)], dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_ops_and_casts_at_their_edges(dtype):
    def program(a, b):
        results = [a + b, a - b, a * b, a * b + a, a / b, -a, a.abs(), a.floor(), a.trunc(), a.round(), a.sqrt()]
        results += [a.fmod(b), a.maximum(b), a.minimum(b), a < b, a <= b, a != b, a.bool()]
        results += [a.cast(each) for each in INTEGERS + FLOATS]
        return [each.double() for each in results]

    edges = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -1.5, 2.5, 1 / 3, 3e-6, 255.9, -129, 65519, 2.0**31, -1e19, 1e30]
    np.testing.assert_array_equal(*beside_reference(program, *pairs(edges, dtype)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-7), ("float32", 1e-6), ("float64", 1e-14)])
def test_functions(device, dtype, tolerance):
    names = ["exp", "expm1", "log", "log1p", "sin", "cos", "atan", "tanh", "sigmoid", "erf", "erfc", "pow"]
    if (device, dtype) == ("WEBGPU", "float64"):  # Each emulated function takes seconds to compile.
        names = sweep(names, ["exp"])

    def program(a, b):
        return [a**b if name == "pow" else getattr(a, name)() for name in names]

    values = [np.nan, np.inf, -np.inf, 0, -2, 3, 40, *normal(8)]
    np.testing.assert_allclose(*beside_reference(program, *pairs(values, dtype)), rtol=tolerance, atol=1e-37)


PROGRAMS = {
    "views": lambda x: x.pad(((2, 1), (0, 3))).flip(0).T[1::2].reshape(-1).roll(5),
    "sum of all": lambda x: x.sum(),
    "columns": lambda x: x.max(0),
    "transpose": lambda x: x.T + 1,
    "layer norm": lambda x: x.layernorm() * x[0],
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
    np.testing.assert_allclose(*beside_reference(lambda x: [PROGRAMS[name](x)], normal(37, 70)), rtol=1e-5, atol=1e-4)


def test_a_training_step_follows_pytorch():
    x, labels, first, second = normal(16, 24), np.arange(16) % 5, normal(32, 24) / 5, normal(5, 32) / 5
    theirs = [torch.tensor(each, requires_grad=True) for each in (first, second)]
    logits = (torch.tensor(x) @ theirs[0].T).relu() @ theirs[1].T
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    torch.optim.SGD(theirs, lr=0.5, momentum=0.9).step()
    with Tensor.train():
        ours = [Tensor(each, requires_grad=True) for each in (first, second)]
        optimiser = nn.optim.SGD(ours, lr=0.5, momentum=0.9)
        ((Tensor(x) @ ours[0].T).relu() @ ours[1].T).cross_entropy(Tensor(labels)).backward()
        optimiser.step()
    for got, expected in zip(ours, theirs):
        np.testing.assert_allclose(got.numpy(), expected.detach().numpy(), atol=1e-5)


@pytest.mark.parametrize("seed", sweep([*range(40), 60, 88], [13, 60, 88]))
def test_random_fused_chains(device, seed, monkeypatch):
    """PoCL's optimiser spoils the three of a quick run."""
    monkeypatch.setitem(chains.MACHINES, "gpu", {"DEV": device})
    chains.check(chains.random_chain(seed, "gpu"), "gpu")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_causal_attention_follows_pytorch(device, dtype, tolerance):
    operands = normal(3, 1, 2, 128, 32, dtype=dtype)
    expected = torch.nn.functional.scaled_dot_product_attention(*torch.tensor(operands.astype("f")), is_causal=True)
    with Context(PCONTIG=2):
        result = Tensor.scaled_dot_product_attention(*map(Tensor, operands), is_causal=True)
        assert len(td.plan(result).calls) == 1
        assert uses_cores(result) == (device.startswith("CUDA") and dtype == "bfloat16")
        np.testing.assert_allclose(result.numpy().astype("f"), expected.numpy(), atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "size", "is_transposed"),
    [
        ("bfloat16", (128, 64, 128), False),
        ("bfloat16", (70, 50, 90), False),
        ("float16", (128, 64, 64), True),
        ("bfloat16", (72, 328, 40), False),
        ("float32", (64, 64, 128), False),
    ],
)
def test_products_of_small_integers_are_exact(device, dtype, size, is_transposed):
    (rows, depth, columns), numpy = size, getattr(dtypes, dtype).numpy
    a, b = normal(rows, depth).round(), normal(depth, columns).round()
    left, right = (
        Tensor(each.T.astype(numpy, order="C")).T if is_transposed else Tensor(each.astype(numpy)) for each in (a, b)
    )
    with Context(ALLOW_TF32=dtype == "float32"):
        assert uses_cores(left @ right) == device.startswith("CUDA")
        np.testing.assert_array_equal((left @ right).numpy().astype("f"), a @ b)


@pytest.mark.parametrize("kinds", sweep([*itertools.product(["int8", "uint8"], repeat=2)], [("uint8", "int8")]))
def test_products_of_bytes_are_exact(device, kinds):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 256, shape).astype(kind) for shape, kind in zip([(48, 528), (40, 528)], kinds))
    result = Tensor(a).int() @ Tensor(b).int().T
    assert uses_cores(result) == device.startswith("CUDA")
    assert_same(result, a.astype(np.int32) @ b.T.astype(np.int32))


def test_the_tiled_gemm_example():
    gemm = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tiled_gemm.py"))["gemm"]
    a, b = normal(2, 64, 64)
    np.testing.assert_allclose(gemm(Tensor(a), Tensor(b)).numpy(), a @ b, atol=1e-4)


@pytest.mark.parametrize("rows", sweep([8, 16], [16]))
@pytest.mark.parametrize("is_split", sweep([False, True], [False]))
def test_a_chain_of_products_with_demote_and_tensor_cores(device, rows, is_split):
    size = 32 if not CHECKED else 1024 if device.startswith("CUDA") else 256  # Other GPUs have less shared memory.
    a, b, c = (normal(3, size, size) / size**0.5).astype(np.float16)
    expected = a.astype(np.float64) @ b @ c
    for cores in [(), (0,), (1,), (0, 1)] if device.startswith("CUDA") else [()]:
        opts = [Opt(OptOps.DEMOTE, 0, rows), *(Opt(OptOps.TC, 0, (-1, 0, 1, which)) for which in cores)]
        with Context(PCONTIG=2):
            chain = Tensor(a) @ Tensor(b) @ Tensor(c)
            (call,) = td.plan(chain.contiguous(opts=opts)).calls
            assert ("mma" in call.source.partition("void tasks")[2]) == bool(cores)
            loops = (axis for axis in call.axes if axis.type is AxisType.LOOP and not axis.ordered)
            opts += [Opt(OptOps.SPLIT, axis.name, (2, AxisType.UPCAST)) for axis in loops if is_split and axis.size > 1]
            np.testing.assert_allclose(chain.contiguous(opts=opts).numpy(), expected, 0, 2e-3 * np.abs(expected).max())


UNSTORED = {
    "a constant": lambda: Tensor.full((3, 2), 7.0),
    "a count": lambda: Tensor.arange(5),
    "a size": lambda: Tensor(td.Variable("n", 1, 9).bind(4)),
    "a view of a count": lambda: Tensor.arange(6).reshape(2, 3),
    "a broadcast": lambda: Tensor([1.0, 2.0]).expand(3, 2),
    "a slice": lambda: Tensor([1.0, 2.0, 3.0])[1:],
    "padding alone": lambda: Tensor.zeros(0).pad((1, 2), value=5.0),
    "a concatenation": lambda: Tensor.ones(2).cat(Tensor.arange(2.0)),
}


@pytest.mark.parametrize("source", UNSTORED)
def test_a_value_that_was_never_stored_is_copied_both_ways(device, source):
    with td.Context(DEV="REF"):
        expected = UNSTORED[source]().numpy()
    assert_same(UNSTORED[source]().to("CPU"), expected)
    with td.Context(DEV="CPU"):
        assert_same((UNSTORED[source]().to(device)), expected)
        assert_same(UNSTORED[source]().to("SIM"), expected)
