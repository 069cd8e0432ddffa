"""The steps of a Python loop that is read only at its end share their kernels."""

import numpy as np
import pytest

import treadle as td
from treadle import Context, Tensor

rng = np.random.default_rng(0)


def distinct_kernels(tensor):
    return len({call._call.kernel for call in td.plan(tensor).calls})


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint64"])
def test_writes_of_other_numbers_to_other_places(dtype):
    expected = np.zeros(30, dtype)
    y = Tensor(expected)
    for i in range(30):
        expected[i] = y[i] = 4 * i if "int" in dtype else -(i**0.5)
    assert distinct_kernels(y) <= 2
    assert y.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize(("device", "target"), [("CPU", "host"), ("SIM", "avx2"), ("SIM", "sm_80")])
def test_steps_of_other_extents_and_strides(device, target):
    with Context(DEV=device, TARGET=target):
        column, expected = rng.standard_normal((2, 5, 1)).astype(np.float32)
        y, x, sums, wanted = Tensor(expected), Tensor(column), [], []
        for i in range(1, 25):
            y = (y * (1 / i)).cat(x, dim=1).contiguous()
            expected = np.concatenate([expected * np.float32(1 / i), column], 1)
            sums.append(y.flip(1)[:, ::2].sum(1).contiguous())
            wanted.append(expected[:, ::-2].sum(1))
        result = Tensor.stack(sums)
        assert distinct_kernels(result) <= 12
        np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("step", [1, 1500])
def test_long_scans_of_other_lengths_keep_their_own_ends(step):
    arrays = [rng.integers(0, 9, 100_003 + number * step, np.int32) for number in range(8)]
    sums = [Tensor(array).cumsum(0) for array in arrays]
    Tensor.realize(*sums)
    for array, total in zip(arrays, sums):
        np.testing.assert_array_equal(total.numpy(), array.cumsum())


def test_a_tensor_that_grows_is_stored_when_something_reads_it():
    rows = rng.standard_normal((40, 7)).astype(np.float32)
    cache = Tensor(rows[:20])
    for i in range(20, 40):
        if i == 30:
            td.counters.reset()
        cache = cache.cat(Tensor(rows[i : i + 1]))
        np.testing.assert_allclose(cache.sum(0).numpy(), rows[: i + 1].sum(0), rtol=1e-4, atol=1e-5)
    assert td.counters.compiled == 0
