"""A stack along the last axis is stored by transposing whole vectors."""

import numpy as np
import pytest

import treadle as td
from treadle import Context, Tensor


@pytest.mark.parametrize(
    ("fields", "dtype"), [(2, "float32"), (3, "bool"), (5, "float64"), (9, "float32"), (16, "float16"), (4, "int8")]
)
def test_fields_keep_their_places(fields, dtype):
    columns = np.random.default_rng(fields).integers(3, size=(fields, 3, 77)).astype(dtype)
    stacked = Tensor.stack(*(Tensor(each).maximum(Tensor(each).flip(0)) for each in columns), dim=-1)
    assert len(td.plan(stacked).calls) == 1
    np.testing.assert_array_equal(stacked.numpy(), np.stack(np.maximum(columns, columns[:, ::-1]), -1))


@Context(TARGET="avx2")
def test_a_complex_result_is_stored_in_whole_vectors():
    z = Tensor.empty(4096, dtype="complex64")
    (call,) = td.plan(z * z).calls
    assert "store <8 x float>" in call.source and "store float" not in call.source
