import numpy as np
import pytest
import torch
from tensor.methods import CASES
from tensor.oracle import assert_close, assert_same

from treadle import Tensor


def _as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _precise(array):
    """PyTorch computes in 64 bits, so that the tolerance covers our rounding alone."""
    return torch.from_numpy(array.astype({"f": np.float64, "i": np.int64, "b": bool}[array.dtype.kind]))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.method)
def test_method_matches_pytorch(case):
    rng = np.random.default_rng(0)
    arrays = [make(rng) for make in case.inputs]
    results = _as_tuple(case.ours(*map(Tensor, arrays)))
    Tensor.realize(*results)
    for result, expected in zip(results, _as_tuple(case.theirs(*map(_precise, arrays))), strict=True):
        assert result.dtype.is_float == expected.is_floating_point()
        assert (result.dtype.name == "bool") == (expected.dtype is torch.bool)
        (assert_close if result.dtype.is_float else assert_same)(result, expected.numpy())
