"""A row that is normalised by its log-sum-exp takes each exponential once, and has PyTorch's values."""

import math

import numpy as np
import pytest
import torch

import treadle as td
from treadle import Context, Tensor

SPELLINGS = {
    "log_softmax": lambda x: x.log_softmax(-1).exp(),
    "logsumexp": lambda x: (x - x.logsumexp(-1, True)).exp(),
    "columns": lambda x: (x.T - x.T.logsumexp(0, True)).exp().T,
}


def awkward_rows():
    rows = 5 * np.random.default_rng(0).standard_normal((8, 100)).astype(np.float32)
    rows[1, 3], rows[2, :9], rows[3], rows[4] = math.nan, -math.inf, -math.inf, -1e9
    rows[5, :2] = math.inf, 100  # The exponential of 100 overflows, but its share is 0.
    rows[6] += 1000
    return rows


def exponentials_in_loops(result):
    with Context(NOOPT=1):
        (call,) = td.plan(result).calls
    return sum("exp(" in line and "in0[" in line for line in str(call).splitlines())


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_exponential_is_taken_once(name):
    rows = awkward_rows()
    result = SPELLINGS[name](Tensor(rows))
    assert exponentials_in_loops(result) == 1
    np.testing.assert_allclose(result.numpy(), SPELLINGS[name](torch.tensor(rows)), rtol=1e-5)


def test_the_log_sum_exp_itself_keeps_its_infinities():
    x = Tensor(rows := awkward_rows())
    total = x.logsumexp(-1, True)
    total.realize((x - total).exp())
    np.testing.assert_allclose(total.numpy(), torch.tensor(rows).logsumexp(-1, True), rtol=1e-6)


def test_a_shift_that_is_not_the_maximum_is_left_alone():
    def normalised(x, shift):
        return (x - shift - (x - shift).exp().sum(-1, True).log()).exp()

    rows = awkward_rows()
    x, theirs = Tensor(rows), torch.tensor(rows)
    np.testing.assert_allclose(
        normalised(x, x[:, 5:6] - 90).numpy(), normalised(theirs, theirs[:, 5:6] - 90), rtol=1e-4
    )


def test_attention_by_log_softmax_is_one_kernel():
    arrays = np.random.default_rng(0).standard_normal((3, 200, 8)).astype(np.float32)
    q, k, v = map(Tensor, arrays)
    result = (q @ k.T).log_softmax(-1).exp() @ v
    with Context(PCONTIG=2):
        assert len(td.plan(result).calls) == 1
        actual = result.numpy()
    q, k, v = torch.tensor(arrays).double()
    np.testing.assert_allclose(actual, (q @ k.T).softmax(-1) @ v, atol=1e-5)
