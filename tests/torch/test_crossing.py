"""Tensors cross with no copy, and results have PyTorch's strides, aliasing and mutations."""

import random

import numpy as np
import pytest
import torch
from torch_checks import assert_matches, compiled, peak_bytes

from treadle import Tensor
from treadle.torch import FallbackWarning, borrowing, compiling
from treadle.torch.crossing import carrier, lay_out, shared


def test_any_strides_become_a_view_of_the_same_memory(on_ref):
    draw, memory = random.Random(0), torch.randn(2000)
    for _ in range(300):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 4))]
        x = memory.as_strided(shape, [draw.choice([0, 1, 1, 2, 3, 4, 8, 12, 16, 50]) for _ in shape], draw.randrange(9))
        stored, layout, numbers = lay_out(x, draw.random() < 0.5)
        assert stored.data_ptr() == x.data_ptr() and stored.is_contiguous()
        ours = shared(stored, "REF") if layout is None else layout.view(shared(stored, "REF"), map(carrier, numbers))
        assert isinstance(ours, Tensor)
        np.testing.assert_array_equal(ours.numpy(), x.numpy(), strict=True)


def test_strided_and_broadcast_inputs_are_not_copied():
    x, row = torch.randn(300, 900), torch.randn(300)
    views = x[:, 1::3], x[:, 5:305].T, row.expand(300, 300)
    total = compiled(lambda a, b, c: (a * b + c).sum(1))
    assert_matches(total, lambda a, b, c: (a * b + c).sum(1), *views)
    assert peak_bytes(lambda: total(*views)) < 20_000


def test_results_have_the_strides_of_eager_mode():
    def function(image, matrix):
        return image.relu(), matrix.T * 2, (matrix + 1)[1:, ::2], matrix.exp().expand(2, 5, 6), matrix.sum(0, True).T

    arguments = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(5, 6)
    for ours, theirs in zip(compiled(function)(*arguments), function(*arguments)):
        torch.testing.assert_close(ours, theirs, check_stride=True)
        assert (ours.storage_offset(), ours._is_view()) == (theirs.storage_offset(), theirs._is_view())


def test_results_alias_what_they_do_in_eager_mode_and_nothing_else():
    def function(x):
        y = x * 2
        return x[1], y, y.T, y.clone(), x.clone(), torch.zeros(3), torch.zeros(3)

    def after_writes(function):
        results = [x := torch.arange(6.0).reshape(2, 3), *function(x)]
        for number, each in enumerate(results):
            each += 10**number
        return results

    torch.testing.assert_close(after_writes(compiled(function)), after_writes(function), rtol=0, atol=0)


def test_inputs_and_buffers_are_mutated():
    def make():
        torch.manual_seed(0)
        return torch.nn.BatchNorm1d(4), torch.randn(5, 8)

    def step(norm, x):
        x[:, ::2].mul_(2)
        x[0] = x[1]
        return norm(x[:, 2:6])

    (norm, x), (their_norm, their_x), ours = make(), make(), compiled(step)
    for _ in range(2):
        torch.testing.assert_close(ours(norm, x), step(their_norm, their_x))
    torch.testing.assert_close((x, norm.state_dict()), (their_x, their_norm.state_dict()))


def test_a_result_stays_as_it_was_after_later_calls():
    double, x = compiled(lambda x: x * 2), torch.randn(1000)
    first = double(x)
    for _ in range(3):
        double(torch.randn(1000))
    assert torch.equal(first, x * 2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_cross_and_promote_as_in_eager_mode(dtype):
    def function(x, scalar):
        return x + x, x * 2.5, x + scalar, x > 1.5, x == scalar, x.sum(), x[:0] * 3, torch.where(x > 0, x, scalar)

    x, scalar = (torch.rand(3, 5) * 3).floor().to(dtype), torch.tensor(2.0, dtype=torch.float64)
    assert_matches(compiled(function), function, x, scalar, tolerance=0)


def test_little_is_remembered_of_memory_that_pytorch_has_freed():
    """What is remembered keeps malloc from using that memory again."""
    memory = borrowing._RecentlyBorrowed()
    weight, *batches = (torch.empty(borrowing.MOST_FREED_BYTES // 4, dtype=torch.uint8) for _ in range(21))
    first = memory.tensor_over(weight, weight.data_ptr(), "CPU")
    for batch in batches:
        memory.tensor_over(batch, batch.data_ptr(), "CPU")
    del batches, batch
    assert len(memory._entries) <= 5 and memory.tensor_over(weight, weight.data_ptr(), "CPU") is first


def test_gradients_use_the_values_that_an_input_had_before_it_was_written():
    def function(weight, state):
        result = (weight * (state.T + 1)).sin()
        state.mul_(3)
        return result

    weight, state = torch.randn(4, 3, requires_grad=True), torch.randn(3, 4)

    def two_calls(function, state):
        return torch.autograd.grad((function(weight, state) + function(weight, state)).sum(), weight), state

    torch.testing.assert_close(two_calls(compiled(function), state.clone()), two_calls(function, state))


def test_a_graph_that_assigns_to_data_runs_in_pytorch(monkeypatch):
    def average(old, new):
        old.data = (old.data + new) / 2

    monkeypatch.setattr(compiling, "_warned", set())
    old = torch.zeros(3)
    with pytest.warns(FallbackWarning, match=r"assignment to an input's `\.data`"):
        compiled(average, options=None)(old, torch.ones(3))
    assert old.tolist() == [0.5] * 3
