"""Gradients against PyTorch at zeros, infinities and the ends of each domain, and where an operand has no effect."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor.methods import both, case
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor

INF = math.inf
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")


def combinations(*choices):
    """One vector for each operand, which together hold every combination."""
    return list(np.array(list(itertools.product(*choices))).T)


FEW = [0.0, -0.0, INF, -INF, 1, -1, 2, 0.5]
SINGLES = [[*FEW, -0.5, 3, -3, 6, 100, -100, 1e-15, 1e15, 1e-30, -1e-30, 1e30, -1e30]]
PAIRS = combinations(FEW, FEW)
ROWS = [np.stack(combinations(*[[0, 2, -1, INF, -INF]] * 3), 1)]
EXTREME_ROWS = [[*ROWS[0], [0, 1e30, 1e30], [0, 0, 1e30], [1e-30, 1e-30, 1e30], [1e-30, 0, 0]]]


def zero_indices(x, *shape):
    return (Tensor if isinstance(x, Tensor) else torch.tensor)(np.zeros((len(x), *shape), np.int64))


FUNCTIONS = """neg abs sign square reciprocal exp exp2 log log2 log10 sqrt rsqrt sin cos tan asin acos atan tanh
sinh cosh asinh acosh atanh erf trunc floor ceil round sigmoid expm1 log1p erfc
lgamma digamma erfinv nan_to_num"""
ACTIVATIONS = (
    "relu relu6 hardtanh leaky_relu logsigmoid hardsigmoid hardswish elu celu selu silu softplus mish softsign"
)
BINARY = "add sub mul div pow maximum minimum fmod copysign logaddexp clamp atan2 hypot"
ALONG_AN_AXIS = "sum mean var std softmax log_softmax logsumexp cumsum logcumsumexp"
SWEEP = [
    *(case(name, SINGLES) for name in FUNCTIONS.split()),
    *(case(name, SINGLES, theirs=getattr(F, name)) for name in ACTIVATIONS.split()),
    case("gelu", SINGLES, theirs=lambda x: F.gelu(x, approximate="tanh")),
    case("gelu", SINGLES, "none", theirs=F.gelu),
    case("quick_gelu", SINGLES, theirs=lambda x: x * (1.702 * x).sigmoid()),
    case("clamp", SINGLES, -1, 1),
    *(case("pow", SINGLES, exponent) for exponent in [0, 1, 2, 3, 4, 5, 0.5, 1.5, -1, -2, -3]),
    case("pow", SINGLES, -0.5, theirs=torch.rsqrt),
    *(both("pow", SINGLES, lambda x, base=base: base**x) for base in [0, 1, 2]),
    *(case(name, PAIRS) for name in BINARY.split()),
    *(case("div", PAIRS, rounding_mode=mode) for mode in ["floor", "trunc"]),
    both("mod", PAIRS, lambda x, y: x % y),
    case("clamp", combinations(FEW, [-INF, 0, 2], [-1, 1, INF])),
    case("lerp", combinations(FEW, FEW, [*FEW, 0.25])),
    *(case(name, ROWS, 1) for name in ALONG_AN_AXIS.split()),
    *(case(name, EXTREME_ROWS, 1) for name in ["prod", "cumprod"]),
    *(both(name, ROWS, lambda x, name=name: getattr(x, name)(1)[0]) for name in ["cummax", "cummin", "sort"]),
    case("max", ROWS, 1, theirs=lambda x: x.amax(1)),
    case("min", ROWS, 1, theirs=lambda x: x.amin(1)),
    case("softmin", ROWS, 1, theirs=lambda x: F.softmin(x, 1)),
    case("layernorm", ROWS, theirs=lambda x: F.layer_norm(x, (3,))),
    *(case("normalize", ROWS, p, theirs=lambda x, p=p: F.normalize(x, p)) for p in [0, 0.5, 1, 2, 3, -1, INF, -INF]),
    *(case("norm", ROWS, p, 1) for p in [0.5, 1, 2, 3, -1, INF, -INF]),
    both("matmul", ROWS, lambda x: (x[:, None, :2] @ x[:, 1:, None])[:, 0]),
    case("max_pool2d", ROWS, (2,), padding=1, theirs=lambda x: F.max_pool1d(x, 2, padding=1)),
    case("avg_pool2d", ROWS, (2,), padding=1, theirs=lambda x: F.avg_pool1d(x, 2, padding=1)),
    case("interpolate", ROWS, 5, theirs=lambda x: F.interpolate(x[None], 5, mode="linear")[0]),
    *(both("scatter_reduce", EXTREME_ROWS,
           lambda x, how=how: x[:, :1].scatter_reduce(1, zero_indices(x, 2), x[:, 1:], how))
      for how in ["sum", "prod", "mean", "amax", "amin"]),
    *(case(name, ROWS, ours=lambda x, name=name: getattr(x, name)(zero_indices(x), reduction="none"),
           theirs=lambda x, name=name: getattr(F, name)(x, zero_indices(x), reduction="none"))
      for name in ["cross_entropy", "nll_loss"]),
    case("binary_crossentropy", combinations([0, 1, 0.5, 1e-30, 1e-10], [0, 1, 0.5]),
         ours=lambda x, y: x.binary_crossentropy(y.detach(), "none") + y,
         theirs=lambda x, y: F.binary_cross_entropy(x, y.detach(), reduction="none") + y),
    case("binary_crossentropy_logits", combinations(*SINGLES, [0, 1, 0.5]), "none",
         theirs=lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none")),
]  # fmt: skip


def pytorch_gradients(case, arrays, seed, dtype):
    leaves = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]
    found = torch.autograd.grad(case.theirs(*leaves), leaves, torch.tensor(seed, dtype=dtype))
    return [each.float().numpy() for each in found]


def check(case):
    """Each element is PyTorch's, in float32 or float64, unless PyTorch has NaN for it or for a result in its row."""
    arrays = [np.array(each, np.float32) for each in case.inputs]
    tensors = [Tensor(array) for array in arrays]
    result = case.ours(*tensors)
    seed = np.random.default_rng(0).uniform(1, 2, result.shape).astype(np.float32)
    gradients = result.gradient(*tensors, gradient=Tensor(seed))
    has_nan = case.theirs(*map(torch.tensor, arrays)).isnan().reshape(len(seed), -1).any(1).numpy()
    singles, doubles = (pytorch_gradients(case, arrays, seed, dtype) for dtype in (torch.float32, torch.float64))
    for gradient, single, double in zip(gradients, singles, doubles):
        found = gradient.numpy()
        is_settled = np.isnan(double) | np.isclose(found, single, 1e-4, 1e-6, equal_nan=True)
        np.testing.assert_allclose(np.where(is_settled, double, found)[~has_nan], double[~has_nan], 1e-4, 1e-6)


