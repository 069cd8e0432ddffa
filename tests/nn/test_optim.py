"""Optimisers, schedules and clipping follow PyTorch, or the paper's formula where PyTorch has none."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import treadle as td
from treadle import Tensor, nn
from treadle.nn.optim import schedules

SHAPES = [(4, 6), (6, 3)]


@pytest.fixture(autouse=True)
def on_the_reference_device():
    torch.manual_seed(0)
    with td.Context(DEV="REF"):
        yield


class PaperOptimizer:
    def __init__(self, params, **options):
        self.params, self.options = params, options
        self.states = [{"t": 0, "m": 0, "v": 0} for _ in params]

    @torch.no_grad()
    def step(self):
        for param, state in zip(self.params, self.states):
            if param.grad is not None:
                param -= self.update(param, param.grad, state, **self.options)


class LARS(PaperOptimizer):
    def update(self, w, g, state, lr, momentum=0.9, weight_decay=1e-4, trust_coefficient=1e-3):
        local = trust_coefficient * w.norm() / (g.norm() + weight_decay * w.norm())
        state["v"] = momentum * state["v"] + lr * local * (g + weight_decay * w)
        return state["v"]


class LAMB(PaperOptimizer):
    def update(self, w, g, state, lr, weight_decay=0):
        t, m, v = state["t"] + 1, 0.9 * state["m"] + 0.1 * g, 0.999 * state["v"] + 0.001 * g * g
        state.update(t=t, m=m, v=v)
        step = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + weight_decay * w
        return lr * w.norm() / step.norm() * step


def parameters(dtype=torch.float32):
    theirs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in SHAPES]
    return [Tensor(param.detach().numpy()) for param in theirs], theirs


def stepper(params, optimizer):
    def step(gradients):
        for param, gradient in zip(params, gradients):
            param.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    return step


def assert_follows(name, options, wrap=lambda step: step, dtype=torch.float32, tolerance=1e-5):
    ours, theirs = parameters(dtype)
    oracle = (globals().get(name) or getattr(torch.optim, name))(theirs, **options)
    step = wrap(stepper(ours, getattr(nn.optim, name)(ours, **options)))
    for number in range(8):
        # The second parameter sits some steps out, so its count of updates falls behind.
        gradients = [torch.randn(shape, dtype=dtype) for shape in SHAPES]
        gradients[1] = None if number in (0, 1, 4) else gradients[1]
        step([None if gradient is None else Tensor(gradient.numpy()) for gradient in gradients])
        for param, gradient in zip(theirs, gradients):
            param.grad = gradient
        oracle.step()
    for own, param in zip(ours, theirs):
        np.testing.assert_allclose(own.numpy(), param.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"lr": 0.1}),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
        ("LARS", {"lr": 1.0}),
        ("LARS", {"lr": 0.5, "momentum": 0.5, "weight_decay": 0.2, "trust_coefficient": 0.1}),
        ("LAMB", {"lr": 0.1}),
        ("LAMB", {"lr": 0.1, "weight_decay": 0.2}),
        ("Muon", {"lr": 0.1}),
        ("Muon", {"lr": 0.1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
    ],
)
def test_optimiser_follows_its_oracle(name, options, dtype, tolerance, monkeypatch):
    # PyTorch's Muon rounds to bfloat16, which would hide all but gross faults.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert_follows(name, options, dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_compiled_optimiser_follows_its_oracle(name):
    with td.Context(DEV="CPU"):
        assert_follows(name, {"lr": 0.1}, td.jit)


@pytest.mark.parametrize("name", ["LARS", "LAMB", "Muon"])
def test_zero_weights_and_gradients_stay_finite(name):
    still, moving = Tensor.zeros(2, 2), Tensor.zeros(2, 2)
    stepper([still, moving], getattr(nn.optim, name)([still, moving]))([Tensor.zeros(2, 2), Tensor.ones(2, 2)])
    assert (still.numpy() == 0).all() and (moving.numpy() < 0).all()


def test_only_trainable_tensors_are_marked_and_a_tied_one_steps_once():
    free, frozen, whole = Tensor([1.0]), Tensor([1.0], requires_grad=False), Tensor([1])
    optimizer = nn.optim.SGD(iter([free, frozen, whole, free]), lr=0.25)
    (free * frozen).sum().backward()
    optimizer.step()
    assert (free.requires_grad, frozen.requires_grad, free.item(), frozen.item()) == (True, False, 0.75, 1)


@pytest.mark.parametrize("dtype", [td.dtypes.float16, td.dtypes.bfloat16])
def test_16_bit_parameters_keep_float32_state(dtype):
    param = Tensor([1.0], dtype=dtype)
    optimizer = nn.optim.Adam([param], lr=0.25, b1=0.5, b2=0.9)
    stepper([param], optimizer)([Tensor([1e-4], dtype=dtype)])  # Its square is 0 in float16.
    assert (param.dtype, param.item()) == (dtype, 0.75)
    assert optimizer.exp_avg[0].dtype is optimizer.exp_avg_sq[0].dtype is td.dtypes.float32


def test_jitted_step_sees_a_changed_rate():
    first, second = Tensor(0.0), Tensor(0.0)
    group = nn.optim.OptimizerGroup(nn.optim.SGD([first], lr=1), nn.optim.SGD([second], lr=Tensor(2.0)))
    step, gradients = td.jit(stepper([first, second], group)), [Tensor(1.0), Tensor(1.0)]
    step(gradients)
    group[0].lr.assign(Tensor([10.0]))
    group[1].lr = 20
    step(gradients)
    group[1].lr *= 10
    step(gradients)
    assert (first.item(), second.item()) == (-21, -222)


@pytest.mark.parametrize(
    ("schedule", "oracle"),
    [
        (schedules.cosine(0.5, 20, 0.1), lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 20, 0.1)),
        (schedules.linear(0.5, 10, 0.1), lambda sgd: lr_scheduler.LinearLR(sgd, 1, 0.2, 10)),
        (schedules.step_decay(0.5, 6, 0.3), lambda sgd: lr_scheduler.StepLR(sgd, 6, 0.3)),
        (
            schedules.one_cycle(0.5, 20, 0.33),
            lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.5, 20, pct_start=0.33, cycle_momentum=False),
        ),
        (schedules.warmup(0.5, 4), lambda sgd: lr_scheduler.LinearLR(sgd, 1 / 4, 1, 3)),
        (
            schedules.warmup(schedules.cosine(0.5, 8), 5),
            lambda sgd: lr_scheduler.LambdaLR(
                sgd, lambda step: (step + 1) / 5 if step < 5 else (1 + math.cos(math.pi * min(step - 5, 8) / 8)) / 2
            ),
        ),
    ],
)
def test_schedule_follows_pytorch_under_jit(schedule, oracle):
    param, sgd = Tensor(0.0), torch.optim.SGD([torch.zeros(1)], lr=0.5)
    optimizer, scheduler = nn.optim.SGD([param], lr=schedule), oracle(sgd)
    step, travelled = td.jit(stepper([param], optimizer)), 0
    for _ in range(20):
        travelled += (rate := scheduler.get_last_lr()[0])
        assert optimizer.lr.item() == pytest.approx(rate, rel=1e-5, abs=1e-9)
        step([Tensor(-1.0)])
        sgd.step()
        scheduler.step()
    assert param.item() == pytest.approx(travelled, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("clip_grad_norm_", (1.0,)),
        ("clip_grad_norm_", (100.0,)),
        ("clip_grad_norm_", (2.0, 1)),
        ("clip_grad_norm_", (0.5, math.inf)),
        ("clip_grad_value_", (0.5,)),
    ],
)
def test_clipping_follows_pytorch(name, arguments):
    ours, theirs = parameters()
    for own, param in zip(ours, theirs):
        param.grad = torch.randn(param.shape)
        own.grad = Tensor(param.grad.numpy())
    norm = getattr(nn.utils, name)([*ours, Tensor([1.0])], *arguments)
    if (expected := getattr(torch.nn.utils, name)(theirs, *arguments)) is not None:
        assert norm.item() == pytest.approx(expected.item(), rel=1e-5)
    for own, param in zip(ours, theirs):
        np.testing.assert_allclose(own.grad.numpy(), param.grad.numpy(), rtol=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda params: nn.optim.SGD([]), "nothing to train"),
        (lambda params: nn.optim.SGD(params[0]), "list of tensors"),
        (lambda params: nn.optim.SGD(nn.Linear(1, 1)), "get_parameters gives, got Linear"),
        (lambda params: nn.optim.SGD(params, lr=-1), "lr to be 0 or more"),
        (lambda params: nn.optim.SGD(params, nesterov=True), "needs momentum"),
        (lambda params: nn.optim.Adam(params, b2=1), "betas from 0"),
        (lambda params: nn.optim.Adam(params, 0.1, 0.9, 0.99), "name b1 and b2"),
        (lambda params: nn.optim.Muon(params), "2 or more axes"),
        (lambda params: nn.optim.OptimizerGroup([nn.optim.SGD(params)]), "optimiser as each argument, got list"),
        (lambda params: schedules.one_cycle(0.1, 10, div_factor=0), "positive factors"),
        (lambda params: schedules.cosine(0.1, 0), "positive number of steps"),
        (lambda params: nn.utils.clip_grad_norm_(params, -1), "0 or more"),
    ],
)
def test_bad_arguments_are_refused(fault, message):
    with pytest.raises(td.ArgumentError, match=message):
        fault([Tensor([1.0])])


@pytest.mark.parametrize("listed", [nn.state.get_parameters, dict.values])
@pytest.mark.parametrize("whole", [lambda: Tensor([[1.0, 2.0]]), lambda: Tensor([1.0, 2.0]).reshape(1, 2)])
def test_a_weight_tied_by_a_view_steps_once(listed, whole):
    weight = whole()
    view = weight.T
    optimizer = nn.optim.SGD(listed({"d": view, "w": weight}), lr=0.25)
    (weight.sum() + view.sum()).backward()
    optimizer.step()
    assert weight.tolist() == [[0.5, 1.5]]


def test_parts_of_an_unlisted_or_frozen_tensor_are_parameters():
    free, frozen = Tensor([1.0, 2.0]), Tensor([1.0, 2.0], requires_grad=False)
    parts = [free[:1], free[1:], frozen[:1].requires_grad_()]
    optimizer = nn.optim.SGD([*parts, frozen], lr=0.25)
    sum(parts).sum().backward()
    optimizer.step()
    assert (free.tolist(), frozen.tolist()) == ([0.75, 1.75], [0.75, 2])


@pytest.mark.parametrize("wrap", [lambda step: step, td.jit])
def test_a_tensor_that_is_unfrozen_later_trains_as_in_pytorch(wrap):
    ours, theirs = parameters()
    ours[1].requires_grad = theirs[1].requires_grad = False
    optimizer, oracle = nn.optim.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)

    def step(params, optimizer):
        optimizer.zero_grad()
        (params[0] @ params[1]).square().sum().backward()
        optimizer.step()

    own_step = wrap(lambda: step(ours, optimizer))
    for number in range(6):
        if number == 3:
            assert optimizer.exp_avg[1]._value.buffer is None
            ours[1].requires_grad = theirs[1].requires_grad = True
        own_step()
        step(theirs, oracle)
    for own, param in zip(ours, theirs):
        np.testing.assert_allclose(own.numpy(), param.detach().numpy(), rtol=1e-5, atol=1e-5)


def test_unfreezing_everything_leaves_running_statistics_alone():
    layer = copy.deepcopy(nn.BatchNorm(2))
    for param in nn.state.get_parameters(layer):
        param.requires_grad = True
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer))
    layer(Tensor([[1.0, 2.0]])).sum().backward()
    optimizer.step()
    assert len(optimizer.exp_avg) == 2 and (layer.bias.numpy() < 0).all()
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 0], [1, 1])


def test_clipping_to_a_limit_of_shape_1_keeps_the_shape_of_a_scalar():
    weight = Tensor(2.0, requires_grad=True)
    weight.square().backward()
    assert nn.utils.clip_grad_norm_(weight, Tensor([0.5])).item() == 4
    assert weight.grad.tolist() == pytest.approx(0.5)


def test_a_statistic_of_zeros_is_not_trained():
    mean, weight = td.Statistic.zeros(2), Tensor.ones(2)
    optimiser = nn.optim.SGD([mean, weight], lr=1.0)
    (mean + weight).sum().backward()
    optimiser.step()
    assert (mean.tolist(), weight.tolist(), type(mean.ones_like())) == ([0, 0], [0, 0], Tensor)
