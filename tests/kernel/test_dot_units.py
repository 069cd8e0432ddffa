"""Sums of narrow products run on a CPU's matrix units, and integer sums stay exact."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from emulation.tiles import TileEmulator
from robustness import emulated_arm

import treadle as td
from treadle import Context, KernelOptError, Opt, OptOps, Tensor
from treadle.backends.llvm.compiler import assembly
from treadle.runtime import kernels, unit_checks
from treadle.targets.dot_units import DOT_UNITS
from treadle.targets.target import runs_here, target_for

rng = np.random.default_rng(0)


def codes(dtype, *shape):
    """With rows and columns of the extremes, which would saturate a careless sum."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
    values[0], values[..., 0] = limits.max, limits.min or limits.max
    return values


def halves(*shape):
    return rng.standard_normal(shape).astype(ml_dtypes.bfloat16)


def instructions(result, target):
    sources = [call.source for call in td.plan(result).calls]
    return "".join(assembly(source, target_for(target, 2)) for source in sources if "@llvm." in source)


@pytest.mark.parametrize(
    "target, left, right, rows, instruction",
    [
        ("sse2", "uint8", "int8", 7, "pmaddwd"),
        ("avx2", "int8", "int8", 7, "vpmaddwd"),
        ("avx512", "uint8", "uint8", 7, "vpmaddwd"),
        ("avxvnni", "int8", "int8", 7, "vpdpbusd"),
        ("avxvnni", "uint8", "int8", 1, "vpdpwssd"),
        ("avx512vnni", "int8", "uint8", 7, "vpdpbusd"),
        ("amx", "uint8", "int8", 35, "tdpbusd"),
        ("amx", "int8", "int8", 35, "tdpbssd"),
        ("amx", "uint8", "uint8", 35, "tdpbuud"),
        ("neondot", "uint8", "int8", 7, "dot"),
    ],
)
def test_a_quantised_product_is_exact_on_each_unit(target, left, right, rows, instruction):
    a, b, p, q = codes(left, rows, 134), codes(right, 134, 37), codes(left, 2)[1], codes(right, 37)
    with Context(DEV="CPU" if runs_here(target_for(target, 2)) else "SIM", TARGET=target, THREADS=2):
        result = (Tensor(a).int() - Tensor(p).int()) @ (Tensor(b).int() - Tensor(q).int())
        assert instruction in instructions(result, target)
        np.testing.assert_array_equal(result.numpy(), (a.astype(int) - p) @ (b.astype(int) - q))


@pytest.mark.parametrize("mask, saturates", [(127, False), (255, True)])
def test_pairs_of_bytes_are_multiplied_only_where_they_cannot_saturate(mask, saturates):
    a, b = codes("uint8", 1, 512), codes("int8", 24, 512)
    with Context(DEV="SIM", TARGET="avx2"):
        result = ((Tensor(a).int() & mask) * Tensor(b).int()).sum(1)
        assert ("vpmaddubsw" in str(td.plan(result).calls[-1])) != saturates
        np.testing.assert_array_equal(result.numpy(), ((a & mask) * b.astype(int)).sum(1))


@pytest.mark.parametrize("target", ["host", "amx"])
def test_a_padded_integer_convolution_is_exact(target):
    x, w = codes("uint8", 1, 32, 9, 18), codes("int8", 16, 32, 3, 3)
    with Context(DEV="CPU" if target == "host" else "SIM", TARGET=target):
        result = (Tensor(x).int() - 77).conv2d(Tensor(w).int(), padding=1)
        assert any(opt.op is OptOps.TC for opt in td.plan(result).calls[-1].opts)
        expected = torch.conv2d(torch.tensor(x).double() - 77, torch.tensor(w).double(), padding=1)
        np.testing.assert_array_equal(result.numpy(), expected.numpy())


