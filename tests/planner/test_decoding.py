"""A value that is decoded from integer codes is decoded where a product reads it, and never stored."""

import numpy as np
import pytest

import treadle as td
from treadle import Tensor

rng = np.random.default_rng(0)
OUTPUTS, INPUTS = 1024, 1024


def four_bit_weight():
    """A format of the user's own, as a lazy tensor and as floats."""
    codes = rng.integers(0, 256, (OUTPUTS, INPUTS // 32, 1, 16), np.uint8)
    scales = rng.standard_normal((OUTPUTS, INPUTS // 32, 1, 1)).astype(np.float16)
    shifts = Tensor.arange(2).reshape(2, 1) * 4
    lazy = Tensor(scales).float() * ((Tensor(codes).int() >> shifts & 15) - 8).float()
    floats = scales.astype(np.float64) * (np.concatenate([codes & 15, codes >> 4], 2) - 8.0)
    return lazy.reshape(OUTPUTS, INPUTS), floats.reshape(OUTPUTS, INPUTS)


@pytest.mark.parametrize("rows", [1, 3, 70])
def test_a_product_and_its_gradient_store_no_floats(rows):
    weight, floats = four_bit_weight()
    array = rng.standard_normal((rows, INPUTS)).astype(np.float32)
    x = Tensor(array, requires_grad=True).realize()
    y = x @ weight.T
    (gradient,) = y.square().sum().gradient(x)
    plan = td.plan(y, gradient)
    assert len(plan.calls) <= 3 and plan.scratch_bytes < floats.size * 2
    np.testing.assert_allclose(y.numpy(), array @ floats.T, atol=2e-3)
    expected = 2 * array @ floats.T @ floats
    np.testing.assert_allclose(gradient.numpy(), expected, atol=1e-5 * abs(expected).max())


def test_jit_captures_the_codes_and_sees_a_new_weight():
    weight, floats = four_bit_weight()
    traces = []

    @td.jit
    def layer(x):
        traces.append(x)
        return x @ weight.T

    array = rng.standard_normal((1, INPUTS)).astype(np.float32)
    for _ in range(2):
        np.testing.assert_allclose(layer(Tensor(array)).numpy(), array @ floats.T, atol=2e-3)
    assert weight._value.buffer is None and len(traces) == 1
    for _ in range(6):
        other, floats = four_bit_weight()
        weight.replace(other)
        np.testing.assert_allclose(layer(Tensor(array)).numpy(), array @ floats.T, atol=2e-3)
    assert len(traces) == 5


@pytest.mark.parametrize("rows, format", [(1, "q4_k"), (2, "q4_0"), (3, "q8_0")])
def test_few_rows_sum_a_block_before_they_scale_it(rows, format):
    blocks = td.nn.Blocks.quantize(Tensor(rng.standard_normal((80, 1280)).astype(np.float32)), format)
    array = rng.standard_normal((rows, 1280)).astype(np.float32)
    result = Tensor(array) @ blocks.dequantize().T
    assert "partial_sums" in str(td.plan(result).calls[-1].nest)
    np.testing.assert_allclose(result.numpy(), array @ blocks.dequantize().numpy().astype(float).T, atol=1e-4)


def test_fused_quantised_layers_take_rows_in_tiles():
    first, second = td.nn.Linear(64, 256), td.nn.Linear(256, 64)
    td.nn.quantize([first, second], "q4_0")
    x = Tensor(rng.standard_normal((40, 64)).astype(np.float32))
    with td.Context(PCONTIG=2):
        result = second(first(x).relu())
        assert any(opt.op is td.OptOps.DEMOTE for opt in td.plan(result).calls[-1].opts)
        actual = result.numpy()
    with td.Context(PCONTIG=0):
        np.testing.assert_allclose(actual, second(first(x).relu()).numpy(), atol=1e-5)
