"""Asynchronous copies, swizzles, int8 units, and rows that stay in registers, in the simulator."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor
from treadle.backends.reference.simulator import simulate
from treadle.kernel.ir.nest import Barrier, For, Wait
from treadle.kernel.lower.lowering import lower
from treadle.support.errors import VerificationError


@pytest.fixture(autouse=True)
def simulated():
    with Context(DEV="SIM", TARGET="sm_80"):
        yield


def staged(depth):
    threads = [Opt(OptOps.SPLIT, axis, (4, AxisType.LOCAL)) for axis in ("i0", "i1")]
    stages = [Opt(OptOps.STAGE, "r0", operand) for operand in ("in0", "in1")]
    return [*threads, Opt(OptOps.SPLIT, "r0", (4, AxisType.REDUCE)), *stages, Opt(OptOps.PIPELINE, "r0", depth)]


@pytest.mark.parametrize(("depth", "terms"), [(2, 8), (3, 8), (3, 28), (5, 12)])
def test_any_depth_gives_the_product(depth, terms):
    a, b = normal(8, terms), normal(terms, 12)
    result = (Tensor(a) @ Tensor(b)).contiguous(opts=staged(depth))
    assert "async" in td.plan(result).calls[0].nest
    assert_close(result, a @ b, atol=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda each: [] if isinstance(each, Wait) else [each],
        lambda each: [Wait(each.pending + 1)] if isinstance(each, Wait) else [each],
        lambda each: [] if isinstance(each, Barrier) else [each],
    ],
    ids=["no wait", "a wait for too few", "no barrier"],
)
def test_the_simulator_finds_a_tile_that_is_read_too_soon(spoil):
    def spoiled(statement):
        if not isinstance(statement, For):
            return statement
        return replace(statement, body=tuple(spoiled(new) for each in statement.body for new in spoil(each)))

    (call,) = td.plan((Tensor.empty(4, 32) @ Tensor.empty(32, 4)).contiguous(opts=staged(3))).calls
    nest = lower(call._kernel)
    arrays = [np.zeros(each.size, np.float32) for each in nest.buffers]
    simulate(nest, arrays, ())
    with pytest.raises(VerificationError, match="race"):
        simulate(replace(nest, body=tuple(map(spoiled, nest.body))), arrays, ())


@pytest.mark.parametrize(
    ("opts", "target", "reason"),
    [
        (staged(1), "sm_80", "from 2 to 8"),
        (staged(2)[-1:], "sm_80", "Apply STAGE r0 first"),
        ([Opt(OptOps.PIPELINE, "i0", 2)], "sm_80", "not a serial loop"),
        (staged(2)[-1:], "avx2", "work groups"),
    ],
)
def test_pipeline_refuses(opts, target, reason):
    with Context(TARGET=target), pytest.raises(td.KernelOptError, match=reason):
        td.plan((Tensor.empty(8, 16) @ Tensor.empty(16, 8)).contiguous(opts=opts))


def empty(*shape, dtype="bfloat16"):
    return Tensor.empty(*shape, dtype=dtype)


LARGE = {
    "matmul": lambda: empty(4096, 4096) @ empty(4096, 4096),
    "transposed": lambda: empty(2048, 1024).T @ empty(1024, 2048).T,
    "int8": lambda: empty(4096, 4096, dtype="uint8").int() @ empty(4096, 4096, dtype="int8").int().T,
    "attention": lambda: Tensor.scaled_dot_product_attention(
        *(empty(4, 16, 4096, 128) for _ in range(3)), is_causal=True
    ),
    "ragged attention": lambda: Tensor.scaled_dot_product_attention(*(empty(2, 8, 1000, 64) for _ in range(3))),
    "long attention": lambda: Tensor.scaled_dot_product_attention(*(empty(8, 32768, 64) for _ in range(3))),
}


@pytest.mark.parametrize("name", LARGE)
def test_only_tiles_of_tensors_pass_through_shared_memory_and_with_no_conflict(name):
    (call,) = td.plan(LARGE[name]()).calls
    assert call.opts[-1].op is OptOps.PIPELINE and "float64" not in call.nest
    shared = re.findall(r"^ *local (\w+): (.*)", call.nest, re.MULTILINE)
    assert shared and all(name.startswith("packed") and kind.endswith("swizzled") for name, kind in shared)
    assert call.bank_conflicts == 0


def test_bank_conflicts_are_counted():
    @td.custom_kernel
    def reversed_column(k, x, row):
        out, tile = k.output(x.shape), k.local((32, row))
        thread, step = k.axis(32, AxisType.LOCAL), k.axis(1, AxisType.LOOP)
        tile[thread, step] = x[thread, step]
        out[thread, step] = tile[31 - thread, step]
        return out

    calls = [td.plan(reversed_column(Tensor.empty(32, 1), row)).calls[-1] for row in (32, 33, 34)]
    assert [call.bank_conflicts for call in calls] == [2 * 31, 0, 2 * 1]


def test_a_softmax_keeps_its_row_in_registers():
    nest = td.plan(Tensor.empty(1024, 8192).softmax()).calls[0].nest
    assert max(map(int, re.findall(r"^ *local \w+: float32\[(\d+)", nest, re.MULTILINE))) <= 32


def test_decoding_gives_every_processor_some_keys():
    cache = empty(1, 4, 32768, 128)
    calls = td.plan(empty(1, 4, 1, 128).scaled_dot_product_attention(cache, cache + 1)).calls
    readers = [call for call in calls if f"bfloat16[{cache.numel()}]" in str(call)]
    blocks = [np.prod([axis.size for axis in call.axes if axis.type is AxisType.GLOBAL]) for call in readers]
    assert len(blocks) == 2 and min(blocks) >= 108


@pytest.mark.parametrize("kinds", [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")])
def test_bytes_are_multiplied_exactly(kinds):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 256, shape).astype(kind) for shape, kind in zip([(40, 272), (24, 272)], kinds))
    result = Tensor(a).int() @ Tensor(b).int().T
    assert "mma_16x8x32" in td.plan(result).calls[0].nest
    assert_same(result, a.astype(np.int32) @ b.T.astype(np.int32))


@pytest.mark.parametrize(("queries", "keys", "width", "is_causal"), [(128, 128, 32, True), (70, 200, 24, False)])
def test_attention_in_registers_and_its_gradients(queries, keys, width, is_causal):
    ours = [
        Tensor(normal(1, count, width, seed=seed), dtype="float16") for seed, count in enumerate([queries, keys, keys])
    ]
    theirs = [torch.tensor(each.numpy()).double().requires_grad_() for each in ours]
    expected = torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=is_causal)
    with Context(PCONTIG=2):
        result = Tensor.scaled_dot_product_attention(*ours, is_causal=is_causal)
        assert "local running" not in td.plan(result).calls[0].nest
        gradients = result.square().sum().gradient(*ours)
        for found, wanted in zip(
            [result, *gradients], [expected, *torch.autograd.grad(expected.square().sum(), theirs)]
        ):
            assert_close(found.float(), wanted.detach(), atol=1e-2)
