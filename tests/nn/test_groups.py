"""Parameter groups follow PyTorch's."""

import copy

import pytest
import torch
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor, nn

pytestmark = pytest.mark.usefixtures("on_ref")
OPTIONS = {
    "SGD": [
        {"momentum": 0.9, "dampening": 0.5},
        {"lr": 0.02, "weight_decay": 0.3},
        {"momentum": 0.5, "dampening": 0.2},
    ],
    "AdamW": [{"betas": (0.5, 0.6)}, {"lr": 0.02, "weight_decay": 0, "amsgrad": True}, {"maximize": True}],
}


def stepper(optimiser, params):
    def step():
        optimiser.zero_grad()
        sum(each.sin().sum() for each in params).backward()
        optimiser.step()

    return step


def trained(module, convert, name, wrap):
    params = [convert(normal(3, seed=seed), requires_grad=True) for seed in range(4)]
    first, second, late = OPTIONS[name]
    groups = [{"params": [], "name": "empty"}, {"params": iter(params[:2]), **first}, {"params": params[2], **second}]
    optimiser = getattr(module, name)(groups, 0.1)
    step = wrap(stepper(optimiser, params))
    for _ in range(3):
        step()
        optimiser.param_groups[2]["lr"] *= 0.5
    optimiser.add_param_group({"params": params[3:], **late})
    step = wrap(stepper(optimiser, params))
    step()
    step()
    return optimiser, params


@pytest.mark.parametrize("wrap", [lambda fn: fn, td.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("name", OPTIONS)
def test_groups_match_pytorch(name, wrap):
    ours, found = trained(nn.optim, Tensor, name, wrap)
    theirs, expected = trained(torch.optim, torch.tensor, name, lambda fn: fn)
    for own, other in zip(found, expected):
        assert_close(own, other.detach().numpy())
    assert type(ours).__name__ == name and len(ours.params) == 4 and ours.param_groups[0]["name"] == "empty"
    for own, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert len(own["params"]) == len(other["params"]) and own["weight_decay"] == other["weight_decay"]
        assert own["lr"] == pytest.approx(other["lr"])


def test_groups_resume_from_a_checkpoint_and_are_copied(tmp_path):
    def make():
        params = [Tensor(normal(3, seed=seed)) for seed in range(2)]
        return nn.optim.Adam([{"params": params[:1]}, {"params": params[1:], "lr": nn.optim.schedules.linear(1, 9)}])

    first, resumed = make(), make()
    stepper(first, first.params)()
    nn.state.save_checkpoint(tmp_path / "run", optimiser=first)
    nn.state.load_checkpoint(tmp_path / "run", optimiser=resumed)
    copied = copy.deepcopy(first)
    for each in (first, resumed, copied):
        stepper(each, each.params)()
        assert [param.tolist() for param in each.params] == [param.tolist() for param in first.params]
        assert each.param_groups[1]["lr"] == pytest.approx(7 / 9)


def test_a_group_that_is_added_joins_the_schedule():
    optimiser = nn.optim.SGD([Tensor.ones(2)], nn.optim.schedules.linear(1, 4))
    optimiser.step()
    optimiser.add_param_group({"params": Tensor.ones(3)})
    assert [group["lr"] for group in optimiser.param_groups] == [0.75, 0.75]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: nn.optim.SGD([{"params": [a]}, {"params": [a.T]}]), "more than one group"),
        (lambda a, b: nn.optim.SGD([{"params": [a]}, b]), "a dict with 'params'"),
        (lambda a, b: nn.optim.SGD([{"params": [a], "rate": 1}]), "no option 'rate'"),
        (lambda a, b: nn.optim.SGD([{"params": [a]}, {"params": [b], "lr": -1}]), "0 or more"),
        (lambda a, b: nn.optim.SGD([{"params": []}]), "nothing to train"),
        (lambda a, b: setattr(nn.optim.SGD([{"params": a}, {"params": b}]), "lr", 1), "a rate for each group"),
        (lambda a, b: nn.optim.SGD([a]).param_groups[0].__setitem__("momentum", 1), "only 'lr'"),
        (lambda a, b: nn.optim.LBFGS([{"params": a}, {"params": b}]), "one group"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(td.ArgumentError, match=message):
        call(Tensor.ones(2, 2), Tensor.ones(2))
