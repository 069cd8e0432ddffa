"""GPU schedules and tensor cores, run by the simulator."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_scope import IS_LONG, sweep
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor
from treadle.targets.target import GPUS, with_tf32

CORES = [
    (name, number, core)
    for name in ("sm_80", "apple", "gfx1100")
    for number, core in enumerate(with_tf32(GPUS[name]).matrix_units)
    if core.sum_dtype.is_float
]
each_core = pytest.mark.parametrize(("target", "number", "core"), CORES, ids=[repr(each[2]) for each in CORES])


@pytest.fixture(autouse=True)
def simulated():
    with Context(DEV="SIM", TARGET="sm_80"):
        yield


def whole(*shape, dtype="float32", seed=0):
    """Small integers, whose products and short sums are exact in every dtype."""
    values = np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(np.float32)
    return Tensor(values, dtype=dtype), values


def only_call(tensor):
    (call,) = td.plan(tensor).calls
    return call


EXPRESSIONS = {
    "map": (lambda x: (x * 2).exp(), (37, 132)),
    "transpose": (lambda x: x.T + 1, (70, 45)),
    "row sums": (lambda x: x.sum(1), (9, 1300)),
    "short rows": (lambda x: x.sum(1), (33, 20)),
    "column sums": (lambda x: x.sum(0), (300, 70)),
    "everything": (lambda x: (-x.abs()).max(), (50, 61)),
    "softmax": (lambda x: x.softmax(1), (5, 1000)),
    "softmax of columns": (lambda x: x.softmax(0), (19, 70)),
    "running sum": (lambda x: x.cumsum(1), (70, 9)),
    "matrix-vector": (lambda x: x @ x[0], (40, 256)),
    "matmul": (lambda x: x[:, :77] @ x[:77, 3:], (101, 90)),
    "long matmul": (lambda x: x @ x.T / 40, (9, 1500)),
    "batched": (lambda x: x @ x.transpose(1, 2), (3, 20, 12)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_default_schedules_use_threads_and_are_right(name):
    function, shape = EXPRESSIONS[name]
    result = function(Tensor(values := normal(*shape)))
    assert any(axis.type in (AxisType.LOCAL, AxisType.GROUP_REDUCE) for axis in only_call(result).axes)
    assert_close(result, function(torch.tensor(values).double()), atol=1e-4)


def test_rows_are_read_16_bytes_at_a_time_and_summed_by_shuffles():
    call = only_call(Tensor.empty(4096, 4096).sum(1))
    assert [axis.extent for axis in call.axes if axis.type is AxisType.VECTOR] == [4]
    assert call.nest.count("shuffle") == 5


def test_a_product_whose_copies_cannot_be_asynchronous_is_fetched_ahead():
    a, b = Tensor.empty(4096, 4095, dtype="bfloat16"), Tensor.empty(4095, 4096, dtype="bfloat16")
    nest = only_call(a @ b).nest
    assert "mma_16x8x16_bf16" in nest and "async" not in nest
    assert nest.count("private ahead") == 2
    assert "partial" not in nest


@pytest.mark.parametrize("target", ["sm_80", "apple", "gfx1100"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_default_products_go_to_cores(target, is_transposed):
    (a, left), (b, right) = whole(70, 83, dtype="float16"), whole(*(45, 83)[:: 2 * is_transposed - 1], dtype="float16")
    with Context(TARGET=target):
        result = a.matmul(b.T if is_transposed else b, dtype="float32") + 1
        assert any(opt.op is OptOps.TC for opt in only_call(result).opts)
        assert_close(result, left @ (right.T if is_transposed else right) + 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_convolution(dtype):
    (x, image), (w, weights) = whole(2, 20, 9, 18, dtype=dtype), whole(24, 20, 3, 3, dtype=dtype)
    assert_close(x.conv2d(w, padding=1), F.conv2d(torch.tensor(image), torch.tensor(weights), padding=1))


@pytest.mark.parametrize(
    ("name", "stride", "dtype"),
    [("conv2d", 1, "bfloat16"), ("conv2d", 2, "float16"), ("conv_transpose2d", 1, "float16")],
)
def test_a_padded_convolution_and_its_gradients_go_to_cores(name, stride, dtype):
    (x, image), (w, weights) = whole(1, 16, 2, 32, dtype=dtype), whole(16, 16, 3, 3, dtype=dtype)
    theirs = [torch.tensor(each, requires_grad=True) for each in (image, weights)]
    expected = getattr(F, name)(*theirs, padding=1, stride=stride)
    x.requires_grad = w.requires_grad = True
    result, (seed, seeds) = getattr(x, name)(w, padding=1, stride=stride), whole(*expected.shape, dtype=dtype, seed=1)
    gradients = torch.autograd.grad(expected, theirs, torch.tensor(seeds))
    for ours, wanted in zip([result, *(result * seed).sum().gradient(x, w)], [expected.detach(), *gradients]):
        assert any(opt.op is OptOps.TC for call in td.plan(ours).calls for opt in call.opts)
        assert_close(ours.float(), wanted)


@pytest.mark.parametrize(("dtype", "cores", "tolerance"), [("float32", 0, 1e-5), ("bfloat16", 2, 0.02)])
def test_attention_is_one_kernel(dtype, cores, tolerance):
    q, k, v = (Tensor(normal(2, 150, 16, seed=seed), dtype=dtype) for seed in range(3))
    expected = F.scaled_dot_product_attention(
        *(torch.tensor(each.double().numpy()) for each in (q, k, v)), is_causal=True
    )
    result = q.scaled_dot_product_attention(k, v, is_causal=True)
    assert sum(opt.op is OptOps.TC for opt in only_call(result).opts) == cores
    assert_close(result, expected, atol=tolerance)


@each_core
@pytest.mark.parametrize("size", [0, pytest.param(1, marks=pytest.mark.long)], ids=["16", "unequal"])
def test_a_chain_on_every_core(target, number, core, size):
    """A quick run takes one pairing of rows and further splits for each use of the core. The pairings take turns,
    and the two sizes divide the uses between them."""
    sizes = ((16, 16, 16, 16), (48, 32, 64, 16) if IS_LONG else (48, 16, 32, 16))[size]
    (a, first), (b, second), (c, third) = (whole(*sizes[at : at + 2], dtype=core.dtypes[0], seed=at) for at in range(3))
    pairings = list(itertools.product((8, 16), (False, True)))
    with Context(TARGET=target, PCONTIG=2, ALLOW_TF32=1):
        uses, place = [(), (0,), (1,), (0, 1)], CORES.index((target, number, core)) + size
        for turn, reductions in enumerate(sweep(uses, uses[place % 2 :: 2]), place):
            for rows, is_split in sweep(pairings, [pairings[turn % 4]]):
                result = (a @ b).matmul(c, dtype="float32")
                opts = [Opt(OptOps.DEMOTE, 0, rows), *(Opt(OptOps.TC, 0, (number, 2, 1, each)) for each in reductions)]
                call = only_call(result.contiguous(opts=opts))
                even = (axis for axis in call.axes if axis.type is AxisType.LOOP and axis.extent % 2 == 0)
                opts += [Opt(OptOps.SPLIT, axis.name, (2, AxisType.UPCAST)) for axis in even if is_split]
                assert (repr(core) in call.nest) == bool(reductions)
                assert_close(result.contiguous(opts=opts), first @ second @ third)


@each_core
@pytest.mark.parametrize("mode", [1, 2])
def test_padding_zeroes_both_operands(target, number, core, mode):
    (a, left), (b, right) = whole(3, 21, 19, dtype=core.dtypes[0]), whole(19, 13, dtype=core.dtypes[0])
    with Context(TARGET=target, ALLOW_TF32=1):
        result = (
            (a + 1)
            .abs()
            .contiguous()
            .matmul(b, dtype="float32")
            .contiguous(opts=[Opt(OptOps.TC, 0, (number, 2, mode))])
        )
        assert (repr(core) in td.plan(result).calls[-1].nest) == (mode == 1)
        assert_close(result, abs(left + 1) @ right)


def test_tf32_is_used_only_when_allowed():
    values = normal(64, 64)
    for is_allowed in (0, 1):
        with Context(ALLOW_TF32=is_allowed):
            error = abs((Tensor(values) @ Tensor(values)).numpy() - values.astype(float) @ values).max()
        assert (1e-4 < error < 0.05) if is_allowed else error < 1e-4


def product(m=32, k=32, n=32, dtype="float16"):
    return Tensor.empty(m, k, dtype=dtype) @ Tensor.empty(k, n, dtype=dtype)


@pytest.mark.parametrize(
    ("make", "axis", "arg", "reason"),
    [
        (product, 0, (0, 0), "must be \\(core"), (product, 0, (0, True, 1), "must be \\(core"),
        (product, 0, (6, 0, 1), "core must be"), (product, 0, (-2, 0, 1), "core must be"),
        (product, 0, (0, 3, 1), "level must"), (product, 0, (0, 0, 0), "level must"),
        (product, 0, (0, 0, 1, 1), "reduction must"), (product, None, (0, 0, 1), "number of a choice"),
        (product, 2, (0, 0, 1), "2 choices"), (product, 0, (1, 0, 1), "takes bfloat16"),
        (lambda: product(k=20), 0, (-1, 1, 1), "Level 2 pads"), (lambda: product(k=2), 0, (-1, 2, 1), "nor near"),
        (lambda: product(dtype="float32"), 0, (-1, 0, 1), "multiplies float32"),
        (lambda: product(m=1), 0, (-1, 2, 1), "each factor alone"),
        (lambda: Tensor.empty(32, 32).max(1), 0, (-1, 0, 1), "not a sum of products"),
        (lambda: Tensor.empty(32) + 1, 0, (-1, 0, 1), "no reduction"),
        (lambda: Tensor.empty(1, 16, 5, 18).half().conv2d(Tensor.empty(16, 16, 3, 3, dtype="half")),
         0, (0, 0, 1), "level 0"),
    ],
)  # fmt: skip
def test_tc_refuses(make, axis, arg, reason):
    with pytest.raises(td.KernelOptError, match=reason):
        td.plan(make().contiguous(opts=[Opt(OptOps.TC, axis, arg)]))


@pytest.mark.parametrize(
    "opt",
    [Opt(OptOps.PADTO, "i0m0", 16), Opt(OptOps.SWAP, "i0m0", "i1n1"), Opt(OptOps.SPLIT, "i1", (2, AxisType.VECTOR))],
)
def test_the_axes_of_a_core_stay_as_they_are(opt):
    with pytest.raises(td.KernelOptError, match=r"WARP|VECTOR"):
        td.plan(product().contiguous(opts=[Opt(OptOps.TC, 0, (0, 0, 1)), opt]))