def test_jit_keeps_a_weight_as_words_at_any_number_of_rows():
    b = codes("int8", 256, 64)
    weight = Tensor(b).realize()
    layer = td.jit(lambda x: (x.int() - 3) @ weight.int(), dynamic=True)
    for rows in (33, 40):
        a = codes("uint8", rows, 256)
        np.testing.assert_array_equal(layer(Tensor(a)).numpy(), (a.astype(int) - 3) @ b)
    weight.assign(Tensor(b // 2))
    np.testing.assert_array_equal(layer(Tensor(a)).numpy(), (a.astype(int) - 3) @ (b // 2))


def product():
    a, b = halves(50, 200), halves(41, 200)
    return Tensor(a).float() @ Tensor(b).float().T, a.astype(float) @ b.astype(float).T, 1


def convolution():
    x, w = halves(1, 32, 6, 20), halves(24, 32, 3, 3)
    expected = torch.conv2d(*(torch.tensor(each.astype(float)) for each in (x, w)), padding=1)
    return Tensor(x).float().conv2d(Tensor(w).float(), padding=1), expected.numpy(), 1


def attention():
    arrays = [halves(1, 1, 150, 32) for _ in range(3)]
    exact = (torch.tensor(each.astype(float)) for each in arrays)
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)
    return Tensor.scaled_dot_product_attention(*map(Tensor, arrays), is_causal=True), expected.numpy(), 2


@pytest.mark.parametrize("is_simulated", [True, False], ids=["simulated", "emulated"])
@pytest.mark.parametrize("program", [product, convolution, attention])
def test_bfloat16_products_run_on_tiles(program, is_simulated, monkeypatch):
    emulator = TileEmulator()
    if not is_simulated:
        monkeypatch.setattr(kernels, "simulate", emulator)
    with Context(DEV="SIM", TARGET="amx", THREADS=2 + is_simulated, PCONTIG=2):
        result, expected, products = program()
        call = td.plan(result).calls[-1]
        assert sum(opt.op is OptOps.TC for opt in call.opts) == products
        assert is_simulated or "tdpbf16ps" in assembly(call.source, target_for("amx", 2))
        tolerance = 2e-2 if program is attention else 1e-4  # Attention rounds its weights and its result.
        np.testing.assert_allclose(result.float().numpy(), expected, atol=tolerance)
    assert is_simulated or emulator.products


@pytest.mark.parametrize("program", [product, convolution, attention])
def test_bfloat16_products_run_on_pairs(program):
    device = "CPU" if runs_here(target_for("avx512bf16", 2)) else "SIM"
    with Context(DEV=device, TARGET="avx512bf16", THREADS=2, PCONTIG=2):
        result, expected, products = program()
        call = td.plan(result).calls[-1]
        assert sum(opt.op is OptOps.TC for opt in call.opts) == products
        np.testing.assert_allclose(result.float().numpy(), expected, atol=2e-2 if program is attention else 1e-4)


def test_sdot_runs_under_an_emulator(tmp_path, monkeypatch):
    assert emulated_arm.is_installed(), f"aarch64 code needs an emulator. On Debian: {emulated_arm.INSTALL}"
    emulator = emulated_arm.Emulator(tmp_path, target_for("neondot", emulated_arm.THREADS), "max")
    monkeypatch.setattr(kernels, "simulate", emulator)
    a, b = codes("int8", 9, 70), codes("int8", 70, 21)
    with Context(DEV="SIM", TARGET="neondot", THREADS=emulated_arm.THREADS):
        result = Tensor(a).matmul(Tensor(b), dtype="int32")
        assert "sdot" in instructions(result, "neondot")
        np.testing.assert_array_equal(result.numpy(), a.astype(int) @ b)
    assert emulator.launches


@pytest.mark.parametrize("unit", DOT_UNITS, ids=lambda unit: f"{unit}-{unit.feature}")
def test_each_unit_compiles_to_its_instruction(unit):
    targets = (target_for(name, 1) for name in ("sse2", "avx2", "avx512", "avxvnni", "avx512bf16", "amx", "neondot"))
    target = next(each for each in targets if unit in each.dot_units)
    source = kernels.render(kernels.lower(unit_checks._product(unit, target)), target)
    assert unit.name.removeprefix("v") in assembly(source, target)
    assert not runs_here(target) or unit_checks._is_right(unit, target)


def test_a_unit_that_fails_its_check_is_left_out_with_a_warning():
    host = target_for("host", 2)
    unit = next(each for each in host.dot_units if each.template and each.left is td.dtypes.int16)
    broken = replace(unit, template=(*unit.template, ("i32", f"add <{unit.lanes} x i32> {{last.name}}, splat (i32 1)")))
    (call,) = td.plan(Tensor.empty(16, 64, dtype="int16").int() @ Tensor.empty(64, 32, dtype="int16").int()).calls
    request = call._request._replace(target=replace(host, dot_units=(broken,)))
    with pytest.warns(UserWarning, match="wrong product"):
        assert not any(opt.op is OptOps.TC for opt in kernels.optimised(request).opts)
    with pytest.raises(td.DeviceError, match="wrong results"):
        kernels.optimised(request._replace(opts=(Opt(OptOps.TC, 0, (0, 0, 1)),)))


@pytest.mark.parametrize(
    "dtype, terms, reason",
    [("float32", 32, "only where that is exact"), ("bfloat16", 20, "multiple of 32"), ("bfloat16", 32, "STAGE each")],
)
def test_refusals_name_the_condition(dtype, terms, reason):
    with Context(TARGET="amx"), pytest.raises(KernelOptError, match=reason):
        a, b = Tensor.empty(16, terms, dtype=dtype), Tensor.empty(terms, 16, dtype=dtype)
        print(td.plan((a.float() @ b.float()).contiguous(opts=[Opt(OptOps.TC, 0, (0, 0, 1))])).calls[-1])
