"""The code for other processors is right, and its register tiles stay in registers.

`make test-cpus` runs every program, aarch64 code under an emulator too. `make check-spills` checks every tile.
"""

import contextlib
import os
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from robustness import emulated_arm
from tensor.oracle import normal

import treadle as td
from treadle import Tensor, Variable
from treadle.backends.llvm import compiler as llvm
from treadle.runtime import kernels
from treadle.targets.target import runs_here, target_for

IS_LONG = bool(os.environ.get("CPUS_LONG"))
TARGETS = ["sse2", "avx2", "avx512", "neon"]
EDGES = np.resize(np.array([np.nan, np.inf, -np.inf, -0.0, 1e-40, 65519, 65520, 3e38, 2.5, -3.5, 1e-7], np.float32), 67)


def data(*shape, dtype=np.float32, scale=1):
    return Tensor((normal(*shape) * scale).astype(dtype))


def attention(length, width):
    query, key, value = (Tensor(normal(1, 2, length, width, seed=seed)) for seed in range(3))
    return query.scaled_dot_product_attention(key, value, is_causal=True)


def convolution_and_gradients():
    x, weight = data(2, 5, 13, 17), data(7, 5, 3, 3)
    y = x.conv2d(weight, padding=1).relu().max_pool2d()
    return [y, *y.sum().gradient(x, weight)]


