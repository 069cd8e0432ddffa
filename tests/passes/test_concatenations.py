"""Work on a concatenation moves into its pieces, so that nothing is stored on the way."""

import numpy as np
import pytest

import treadle as td
from treadle import Tensor


def operands():
    arrays = np.random.default_rng(0).standard_normal((3, 6, 10)).astype(np.float32)
    arrays[0, 1, 2], arrays[1, 2, 3], arrays[:, 0, 0] = np.nan, np.inf, -0.0
    return arrays


def stack(*pieces, axis=0):
    return Tensor.stack(*pieces, dim=axis) if isinstance(pieces[0], Tensor) else np.stack(pieces, axis)


def cat(*pieces):
    return Tensor.cat(*pieces, dim=1) if isinstance(pieces[0], Tensor) else np.concatenate(pieces, 1)


STACKS = {
    "sum": lambda a, b, c: stack(a * b, c, a / c).sum(0),
    "mean of the last axis": lambda a, b, c: stack(a * b, c, axis=2).mean(2),
    "maximum": lambda a, b, c: stack(a, b, c, -a, -b, axis=1).max(1),
    "weighted": lambda a, b, c: (stack(a * b, c) * stack(b, a + c) * c[:2, None]).sum(0),
    "two axes": lambda a, b, c: stack(a * b, c + b).sum((0, 2)),
    "votes": lambda a, b, c: stack(a < b, b < c, c < a).sum(0),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_reduced_stack_is_one_kernel(name):
    result = STACKS[name](*map(Tensor, operands()))
    (call,) = td.plan(result).calls
    assert "concatenate" not in call.name
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result.numpy(), STACKS[name](*operands()), atol=1e-5)


def test_a_sum_of_negative_zeros_is_positive():
    a, b, _ = map(Tensor, operands())
    assert not np.signbit(stack(a, b).sum(0).numpy()[0, 0])


def joined(a, b, c):
    return cat((a * b + c)[:, :3], (a * c - b)[:, 3:])


def test_each_piece_is_finished_by_its_own_kernel():
    def finished(a, b, c):
        whole = joined(a, b, c)
        return whole * whole + a[0] - whole

    result = finished(*map(Tensor, operands())).flatten().contiguous()
    plan = td.plan(result)
    assert (len(plan.calls), plan.scratch_bytes) == (2, 0)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result.numpy(), finished(*operands()).flatten(), atol=1e-5)


CUTS = {
    "consecutive": (lambda x: (x[:, 1:4], x[:, 4:5], x[:, 5:9]), True),
    "exchanged": (lambda x: (x[:, 4:], x[:, :4]), False),
    "with a gap": (lambda x: (x[:, :4], x[:, 5:]), False),
    "from other rows": (lambda x: (x[:3, :4], x[3:, 4:]), False),
    "strided": (lambda x: (x[:, :6:2], x[:, 3:]), False),
}


@pytest.mark.parametrize("name", CUTS)
def test_equal_work_on_consecutive_slices_is_done_on_the_whole(name):
    cut, is_rejoined = CUTS[name]

    def worked(a):
        return cat(*(abs(piece * piece - 2) * piece for piece in cut(a)))

    result = worked(Tensor(a := operands()[0]))
    assert is_rejoined != any("concatenate" in call.name for call in td.plan(result).calls)
    np.testing.assert_allclose(result.numpy(), worked(a), atol=1e-5)


def test_pieces_with_other_constants_are_not_rejoined():
    x = Tensor(a := operands()[0])
    np.testing.assert_array_equal(cat(x[:, :5] * 2, x[:, 5:] * 3).numpy(), cat(a[:, :5] * 2, a[:, 5:] * 3))


def test_pieces_that_read_the_same_input_share_a_kernel():
    x = Tensor(a := operands()[0])
    result = cat(x[:, :5].exp(), x[:, 5:].tanh())
    assert len(td.plan(result).calls) == 1
    np.testing.assert_allclose(result.numpy(), cat(np.exp(a[:, :5]), np.tanh(a[:, 5:])), rtol=1e-5)


def test_a_concatenation_that_others_read_is_computed_once():
    whole = joined(*map(Tensor, operands()))
    assert sum("concatenate" in call.name for call in td.plan(whole + 1, whole.sum(0)).calls) == 2
