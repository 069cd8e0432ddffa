"""The schedules that the heuristics choose are right at any size and for every target, and use the machine."""

import math

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, Tensor, Variable, dtypes
from treadle.backends.llvm.compiler import assembly
from treadle.targets.target import runs_here, target_for


@pytest.fixture(params=["host", "avx2", "sse2"])
def target(request):
    if not runs_here(chosen := target_for(request.param, 3)):
        pytest.skip(f"this CPU cannot run {request.param} code")
    with td.Context(TARGET=request.param, THREADS=3):
        yield chosen


def roles(result):
    return {axis.type for call in td.plan(result).calls for axis in call.axes}


def assert_sum_close(result, expected, terms):
    assert_close(result, expected, atol=4e-6 * math.sqrt(terms))


PRODUCTS = {
    "tiny": ((2, 3), (3, 5), False),
    "prime": ((31, 37), (37, 41), False),
    "outer": ((67, 1), (1, 33), False),
    "threaded and blocked": ((131, 1031), (1031, 257), True),
    "few rows": ((3, 521), (521, 1031), True),
    "few columns": ((1031, 521), (521, 3), True),
    "matrix by vector": ((1031, 521), (521,), True),
    "vector by matrix": ((521,), (521, 1031), True),
    "batched": ((5, 3, 29, 67), (3, 67, 53), True),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_product(target, name):
    *shapes, is_large = PRODUCTS[name]
    left, right = (normal(*shape) for shape in shapes)
    result = Tensor(left) @ Tensor(right)
    assert not is_large or {AxisType.THREAD, AxisType.VECTOR} <= roles(result)
    assert_sum_close(result, left.astype(float) @ right, left.shape[-1])


def test_product_of_transposes(target):
    left, right = normal(301, 47), normal(71, 301)
    assert_sum_close(Tensor(left).T @ Tensor(right).T, left.T.astype(float) @ right.T, 301)


@pytest.mark.parametrize(("rows", "dtype"), [(1, dtypes.bfloat16), (2, dtypes.float16), (53, dtypes.bfloat16)])
def test_16_bit_weights_are_widened_inside_the_product(target, rows, dtype):
    inputs, weight = normal(rows, 263), normal(331, 263).astype(dtype.numpy)
    result = Tensor(inputs) @ Tensor(weight).float().T
    assert len(td.plan(result).calls) == 1
    assert_sum_close(result, inputs @ weight.astype(float).T, 263)


def test_product_with_every_size_variable(target):
    limits, compiled = (70, 600, 90), set()
    for sizes in [limits, (1, 1, 1), (13, 257, 33), (69, 0, 17)]:
        left, right = np.full(limits[:2], np.nan, np.float32), np.full(limits[1:], np.nan, np.float32)
        rows, terms, columns = sizes
        left[:rows, :terms], right[:terms, :columns] = normal(rows, terms), normal(terms, columns)
        expected = left[:rows, :terms].astype(float) @ right[:terms, :columns]
        rows, terms, columns = (Variable(name, 0, high).bind(size) for name, high, size in zip("mkn", limits, sizes))
        assert_sum_close(Tensor(left)[:rows, :terms] @ Tensor(right)[:terms, :columns], expected, limits[1])
        compiled.add(td.counters.compiled)
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("shape", "axes"), [((521, 1031), (1,)), ((521, 1031), (0,)), ((67, 131, 37), (0, 2)), ((70_001, 3), (1,))]
)
def test_sum(target, shape, axes):
    values = normal(*shape)
    result = Tensor(values).sum(axes)
    assert {AxisType.THREAD, AxisType.VECTOR} <= roles(result)
    assert_sum_close(result, values.sum(axes, dtype=float), math.prod(shape[axis] for axis in axes))


@pytest.mark.parametrize("axis", [0, 1])
def test_padding_takes_no_part_in_a_maximum_of_variable_size(target, axis):
    values = -np.abs(normal(211, 307))
    for size in (1, 100, 211):
        n = Variable("n", 1, 211).bind(size)
        assert_same(Tensor(values)[:n, : n + 96].max(axis), values[:size, : size + 96].max(axis))


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [((521, 1031), (1, 0), np.float32), ((37, 3, 67), (2, 1, 0), np.float64), ((131, 61), (1, 0), np.int8)],
)
def test_transpose(target, shape, order, dtype):
    values = (normal(*shape) * 20).astype(dtype)
    result = Tensor(values).permute(order).contiguous()
    # With two lanes, the shuffles may cost more than they save.
    assert AxisType.VECTOR in roles(result) or target.vector_bytes <= 2 * values.itemsize
    assert_same(result, values.transpose(order))


def test_small_kernels_and_single_threads_use_no_pool():
    with td.Context(THREADS=8):
        assert AxisType.THREAD not in roles(Tensor(normal(16, 16)) @ Tensor(normal(16, 16)))
    with td.Context(TARGET="avx2", THREADS=1):
        assert AxisType.THREAD not in roles(Tensor(normal(512, 512)) @ Tensor(normal(512, 512)))


@pytest.mark.parametrize(
    ("name", "instruction"), [("neon", "fmla\tv"), ("sse2", "mulps"), ("avx2", "%ymm"), ("avx512", "%zmm")]
)
def test_every_target_gets_vector_instructions(name, instruction):
    x, weight = Tensor(normal(61, 131)), Tensor(normal(97, 131).astype(np.float16))
    with td.Context(TARGET=name, THREADS=2):
        for call in td.plan((x @ weight.float().T).softmax(1)).calls:
            assert instruction in assembly(call.source, target_for(name, 2))


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2)])
def test_a_depthwise_convolution_pads_inside_its_kernel(target, taps, stride):
    x, w = normal(3, 20, 43, 38), normal(20, 1, taps, taps)
    options = {"groups": 20, "stride": stride, "padding": taps // 2}
    result = Tensor(x).conv2d(Tensor(w), **options)
    (call,) = td.plan(result).calls
    assert "gather" not in call.source
    assert_sum_close(result, torch.conv2d(torch.tensor(x), torch.tensor(w), **options), taps * taps)


def test_a_register_tile_fetches_its_results_and_the_next_block_to_pack(target):
    (call,) = td.plan(Tensor.empty(64, 4096) @ Tensor.empty(4096, 1024)).calls
    assert "prefetch out0" in call.nest and "prefetch in1" in call.nest
