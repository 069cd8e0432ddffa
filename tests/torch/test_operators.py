"""Operators against eager mode: a slice of PyTorch's own samples, and what those samples do not reach."""

import copy
import math
import random

import mpmath
import pytest
import torch
import torch.nn.functional as F
import torch_samples
from torch_checks import assert_matches, compiled

from treadle.torch.decompositions import decompositions
from treadle.torch.placing import ON_SIZES
from treadle.torch.registry import ABSENT, OPERATORS, overloads

pytestmark = pytest.mark.filterwarnings("ignore")
SLICE = 10


def test_a_slice_of_pytorchs_samples(on_ref):
    """One test, since each process that takes a part would import the samples again."""
    operators = torch_samples.operators()
    for name in random.Random(0).sample(sorted(operators), SLICE):
        samples = torch_samples.samples_of(operators[name], torch.float32, most=1)
        kind, cause = torch_samples.verdict(operators[name], samples)
        assert kind in ("passes", "unhandled"), f"{name}: {cause}"


def test_an_operator_that_this_pytorch_lacks_is_passed_over(monkeypatch):
    decompositions()
    assert {"cholesky"} >= ABSENT, "a name is misspelt"  # PyTorch 2.14 dropped that one.
    monkeypatch.setattr("treadle.torch.registry.ABSENT", set())
    assert overloads("no_such_operator") == overloads("no_such_operator.*") == overloads("sum.no_such_overload") == []