def integers(dtype):
    a, b = (
        Tensor((normal(131, seed=seed) * scale).astype(np.int64).astype(dtype)) for seed, scale in enumerate((1e9, 3))
    )
    return [(a // b) ^ (a % b) ^ (a * a) ^ (a >> 3), a.max(), a.argmax(), a.float()]


def in_place():
    weight = data(67, 45)
    weight -= data(31, 67).T @ data(31, 45)
    weight[3:9, ::2] = 0
    return [weight]


PROGRAMS = {
    "product": lambda: [data(131, 259) @ data(259, 77)],
    "float64 product": lambda: [data(37, 53, dtype=np.float64) @ data(41, 53, dtype=np.float64).T],
    "16-bit weights": lambda: [
        data(3, 263) @ data(71, 263, dtype=dtype).float().T for dtype in (np.float16, ml_dtypes.bfloat16)
    ],
    "rows": lambda: [data(67, 301).softmax(1), data(67, 301).layernorm(), data(67, 301).sum(0)],
    "attention": lambda: [attention(200, 16)],
    "convolution": convolution_and_gradients,
    "maths": lambda: [(x := data(203)).exp() + x.sin() + x.tanh() + x.erf() + x.abs().log() + x.abs() ** x],
    "float64 maths": lambda: [(x := data(203, dtype=np.float64)).exp() + x.sin() + x.abs() ** x + x % 0.3],
    "edges": lambda: [
        *((x := Tensor(EDGES)).cast(dtype) for dtype in ("float16", "bfloat16", "int32", "uint8", "int64")),
        *(x.relu(), x.minimum(1), x.max(), x.floor(), x.round(), x.double().half()),
    ],
    "int8": lambda: integers(np.int8),
    "uint32": lambda: integers(np.uint32),
    "int64": lambda: integers(np.int64),
    "movement": lambda: [
        (x := data(67, 45)).T.contiguous(),
        x.flip(1).pad(((1, 2), (3, 0))) + 1,
        x[Tensor([5, 0, 66])].cumsum(1),
        x[: Variable("n", 1, 67).bind(29)].max(0),
    ],
    "in place": in_place,
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    assert emulated_arm.is_installed(), f"aarch64 code needs an emulator. On Debian: {emulated_arm.INSTALL}"
    return emulated_arm.Emulator(tmp_path_factory.mktemp("arm"))


@pytest.mark.parametrize("name", PROGRAMS if IS_LONG else ["edges"])
@pytest.mark.parametrize("target", TARGETS if IS_LONG else ["sse2"])
def test_code_agrees_with_the_reference(target, name, request, monkeypatch):
    is_emulated = target == "neon" and not runs_here(target_for(target, 1))
    if is_emulated:
        monkeypatch.setattr(kernels, "simulate", emulator := request.getfixturevalue("emulator"))
        launches = emulator.launches
    elif not runs_here(target_for(target, 1)):
        pytest.skip(f"this CPU cannot run {target} code")
    with td.Context(DEV="REF"):
        expected = [result.numpy() for result in PROGRAMS[name]()]
    with td.Context(DEV="SIM" if is_emulated else "CPU", TARGET=target, THREADS=emulated_arm.THREADS):
        results = [result.numpy() for result in PROGRAMS[name]()]
    for result, wanted in zip(results, expected, strict=True):
        if name == "edges" or result.dtype.kind in "iu":
            assert (result.dtype, str(result.tolist())) == (wanted.dtype, str(wanted.tolist()))
        else:
            tolerance = 100 * np.finfo(result.dtype).eps
            np.testing.assert_allclose(result, wanted, tolerance, tolerance * np.abs(wanted).max(), strict=True)
    assert not is_emulated or emulator.launches > launches


def empty(*shape, dtype="float32"):
    return Tensor.empty(*shape, dtype=dtype)


def with_gradients(function, *operands):
    result = function(*operands)
    return [result, *result.gradient(*operands, gradient=empty(*result.shape))]


TILED = {
    "square": lambda: [empty(1024, 1024) @ empty(1024, 1024)],
    "awkward": lambda: [empty(257, 1031) @ empty(1031, 523)],
    "float64": lambda: [empty(512, 512, dtype="float64") @ empty(512, 512, dtype="float64")],
    "linear": lambda: with_gradients(lambda x, w: x @ w.T, empty(256, 384), empty(1536, 384)),
    "one row": lambda: [empty(1, 2048) @ empty(2048, 2048).T, empty(1, 2048) @ empty(2048, 2048)],
    "bfloat16": lambda: [empty(rows, 576) @ empty(1536, 576, dtype="bfloat16").float().T for rows in (1, 4, 128)],
    "float16": lambda: [empty(rows, 576) @ empty(1536, 576, dtype="float16").float().T for rows in (1, 4, 128)],
    "convolution": lambda: with_gradients(
        lambda x, w: x.conv2d(w, padding=1), empty(8, 64, 28, 28), empty(64, 64, 3, 3)
    ),
    "attention": lambda: [Tensor.scaled_dot_product_attention(*(empty(1, 8, 1024, 64) for _ in range(3)))],
}
PRODUCT = re.compile(r"\t(v?mulp[sd]|vfmadd\w+p[sd]|fmla\tv|fmul\tv)")
CLAMP = re.compile(r"\t(v?min[ps]s|fcmgt)")
"""It marks a loop of exponentials, which is no register tile. Those keep some of their many constants on the stack."""
SPILL = re.compile(r"(%[xyz]mm|\t[qd]\d).*(Spill|Reload)")


def spills(source, target):
    """For each innermost loop that multiplies vectors, how often it spills or reloads one, by LLVM's own comments."""
    with contextlib.closing(llvm._Compilation(source, target)) as compilation:
        compilation.machine.set_asm_verbosity(True)
        text = compilation.machine.emit_assembly(compilation.optimised())
        compilation.machine.set_asm_verbosity(False)
    blocks = re.split(r"^(?=\.?LBB\w+:|\S+ %bb\.\d+:)", text, flags=re.MULTILINE)
    loops = {re.search(r"BB\w+", block)[0]: block for block in blocks if "This Inner Loop Header" in block}
    for block in blocks:
        if (header := re.search(r"in Loop: Header=(\w+)", block)) and header[1] in loops:
            loops[header[1]] += block
    return [len(SPILL.findall(loop)) for loop in loops.values() if PRODUCT.search(loop) and not CLAMP.search(loop)]


@pytest.mark.parametrize("name", TILED if IS_LONG else ["square"])
@pytest.mark.parametrize("target", TARGETS if IS_LONG else ["avx2", "avx512", "neon"])
def test_register_tiles_do_not_spill(target, name):
    with td.Context(TARGET=target, THREADS=2):
        calls = td.plan(*TILED[name]()).calls
    found = {call.name: spills(call.source, target_for(target, 2)) for call in calls}
    assert any(found.values()), "no inner loop was recognised"
    assert not {kernel: counts for kernel, counts in found.items() if any(counts)}


@pytest.mark.parametrize("target", TARGETS if IS_LONG else ["avx2"])
def test_a_tile_that_is_too_large_is_seen_to_spill(target, monkeypatch):
    real = target_for(target, 1)
    monkeypatch.setattr(kernels, "target_of", lambda *_: replace(real, registers=4 * real.registers))
    (call,) = td.plan(*TILED["square"]()).calls
    assert any(spills(call.source, real))
