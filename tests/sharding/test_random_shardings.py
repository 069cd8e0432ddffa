"""Programs and methods give NumPy's and one device's results, however their inputs are sharded."""

import functools
import os
import random

import numpy as np
import pytest
from fuzz.loops import ROWS, WIDTH, program, python_loop, python_scan
from fuzz.shardings import failure, group, random_placement
from tensor.composite_methods import COMPOSITE_CASES, EDGES
from tensor.methods import BASIC_CASES
from tensor.oracle import assert_close

import treadle as td
from treadle import Context, Tensor

ROUNDS = int(os.environ.get("SHARDINGS_PER_METHOD", 0))
"""`make test-sharding-long` tries every case this often. Otherwise each method's main case is tried once."""
CASES = [case for case in (*BASIC_CASES, *COMPOSITE_CASES, *EDGES) if case.inputs and (ROUNDS or case.is_compiled)]
READING = ("numpy", "item", "tolist", "data")
"""These need values, which a trace does not have."""


@pytest.mark.parametrize(("kind", "seeds"), [("REF", range(54)), ("CPU", range(100, 106))])
def test_random_programs_match_numpy(kind, seeds):
    for seed in seeds:
        assert not (report := failure(seed, kind, steps=12 if kind == "REF" else 7)), report


@pytest.mark.parametrize("seed", range(ROUNDS * 30 or 6))
@Context(DEV="REF")
def test_random_loops_and_their_gradients_match_python_loops(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    shapes = [(WIDTH,), (WIDTH,), (WIDTH, WIDTH), (ROWS, WIDTH, WIDTH), (ROWS, WIDTH), (WIDTH,)]
    arrays, count = [rng.standard_normal(shape) * 0.5 for shape in shapes], draw.randint(1, ROWS)
    devices = group("CPU" if seed % 10 == 9 else "REF", draw.randint(2, 3))

    def results(scan, loop, tensors):
        for tensor in tensors[:4]:
            tensor.requires_grad = True
        found = program(seed, scan, loop, count, seed % 3 == 0, *tensors)
        Tensor.realize(*found)
        return [*found, *tensors]

    plain = [[Tensor(array, dtype="float64") for array in arrays] for _ in range(2)]
    sharded = [each.shard(devices, *random_placement(draw, each.shape, len(devices))) for each in plain[0]]
    for found, expected in zip(results(td.scan, td.loop, sharded), results(python_scan, python_loop, plain[1])):
        assert_close(found, expected.numpy(), 1e-8, 1e-10)


def _with_gradients(case, tensors):
    floats = [tensor for tensor in tensors if tensor.dtype.is_float]
    for tensor in floats:
        tensor.requires_grad = True
    results = case.ours(*tensors)
    results = list(results) if isinstance(results, tuple | list) else [results]
    terms = [(each * _weights(each)).sum().float().to("REF") for each in results if each.requires_grad]
    if terms:
        sum(terms).backward()
    return results + [tensor.grad for tensor in floats if tensor.grad is not None]


def _weights(like):
    """Eighths in no simple order, whose shape stays symbolic in a trace."""
    places = Tensor.arange(like.numel(), device=like.device).reshape(like.shape)
    return ((places * places + 3 * places) % 11 % 8 + 1).cast(like.dtype) / 8


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.method)
@Context(DEV="REF")
def test_methods_and_their_gradients_match_one_device(case):
    rng, draw = np.random.default_rng(0), random.Random(CASES.index(case))
    arrays = [np.asarray(make(rng)) for make in case.inputs]
    expected = _with_gradients(case, [Tensor(array) for array in arrays])
    for turn in range(ROUNDS or 1):
        devices = group("REF", draw.randint(2, 4))
        placements = [random_placement(draw, array.shape, len(devices)) for array in arrays]
        tensors = [Tensor(array).shard(devices, *placement) for array, placement in zip(arrays, placements)]
        function = functools.partial(_with_gradients, case)
        is_dynamic = (CASES.index(case) + turn) % 6 == 0 and case.method not in READING
        results = (td.jit(function, dynamic=True) if is_dynamic else function)(tensors)
        Tensor.realize(*results)
        for result, wanted in zip(results, expected, strict=True):
            values = wanted.numpy()
            tolerance = 0 if not wanted.dtype.is_float else 1e-5 if wanted.dtype.itemsize > 2 else 1e-2
            scale = np.abs(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)).max(initial=1)
            assert result.dtype is wanted.dtype
            assert_close(result, values, tolerance, tolerance * scale, str(placements))
