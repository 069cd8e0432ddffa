"""The back end as a user meets it: its name, its options, fallback, sizes, randomness and errors."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch_checks import assert_matches, compiled
from viz.pages import parts_of

import treadle as td
from treadle.torch import FallbackWarning, compiling

SCRIPT = """\
import sys, treadle
assert "torch" not in sys.modules
import torch
layer = torch.nn.Linear(8, 8)

def model(x):
    hidden = layer(x)
    return hidden.cumsum(0)

torch.compile(model, backend="treadle")(torch.ones(3, 8)).sum().backward()
"""


@pytest.mark.long
def test_a_script_needs_no_compiler_and_the_viewer_names_its_lines(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "treadle", "viz", "--output", tmp_path / "page.html", script]
    subprocess.run(command, check=True, env=os.environ | {"PATH": ""})
    page = str(parts_of((tmp_path / "page.html").read_text()))
    assert "hidden = layer(x)" in page and "return hidden.cumsum(0)" in page


@torch.library.custom_op("treadle_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, gradient: twice(gradient))


def with_gaps(x):
    mask = torch.arange(4) < 3
    y = twice((x + 1).T)[1:].sin()
    return twice(y * x.T[1:]) * mask + x.to(torch.float8_e5m2).float().sum()


def test_what_treadle_lacks_runs_in_pytorch_with_one_warning(monkeypatch):
    monkeypatch.setattr(compiling, "_warned", set())
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(2):
            assert_matches(compiled(with_gaps, options=None), with_gaps, torch.randn(4, 5, requires_grad=True))
    (message,) = (str(each.message) for each in caught if each.category is FallbackWarning)
    assert "treadle_tests.twice.default" in message and "for torch.float8_e5m2" in message


def test_without_fallback_it_is_an_error():
    with pytest.raises(Exception, match=r"UnsupportedError: Treadle lacks treadle_tests\.twice"):
        compiled(with_gaps)(torch.randn(4, 5))


def test_a_custom_operator_that_writes_is_named():
    @torch.library.custom_op("treadle_tests::increment", mutates_args=("x",))
    def increment(x: torch.Tensor) -> None:
        x += 1

    with pytest.raises(Exception, match=r"Treadle lacks treadle_tests\.increment"):
        compiled(lambda x: increment(x))(torch.randn(4))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"only option .* got 'max_autotune'"):
        compiled(torch.nn.ReLU(), options={"max_autotune": True})(torch.randn(4))


@pytest.mark.parametrize("bad", [5, -1])
@pytest.mark.parametrize(
    "function",
    [lambda x, i: F.embedding(i, x), lambda x, i: x.gather(0, i[None]), lambda x, i: F.cross_entropy(x[:2, :5], i)],
)
def test_a_bad_index_raises_as_in_eager_mode(function, bad):
    x, ours = torch.randn(5, 6), compiled(function)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, torch.tensor([1, bad]))
    with pytest.raises(eager.type, match="out of range"):
        ours(x, torch.tensor([1, bad]))
    assert_matches(ours, function, x, torch.tensor([1, 4]))


@pytest.mark.parametrize("dynamic", [True, None])
def test_new_sizes_compile_nothing(dynamic):
    layer = torch.nn.Linear(8, 12)

    def function(x, offset, temperature):
        left, right = layer(x[:, 1:]).chunk(2, -1)
        return (left * right.sigmoid() * x.shape[1] ** -0.5 / temperature).flatten(0, 1) + offset

    def check(length):
        x = torch.randn(3, 70, 8)[:, :length].requires_grad_()
        assert_matches(ours, function, x, length + 7, 1 / length)

    ours = compiled(function, dynamic=dynamic)
    check(40), check(41)
    td.counters.reset()
    with torch.compiler.set_stance("fail_on_recompile"), warnings.catch_warnings(action="error"):
        for length in range(42, 54):
            check(length)
    assert td.counters.planned == td.counters.compiled == 0


def test_sizes_from_data():
    def function(x):
        chosen = x[x > 0]
        return chosen * chosen.shape[0], x.nonzero(), x * x.argmax().item()

    ours = compiled(function)
    for x in (torch.randn(9), torch.randn(9), -torch.rand(9)):
        assert_matches(ours, function, x.requires_grad_())


def test_manual_seed_repeats_dropout_and_the_gradient_has_its_mask():
    ours, state = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), td.random_state().tolist()

    def draw(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        first, second = ours(x := torch.ones(20_000, requires_grad=True))
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
        assert abs(((first == 0) & (second == 0)).float().mean() - 0.25**2) < 0.01 and abs(first.mean() - 1) < 0.02
        return first

    first, following = draw(1), draw()
    assert torch.equal(first, draw(1)) and not torch.equal(first, following) and not torch.equal(first, draw(2))
    assert td.random_state().tolist() == state


def test_random_operators_have_the_distributions_of_eager_mode():
    def function(x):
        fills = [x.clone().uniform_(-1, 2), x.clone().normal_(1, 2), x.clone().log_normal_(), x.clone().cauchy_(1, 2)]
        fills += [x.clone().exponential_(3), x.clone().geometric_(0.3), x.clone().bernoulli_(0.2), torch.bernoulli(x)]
        made = [torch.rand_like(x), torch.randn(len(x)), torch.randint(-2, 5, x.shape), torch.normal(x, x + 1)]
        weights = torch.tensor([0.0, 1, 5, 2])
        drawn = [weights.multinomial(len(x), True), weights.expand(len(x), 4).multinomial(2)[:, 1]]
        return [*fills, *made, *drawn]

    torch.manual_seed(0)
    x = torch.rand(20_000)
    for ours, theirs in zip(compiled(function)(x), function(x), strict=True):
        assert ours.dtype == theirs.dtype
        # Kolmogorov and Smirnov's statistic, which is under 0.02 for all but one pair of samples in a thousand.
        ranks = [torch.searchsorted(each.sort()[0], theirs.contiguous(), right=True) for each in (ours, theirs)]
        assert (ranks[0] - ranks[1]).abs().max() / len(x) < 0.02


def test_autocast_reaches_the_matrix_unit(capfd):
    layer, x = torch.nn.Linear(64, 64), torch.randn(64, 64, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(compiled(layer), layer, x, tolerance=0.01)
        with td.Context(DEV="SIM", TARGET="amx", DEBUG=3), torch.no_grad():
            assert_matches(compiled(layer), layer, x.detach(), tolerance=0.01)
    assert "OptOps.TC" in "".join(capfd.readouterr())


def test_pytorchs_optimisers_train_a_compiled_model():
    def train(compile):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), torch.nn.Linear(16, 3)
        )
        optimiser, x, y = torch.optim.AdamW(model.parameters(), lr=0.01), torch.randn(20, 8), torch.randint(3, (20,))
        loss_of = compile(lambda x, y: F.cross_entropy(model(x), y))
        for _ in range(5):
            optimiser.zero_grad()
            loss_of(x, y).backward()
            optimiser.step()
        return model.state_dict()

    torch.testing.assert_close(train(compiled), train(lambda function: function), rtol=1e-4, atol=1e-5)


def test_an_optimisers_own_step_compiles():
    def train(compile):
        torch.manual_seed(0)
        weight = torch.randn(3, 4, requires_grad=True)
        step = compile(torch.optim.AdamW([weight], lr=0.1).step)
        for _ in range(3):
            weight.grad = torch.randn(3, 4)
            step()
        return weight

    torch.testing.assert_close(train(lambda step: compiled(step, fullgraph=False)), train(lambda step: step))