def test_every_core_operator_is_covered():
    def is_lacking(overload):
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CompositeImplicitAutograd")
        is_known = overload in OPERATORS or overload in decompositions() or overload in ON_SIZES
        # AOTAutograd replaces an operator that writes by one that does not.
        return not (is_known or is_composite or overload.is_view or overload._schema.is_mutable)

    named = (overloads(name)[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    lacking = {each.__name__ for each in named if torch.Tag.core in each.tags and is_lacking(each)}
    assert lacking == {"_local_scalar_dense.default"}  # It hands a number to Python.


def _scaled(function, sign):
    return lambda order, x: function(order, x) * mpmath.exp(sign * abs(x))


SIZES = [1e-30, 1e-3, 0.7, 1.99, 2.01, 2.2, 5, 7, 7.2, 11.9, 12.4, 12.6, 19.9, 20.1, 60]
SIGNED, SHARES = [*SIZES, *(-each for each in SIZES)], [1e-300, 1e-20, 0.004, 0.006, 0.3, 0.9, 1 - 1e-12]
SHAPES = [(a, a * ratio) for a in (1e-3, 0.5, 3, 40, 9e4, 2e5) for ratio in (0.01, 0.997, 1, 1.004, 2)]
SPECIAL = {
    **{
        name.format(order): (lambda x, oracle=oracle, order=order: oracle(order, x), points)
        for order in (0, 1)
        for name, oracle, points in [
            ("bessel_j{}", mpmath.besselj, SIGNED), ("bessel_y{}", mpmath.bessely, SIZES),
            ("modified_bessel_i{}", mpmath.besseli, SIGNED), ("i{}e", _scaled(mpmath.besseli, -1), SIGNED),
            ("scaled_modified_bessel_k{}", _scaled(mpmath.besselk, 1), SIZES[:8]),
        ]
    },
    "airy_ai": (mpmath.airyai, SIGNED),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(mpmath.mpf(x) ** 2), SIGNED[:-1]),
    "zeta": (mpmath.zeta, [(s, q) for s in (2, 3, 25) for q in (-30.3, -0.4, 1e-3, 1, 7.5, 300)]),
    "gammaincc": (lambda a, x: float(mpmath.gammainc(a, x, regularized=True)), SHAPES[:20]),
}  # fmt: skip


def test_special_functions_are_within_1e_10_on_both_sides_of_each_seam(on_ref):
    inputs = {name: torch.tensor(points, dtype=torch.float64) for name, (_, points) in SPECIAL.items()}
    inputs = {name: each.reshape(len(each), -1).unbind(1) for name, each in inputs.items()}
    results = compiled(lambda: {name: getattr(torch.special, name)(*each) for name, each in inputs.items()})()
    for name, (oracle, _) in SPECIAL.items():
        with mpmath.workdps(90 if name == "zeta" else 15):
            exact = [float(oracle(*each)) for each in zip(*(each.tolist() for each in inputs[name]))]
        oscillates = name.startswith(("bessel", "airy"))
        assert results[name].tolist() == pytest.approx(exact, rel=1e-10, abs=1e-11 * oscillates), name


def test_special_functions_at_their_edges():
    def function(x, y, shapes, shares):
        special, pairs = torch.special, (x[:-1, None], x[:-1])
        return (
            special.ndtri(shares), special.gammainc(*shapes), special.gammaincc(*pairs), special.bessel_y1(x),
            special.modified_bessel_k1(x), special.modified_bessel_k0(x), special.erfcx(x), *torch.frexp(y),
            torch.nextafter(y[:, None], y), special.legendre_polynomial_p(x[:5, None], x[:5] * 3),
        )  # fmt: skip

    x = torch.tensor([0, 0.5, 1, -1, 3, math.inf, -math.inf, math.nan])
    shares = torch.tensor([*SHARES, 0, 1, 2], dtype=torch.float64)
    given = x, torch.cat([x, torch.tensor([1e-44, -3e38])]), torch.tensor(SHAPES, dtype=torch.float64).T, shares
    for actual, expected in zip(compiled(function)(*given), function(*given), strict=True):
        torch.testing.assert_close(actual, expected, rtol=2e-6, atol=0, equal_nan=True)


def test_an_optimisers_step_on_lists(on_ref):
    model = torch.nn.Linear(3, 2)
    models = [model, copy.deepcopy(model)]
    ours, eager = (torch.optim.AdamW(each.parameters(), lr=0.1, weight_decay=0.1, foreach=True) for each in models)
    steps, x = [compiled(ours.step, fullgraph=False), eager.step], torch.randn(5, 3)
    for each, step in [*zip(models, steps)] * 2:
        each(x).square().sum().backward()
        step()
    torch.testing.assert_close(*(each.state_dict() for each in models))


def test_lstm_is_a_loop(on_ref):
    lstm = torch.nn.LSTM(3, 4, bidirectional=True, batch_first=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_matches(compiled(lstm), lstm, torch.randn(2, 5, 3))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer(norm_first, on_ref):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [4]])

    def function(x):
        return layer(x, src_key_padding_mask=padding), *layer.self_attn(x, x, x, key_padding_mask=padding)

    with torch.no_grad():
        assert_matches(compiled(function), function, x)


def test_operators_that_the_samples_leave_out(on_ref):
    def function(x, whole):
        return (
            F.interpolate(x, (4, 11), mode="bicubic", antialias=True), torch.gcd(whole, whole.T), whole.lcm(whole.T),
            torch._weight_norm(x, x[:, :1, :1, :1], 0), whole.abs().flatten().bincount(),
            torch.hamming_window(6), torch.blackman_window(5, False), torch.bartlett_window(4), torch.kaiser_window(7),
        )  # fmt: skip

    given = torch.randn(2, 2, 9, 7, requires_grad=True), torch.randint(-40, 40, (6, 6))
    assert_matches(compiled(function), function, *given)


def test_norms_and_resizing_at_sizes_that_vary(on_ref):
    layers = torch.nn.BatchNorm2d(4).eval(), torch.nn.GroupNorm(2, 4), torch.nn.AdaptiveAvgPool2d(3)
    model = torch.nn.Sequential(*layers, torch.nn.UpsamplingBilinear2d(5))
    ours = compiled(model, dynamic=True)
    for shape in [(2, 4, 7, 8), (3, 4, 10, 5)]:
        assert_matches(ours, model, torch.randn(shape))
