"""Where the factors of a product under autocast are rounded: in kernels that would run without it."""

import numpy as np
import pytest

import treadle as td
from treadle import Context, OptOps, Tensor
from treadle.runtime.packing import Packing


def perceptron():
    x, *weights = (Tensor.empty(shape) for shape in [(64, 96), (128, 96), (128,), (32, 128), (32,)])
    loss = x.linear(weights[0].T, weights[1]).gelu().linear(weights[2].T, weights[3]).square().mean()
    return [loss, *loss.gradient(*weights)]


def convolutions():
    x, first, second = (Tensor.empty(shape) for shape in [(2, 16, 14, 14), (16, 16, 3, 3), (16, 16, 3, 3)])
    return [x.conv2d(first).relu().conv2d(second, padding=1)]


@pytest.mark.parametrize("program", [perceptron, convolutions])
@Context(TARGET="avx2", THREADS=2)
def test_rounding_adds_no_kernel_and_little_memory(program):
    plain, mixed = (td.plan(*td.autocast(dtype)(program)()) for dtype in (None, "bfloat16"))
    assert len(mixed.calls) == len(plain.calls)
    assert mixed.scratch_bytes < plain.scratch_bytes + 2**20


@pytest.mark.parametrize("target", ["avx2", "amx"])
def test_attention_and_its_gradient_stay_fused(target):
    q, k, v, seed = (Tensor.empty(4, 4096, 64) for _ in range(4))
    with td.autocast("bfloat16"), Context(TARGET=target, THREADS=2):
        result = q.scaled_dot_product_attention(k, v, is_causal=True)
        plan = td.plan(result, *result.gradient(q, k, v, gradient=seed))
    assert plan.scratch_bytes < 6 * q.nbytes()  # The scores would take 64 times as much.
    assert sum("exp(" in str(call) for call in plan.calls) == 4


@td.autocast("bfloat16")
def two_layers():
    return td.plan((Tensor.empty(256, 256) @ Tensor.empty(256, 256)).relu() @ Tensor.empty(256, 256)).calls


@Context(TARGET="avx2")
def test_a_computed_factor_is_rounded_in_its_epilogue_and_a_stored_one_as_it_is_packed():
    first, second = (
        [line.split()[0] for line in str(call).splitlines() if "bfloat16(" in line] for call in two_layers()
    )
    assert len(first) == 3 and len(second) == 1
    assert second[0].startswith("packed")


@Context(DEV="SIM", TARGET="sm_80")
def test_tensor_cores_take_the_products_and_16_bits_pass_between_them():
    first, second = two_layers()
    assert all(any(opt.op is OptOps.TC for opt in call.opts) for call in (first, second))
    assert "out0: bfloat16" in str(first)


@Context(TARGET="sse2")
def test_a_weight_that_jit_packs_is_rounded_in_its_copy(monkeypatch):
    found, copies = [], Packing.copies
    monkeypatch.setattr(Packing, "copies", lambda *arguments: found.extend(own := copies(*arguments)) or own)
    weight = Tensor.randn(64, 64).realize()
    td.jit(td.autocast("bfloat16")(lambda x: x @ weight.T))(Tensor.randn(32, 64).realize())
    (copy,) = found
    expected = np.sort(weight.bfloat16().float().numpy(), axis=None)
    np.testing.assert_array_equal(np.sort(copy.memory.array(np.float32, (64 * 64,))), expected)
