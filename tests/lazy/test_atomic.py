"""Writes inside `td.atomic` are kept or taken back together. Optimisers' steps rest on that."""

import inspect
import itertools
import os

import numpy as np
import pytest
import torch
from interrupts import is_interrupted
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor, nn

WRITES = {
    "plain": lambda x: x.assign(x + 1),
    "computed": lambda x: x.assign(x + 1).realize(),
    "view": lambda x: x[1:].assign(x[1:] + 1).realize(),
    "jitted": td.jit(lambda x: x.assign(x + 1)),
    "jitted view": lambda x: td.jit(lambda row: row.assign(row + 1))(x[1:]),
    "loop": lambda x: td.loop(3, lambda _: x.assign(x + 1)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_block_that_raises_leaves_every_tensor_as_it_was(write, is_pending):
    a, b = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    if is_pending:
        a *= 2
    with pytest.raises(ZeroDivisionError), td.atomic():
        for tensor in (a, b, a):
            WRITES[write](tensor)
        1 / 0  # noqa: B018
    assert (a.tolist(), b.tolist()) == ([2, 4] if is_pending else [1, 2], [3, 4])


@pytest.mark.parametrize("write", WRITES)
def test_a_block_that_ends_keeps_its_writes(write):
    ours, plain = Tensor([1.0, 2.0]), Tensor([1.0, 2.0])
    with td.atomic():
        WRITES[write](ours)
    WRITES[write](plain)
    assert ours.tolist() == plain.tolist() != [1, 2]


def test_an_inner_block_is_taken_back_alone_or_with_the_outer():
    x = Tensor([0])
    with td.atomic():
        x += 1
        with pytest.raises(KeyError), td.atomic():
            x += 10
            raise KeyError
    assert x.tolist() == [1]
    with pytest.raises(KeyError), td.atomic():
        with td.atomic():
            x += 100
        raise KeyError
    assert x.tolist() == [1]


def test_a_write_that_fails_later_takes_the_others_along():
    count, total, before = Tensor([0]), Tensor([0.0]), Tensor([0])
    before += 1
    with td.atomic():
        count += 1
        total += Tensor([1.0, 2.0])[Tensor([5])]
    with pytest.raises(IndexError):
        Tensor.realize(count, total, before)
    assert (count.tolist(), total.tolist(), before.tolist()) == ([0], [0], [1])


@pytest.mark.parametrize("first", [0, 1])
def test_a_failing_write_is_found_whichever_tensor_is_read_first(first):
    tensors = Tensor([10]), Tensor([0, 0])
    with td.atomic():
        tensors[0].assign(tensors[0] - 3)
        tensors[1][Tensor([5])] = 3
    with pytest.raises(IndexError):
        tensors[first].tolist()
    assert [each.tolist() for each in tensors] == [[10], [0, 0]]


def test_a_block_whose_end_is_skipped_takes_nothing_back_later():
    x, block = Tensor([0]), td.atomic()
    block.__enter__()
    x += 1
    del block
    x += 10
    x[Tensor([3])] = 0
    with pytest.raises(IndexError):
        x.realize()
    assert x.tolist() == [11]


def test_gradients_are_taken_back_too():
    x = Tensor([1.0, 2.0], requires_grad=True)
    (x * x).sum().backward()
    with pytest.raises(KeyError), td.atomic():
        (x * 5).sum().backward()
        raise KeyError
    assert x.grad.tolist() == [2, 4]


def interrupted_at(call, function):
    """Whether `function` made its `call`th call of a function of Treadle's, which then meets what Ctrl-C raises."""
    calls = itertools.count()

    def on_call(frame, *_):
        code = frame.f_code
        # Python ignores what a finaliser or a dropped generator raises.
        can_raise = code.co_name != "__del__" and not code.co_flags & inspect.CO_GENERATOR
        if can_raise and f"{os.sep}treadle{os.sep}" in code.co_filename and next(calls) == call:
            raise KeyboardInterrupt

    return is_interrupted(function, on_call)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_ctrl_c_in_a_step_outside_jit_steps_every_parameter_or_none(name):
    starts, slopes = ([normal(3, seed=seed + number) for number in range(3)] for seed in (0, 10))
    ours, theirs = [*map(Tensor, starts)], [torch.tensor(each, requires_grad=True) for each in starts]
    options = {"lr": 0.01} | ({"momentum": 0.5} if name == "SGD" else {})
    optimiser, oracle = getattr(nn.optim, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)
    for own, other, slope in zip(ours, theirs, slopes):
        own.grad, other.grad = Tensor(slope), torch.tensor(slope)
    outcomes = set()
    for call in itertools.count(-97, 97):  # The first step is whole, and compiles.
        steps = optimiser.steps.item()
        was_interrupted = interrupted_at(call, optimiser.step)
        if has_stepped := optimiser.steps.item() > steps:
            oracle.step()
        for own, other in zip(ours, theirs):
            assert_close(own, other.detach().numpy(), atol=1e-5)
        outcomes.add((was_interrupted, has_stepped))
        if call >= 0 and not was_interrupted:
            break
    assert outcomes == {(True, False), (True, True), (False, True)}
    assert not np.allclose(ours[0].numpy(), starts[0])


def test_it_refuses_to_decorate_a_function_whose_body_runs_after_the_call():
    def generator():
        yield

    async def coroutine():
        pass

    async def async_generator():
        yield

    for function in (generator, coroutine, async_generator):
        with pytest.raises(td.ArgumentError, match="atomic cannot decorate a generator or an async function"):
            td.atomic()(function)
