"""L-BFGS tries the same points as PyTorch's."""

import numpy as np
import pytest
import torch
from tensor.oracle import normal

import treadle as td
from treadle import Tensor, nn

LOSSES = {
    "valley": lambda a, b: (100 * (a[1:] - a[:-1] * a[:-1]).square() + (1 - a[:-1]).square()).sum() + (b * b).sum(),
    "waves": lambda a, b: (a * 5).sin().sum() + (a * a).sum() / 9 + (b * a[0]).cos().sum(),
    "shallow": lambda a, b: ((a - 30).square() + 1).sqrt().sum() / 50 + (b - 1).abs().sum() / 100,
}


class Run:
    def __init__(self, module, convert, loss, wrap=lambda fn: fn, seed=0, **options):
        shapes = [(4,), (2, 2), (3,)]  # The last gets no gradient.
        self.params = [convert(normal(*shape, seed=seed).astype(float), requires_grad=True) for shape in shapes]
        self.optimiser, self.losses = module.LBFGS(self.params, **options), []

        def evaluate():
            self.optimiser.zero_grad()
            value = loss(*self.params[:2])
            value.backward()
            return value

        self.evaluate = wrap(evaluate)

    def closure(self):
        self.losses.append((loss := self.evaluate()).item())
        return loss

    def steps(self, count):
        returned = [self.optimiser.step(self.closure).item() for _ in range(count)]
        return [*returned, *self.losses, *(x for each in self.params for x in each.detach().flatten().tolist())]


def compare(name, wrap=lambda fn: fn, **options):
    ours, theirs = (
        Run(nn.optim, Tensor, LOSSES[name], wrap, **options),
        Run(torch.optim, torch.tensor, LOSSES[name], **options),
    )
    np.testing.assert_allclose(ours.steps(2), theirs.steps(2), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 4},
        {"line_search_fn": "strong_wolfe", "max_iter": 7, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "lr": 40, "max_eval": 4},
    ],
)
def test_it_matches_pytorch(name, options, on_ref):
    compare(name, **options)


def test_compiled_with_a_jitted_closure():
    compare("valley", td.jit, line_search_fn="strong_wolfe", max_iter=7, history_size=3)


def test_it_resumes_from_a_checkpoint(tmp_path, on_ref):
    first, resumed = (Run(nn.optim, Tensor, LOSSES["valley"], seed=seed, lr=0.1, max_iter=3) for seed in range(2))
    first.steps(1)
    nn.state.save_checkpoint(tmp_path / "run", optimiser=first.optimiser)
    nn.state.load_checkpoint(tmp_path / "run", optimiser=resumed.optimiser)
    first.losses.clear()
    assert resumed.steps(1) == first.steps(1)


def test_a_complex_parameter_is_two_real_ones(on_ref):
    z = Tensor(np.array([1 + 2j, -3j]))
    optimiser = nn.optim.LBFGS([z], line_search_fn="strong_wolfe")
    optimiser.step(lambda: optimiser.zero_grad() or (z * 2j - 4).abs().square().sum().backward())
    np.testing.assert_allclose(z.numpy(), [-2j, -2j], atol=1e-6)


def test_there_may_be_more_parameters_than_a_tensor_has_axes(on_ref):
    params = [Tensor(1.0) for _ in range(65)]
    optimiser = nn.optim.LBFGS(params, max_iter=1)
    optimiser.step(lambda: Tensor.stack(*params).sum().backward())
    np.testing.assert_allclose(Tensor.stack(*params).numpy(), 64 / 65, rtol=1e-6)


def test_the_search_backs_away_from_nan(on_ref):
    x = Tensor([3.0])
    optimiser = nn.optim.LBFGS([x], lr=50, line_search_fn="strong_wolfe")
    optimiser.step(lambda: optimiser.zero_grad() or (x - x.log()).sum().backward())
    assert x.item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_a_closure_that_raises_leaves_the_last_accepted_point(search, on_ref):
    x = Tensor([[3.0]])
    optimiser = nn.optim.LBFGS([x], lr=50, line_search_fn=search)

    def closure():
        optimiser.zero_grad()
        return (x - 2 * td.linalg.cholesky(x)).sum().backward()

    with pytest.raises(td.linalg.LinAlgError):
        optimiser.step(closure)
    assert x.item() == 3
    optimiser.lr = 0.5
    optimiser.step(closure)
    assert x.item() == pytest.approx(1, abs=0.02)


def test_mistakes_are_named(on_ref):
    x = Tensor.ones(2)
    with pytest.raises(td.GradientError, match="must call backward"):
        nn.optim.LBFGS([x]).step(x.sum)
    with pytest.raises(td.ArgumentError, match="strong_wolfe"):
        nn.optim.LBFGS([Tensor.ones(2)], line_search_fn="armijo")
    with pytest.raises(td.ArgumentError, match=r"step\(closure\)"):
        nn.optim.LBFGS([Tensor.ones(2)]).step()
    with pytest.raises(td.DTypeError, match="returns the loss"):
        nn.optim.LBFGS([Tensor.ones(2)]).step(lambda: None)