@pytest.mark.parametrize("case", SWEEP, ids=lambda case: case.method)
def test_special_values(case, on_ref):
    check(case)


COMPILED = ["asin", "acos", "sinh", "prod", "cumprod", "max_pool2d"]


@pytest.mark.parametrize("case", [each for each in SWEEP if each.method in COMPILED], ids=lambda case: case.method)
def test_special_values_compiled(case):
    check(case)


def gradient_of(function, values):
    x = Tensor(np.array(values, np.float32))
    return function(x).sum().gradient(x)[0]


def test_a_zero_factor_wins_over_a_product_that_overflows(on_ref):
    for factors in ([0, 0] + [2] * 128, [2] * 128 + [0, 0], [0] + [2] * 128 + [0]):
        assert_same(gradient_of(Tensor.prod, factors), np.zeros(130))
    assert_same(gradient_of(lambda x: x.cumprod(0), [0, 0, 1e30, 1e30]), [1, 0, 0, 0])
    assert_same(gradient_of(Tensor.prod, [0, math.nan, 2]), [math.nan, 0, math.nan])


def test_padding_never_takes_the_gradient_of_max_pooling(on_ref):
    assert_same(gradient_of(lambda x: x.max_pool2d((2,), padding=1), [[[-INF, 1]]]), [[[1, 1]]])
    rng = np.random.default_rng(0)
    for _ in range(40):
        kernel, stride, dilation = (tuple(rng.integers(1, most, 2).tolist()) for most in (6, 4, 3))
        padding = tuple(int(rng.integers(size // 2 + 1)) for size in kernel)
        options = kernel, stride, dilation, padding, bool(rng.integers(2))
        values = rng.choice([-INF, 0, 1], (2, 1, 9, 10), p=[0.9, 0.05, 0.05])
        leaf = torch.tensor(values, requires_grad=True)
        F.max_pool2d(leaf, kernel, stride, padding, dilation, options[-1]).sum().backward()
        for wrap in (lambda f: f, td.vmap):
            pool = wrap(lambda x, options=options: x.max_pool2d(*options))
            assert_same(gradient_of(pool, values), leaf.grad, str(options))


def test_the_differences_that_the_docs_list(on_ref):
    assert_same(gradient_of(lambda x: x.sqrt().floor(), [0]), [0])
    assert_same(gradient_of(lambda bound: Tensor([0.0]).clamp(bound, 1), [1]), [1])
    assert_same(gradient_of(lambda y: Tensor([0.0, 1.0]).binary_crossentropy(y, "none"), [0.5, 0.5]), [100, -100])
    assert_same(gradient_of(Tensor.logsumexp, [1e30, 1e30]), [0.5, 0.5])
    assert_same(gradient_of(Tensor.std, [1e30, 0]), [0, 0])
    assert_same(gradient_of(lambda x: x**-0.5, [-0.0]), [INF])
    assert_same(gradient_of(Tensor.relu6, [math.nan]), [1])


def overwritten(x):
    x = x.clone()
    x[0], x[1] = 1, 2
    return x


def dropped(x):
    with Tensor.train():
        return x.dropout(1)


WITHOUT_EFFECT = {
    "power 0": lambda x: x**0, "power 0.0": lambda x: x.half() ** 0.0, "base 1": lambda x: 1**x, "sign": Tensor.sign,
    "floor": Tensor.floor, "ceil": Tensor.ceil, "round": Tensor.round, "trunc": Tensor.trunc, "//": lambda x: x // 2,
    "sign of copysign": lambda x: Tensor(2.0).copysign(x), "dropout": dropped, "overwritten": overwritten,
    "alpha 0": lambda x: (-x.abs()).elu(0), "empty slice": lambda x: x[:0], "no repeats": lambda x: x.repeat(0, 1),
    "cropped": lambda x: x.pad((-3, 1)), "top 0": lambda x: x.topk(0)[0], "empty product": lambda x: x[:, :0] @ x[:0],
    "empty qr": lambda x: x[:, :0].qr("complete")[0], "empty svd": lambda x: x[:, :0].svd()[0],
    "empty convolution": lambda x: Tensor.ones(0, 1, 4).conv2d(x[:, None]),
    "empty transposed convolution": lambda x: Tensor.ones(0, 2, 4).conv_transpose2d(x[:, None]),
    "empty scatter": lambda x: Tensor.ones(2, 3).scatter(0, Tensor.zeros(0, 3, dtype="int32"), x),
}  # fmt: skip


@pytest.mark.parametrize("name", WITHOUT_EFFECT)
def test_an_operand_without_effect_has_a_gradient_of_zero(name, on_ref):
    function, values = WITHOUT_EFFECT[name], normal(2, 3)
    assert_same(gradient_of(function, values), np.zeros((2, 3)))
    for each in (lambda x: function(x * 2), td.jit(function)):
        x = Tensor(values, requires_grad=True)
        each(x).sum().realize().backward()
        assert_same(x.grad, np.zeros((2, 3)))


@pytest.mark.parametrize("requires_grad", [None, True])
def test_derivatives_beyond_the_degree_are_zero(requires_grad, on_ref):
    x, y = (Tensor(normal(3, seed=seed), requires_grad=requires_grad) for seed in range(2))
    first, _ = (3 * x + y).sum().gradient(x, y)
    assert_close(first, [3, 3, 3])
    for second in first.square().sum().gradient(x, y):
        assert_same(second, np.zeros(3))
        assert_same(second.sum().gradient(x)[0], np.zeros(3))
    slope = td.grad(lambda x: (3 * x).sum())
    assert_same(slope(x).sum().gradient(x)[0], np.zeros(3))
