"""Making random inputs, and comparing tensors with what NumPy or PyTorch gives."""

import numpy as np

from treadle import Tensor, dtypes

SIGNED = [dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64]
UNSIGNED = [dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64]
FLOATS = [dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64]
EVERY_DTYPE = [dtypes.bool, *SIGNED, *UNSIGNED, *FLOATS]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_same(tensor, expected, name=""):
    """Equal in shape and in every value, where NaN equals NaN."""
    actual, expected = tensor.numpy(), np.asarray(expected)
    assert actual.shape == expected.shape, name
    if tensor.dtype.is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, err_msg=name)


def assert_close(tensor, expected, rtol=1e-5, atol=1e-5, name=""):
    actual, expected = tensor.numpy(), np.asarray(expected)
    assert actual.shape == expected.shape, name
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, err_msg=name)


def realized(named):
    """Computes a dict of tensors in one plan, so that they can share kernels."""
    Tensor.realize(*named.values())
    return named
