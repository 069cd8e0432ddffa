"""Reductions that need an earlier one read large inputs once, and keep their values."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle import Tensor

rng = np.random.default_rng(0)
LAYOUTS = {"all": ((1531, 1401), None), "columns": ((70_001, 33), 0), "few rows": ((2, 1 << 20), 1)}


def passes_over_input(result):
    return sum(line.count("input0") for line in str(td.plan(result)).splitlines())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_variance_takes_one_pass_and_survives_a_large_mean(layout):
    shape, axis = LAYOUTS[layout]
    array = (rng.standard_normal(shape) + 3_000).astype(np.float32)
    variance, mean = Tensor(array).realize().var_mean(axis)
    both = mean.stack(variance)
    assert passes_over_input(both) == (1 if layout == "few rows" else 2)  # The second reads a last, short block.
    wide = array.astype(np.float64)
    np.testing.assert_allclose(both.numpy(), [wide.mean(axis), wide.var(axis, ddof=1)], rtol=3e-5)


@pytest.mark.parametrize(
    "shape, axis, dynamic", [((1000, 3), 0, False), ((1000, 3), 0, True), ((70_001, 33), 0, False)]
)
def test_variance_survives_a_spread_below_the_rounding_error_of_the_mean(shape, axis, dynamic):
    array = (101_325.3 + 0.05 * rng.standard_normal(shape)).astype(np.float32)
    array[:, 0], array[:, 1] = 0.1, 1e30
    found = td.jit(lambda x: x.var(axis), dynamic=dynamic)(Tensor(array))
    np.testing.assert_allclose(found.numpy(), array.astype(np.float64).var(axis, ddof=1), rtol=3e-5)


@pytest.mark.parametrize("name, dtype", [("argmax", "float32"), ("argmin", "float16"), ("argmax", "int64")])
def test_the_first_of_equal_extremes_wins_across_blocks(name, dtype):
    array = rng.integers(-900, 900, (4, 1 << 20)).astype(dtype)
    if dtype != "int64":
        array[1, [70_000, 900_000]], array[2], array[3, -1] = np.nan, -np.inf, np.inf
    result = getattr(Tensor(array).realize(), name)(1)
    assert passes_over_input(result) == 1
    np.testing.assert_array_equal(result.numpy(), getattr(array, name)(1))


def test_logsumexp_keeps_its_values_beside_infinite_blocks():
    array = (rng.standard_normal((1 << 18, 8)) * 5 - 300).astype(np.float32)
    array[:100_000, 1], array[:, 2], array[777, 3], array[5, 4] = -np.inf, -np.inf, np.inf, np.nan
    result = Tensor(array).realize().logsumexp(0)
    assert passes_over_input(result) == 1
    np.testing.assert_allclose(result.numpy(), torch.tensor(array).double().logsumexp(0).numpy(), rtol=1e-6)


def test_integer_deviations_are_not_merged():
    array = rng.integers(0, 9, 1 << 21, np.int32)
    x = Tensor(array).realize()
    deviations = x - x.sum(keepdim=True).div(array.size, rounding_mode="trunc")
    assert (deviations * deviations).sum().item() == ((array - array.sum() // array.size) ** 2).sum()


def test_a_transposed_row_that_fits_in_cache_is_not_cut_into_blocks():
    assert len(td.plan(Tensor.empty(16384, 1024).T.layernorm(0).T).calls) == 1
