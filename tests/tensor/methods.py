"""The table of methods: how to make each one's inputs, how to call it, and what PyTorch calls it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from treadle import Tensor


class Case(NamedTuple):
    method: str
    inputs: tuple[Callable, ...]
    """Each makes an array from a NumPy generator."""
    ours: Callable
    theirs: Callable
    is_compiled: bool = True
    """Each kernel takes time to compile, so further variations of a method run on REF alone."""


def case(method, inputs, *args, ours=None, theirs=None, **kwargs):
    """By default, both libraries have `method`, and both get the inputs followed by `args` and `kwargs`."""
    return Case(
        method,
        tuple(inputs),
        ours or (lambda *tensors: getattr(Tensor, method)(*tensors, *args, **kwargs)),
        theirs or (lambda *tensors: getattr(torch.Tensor, method)(*tensors, *args, **kwargs)),
    )


def both(method, inputs, expression):
    """An expression that reads the same in both libraries."""
    return Case(method, tuple(inputs), expression, expression)


def made(method, theirs, *args, **kwargs):
    return case(method, [], *args, theirs=lambda: theirs, **kwargs)


def on_ref(*cases):
    return [each._replace(is_compiled=False) for each in cases]


def written(x, value):
    """A copy with a slice and chosen rows overwritten."""
    x = x.clone()
    x[1:3, ::2] = value[::2]
    x[[4, 0]] = value * 2
    x[2] += value
    return x


def floats(*shape, low=-3.0, high=3.0):
    return lambda rng: rng.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low=-9, high=10):
    return lambda rng: rng.integers(low, high, shape).astype(np.int32)


def bools(*shape, share=0.5):
    return lambda rng: np.asarray(rng.random(shape) < share)


VECTOR, MATRIX, CUBE, ROW = floats(37), floats(5, 19), floats(3, 4, 19), floats(19)
SCALAR, EMPTY, INTEGERS = floats(), floats(3, 0), integers(5, 19)
POSITIVE, WIDE = floats(5, 19, low=0.1), floats(5, 19, low=-8, high=8)

CREATION = [
    made("zeros", torch.zeros(2, 3), 2, 3),
    made("ones", torch.ones(2, 0), (2, 0)),
    made("full", torch.full((2, 3), 7), (2, 3), 7),
    made("full", torch.tensor(True), (), True),
    made("arange", torch.arange(19), 19),
    made("arange", torch.arange(9, -20, -3), 9, -20, -3),
    made("arange", torch.arange(0.5, 2.0, 0.1), 0.5, 2.0, 0.1),
    made("arange", torch.arange(0), 5, 2),
    made("linspace", torch.linspace(-1, 4, 19), -1, 4, 19),
    made("linspace", torch.linspace(2, 4, 1), 2, 4, 1),
    made("eye", torch.eye(3, 5), 3, 5),
    case("full_like", [INTEGERS], 3, theirs=lambda x: torch.full_like(x, 3)),
    case("zeros_like", [floats(2, 3)], theirs=torch.zeros_like),
    case("ones_like", [SCALAR], theirs=torch.ones_like),
]

# Functions of one float are held to 4 ulp in test_floats.py.
ELEMENTWISE = [
    *(case(name, [MATRIX]) for name in ["neg", "abs", "sign", "square", "reciprocal", "relu", "sigmoid", "tanh"]),
    *(case(name, [MATRIX, ROW]) for name in ["add", "sub", "mul", "div", "maximum", "minimum", "fmod", "copysign"]),
    *(case(name, [INTEGERS, integers(5, 1)]) for name in ["bitwise_and", "bitwise_or", "bitwise_xor"]),
    *(
        case(name, [WIDE], theirs=getattr(F, name))
        for name in ["relu6", "hardtanh", "leaky_relu", "logsigmoid", "hardswish", "elu", "silu",
                     "softplus", "mish", "softsign"]
    ),
    case("swish", [WIDE], theirs=F.silu),
    # PyTorch's own hardsigmoid and celu round their constants to float32, and selu's defaults have six digits.
    case("hardsigmoid", [WIDE], theirs=lambda x: F.relu6(x + 3) / 6),
    case("celu", [WIDE], 0.5, theirs=lambda x: F.celu(x, 0.5)),
    case("selu", [WIDE], 1.6732632423543772, 1.0507009873554805, theirs=F.selu),
    case("softplus", [WIDE], 2.0, theirs=lambda x: F.softplus(x, 2.0)),
    case("gelu", [WIDE], theirs=lambda x: F.gelu(x, approximate="tanh")),
    case("gelu", [WIDE], "none", theirs=F.gelu),
    case("quick_gelu", [WIDE], theirs=lambda x: x * (1.702 * x).sigmoid()),
    *(case(name, [MATRIX]) for name in ["exp", "exp2", "sin", "cos", "atan", "sinh", "cosh", "asinh", "erf"]),
    *(case(name, [MATRIX]) for name in ["trunc", "ceil", "floor", "round", "isnan", "isinf", "isfinite"]),
    *(case(name, [POSITIVE]) for name in ["log", "log2", "log10", "sqrt", "rsqrt"]),
    *(case(name, [floats(5, 19, low=-0.95, high=0.95)]) for name in ["tan", "asin", "acos", "atanh"]),
    *(case(name, [MATRIX]) for name in ["expm1", "erfc"]),
    *(case(name, [MATRIX, ROW]) for name in ["atan2", "hypot"]),
    case("log1p", [POSITIVE]),
    case("acosh", [floats(5, 19, low=1.1)]),
    case("isinf", [MATRIX], False, theirs=torch.isneginf),
    case("exp", [INTEGERS]),
    case("div", [INTEGERS, integers(19, low=1)]),
    case("div", [MATRIX, ROW], rounding_mode="floor"),
    case("div", [INTEGERS, integers(19, low=1)], rounding_mode="trunc"),
    case("mod", [MATRIX, ROW], theirs=torch.remainder),
    case("pow", [POSITIVE, ROW]),
    case("pow", [INTEGERS, integers(19, low=0, high=6)]),
    both("pow", [POSITIVE], lambda x: (x**0, x**3, x**0.5, x**-2, x**1.7, 1.5**x)),
    both("add", [MATRIX], lambda x: (2 - x, 2 / x, 7 // x.detach(), 7 % x.detach(), np.float32(2) * x)),
    both("add", [floats(5, 1, 3), floats(4, 1)], lambda x, y: x + y),
    both("add", [SCALAR, EMPTY], lambda x, y: (x + y, x * x)),
    case("lshift", [INTEGERS], 3, theirs=lambda x: x << 3),
    case("rshift", [INTEGERS], 1, theirs=lambda x: x >> 1),
    case("bitwise_not", [INTEGERS]),
    case("logical_not", [INTEGERS]),
    case("clamp", [MATRIX], -1, 0.5),
    case("clip", [MATRIX], None, 0.5),
    case("lerp", [MATRIX, ROW, floats(5, 1, low=0, high=1)]),
    case("logaddexp", [WIDE, ROW]),
    case("isclose", [MATRIX, ROW], rtol=0.3, atol=0.2),
    case("where", [bools(5, 1), MATRIX, ROW], theirs=torch.where),
    case("where", [bools(5, 19)], 1, 2.5, theirs=lambda mask: torch.where(mask, 1, 2.5)),
    case("masked_fill", [MATRIX, bools(19)], -math.inf),
    case("bitcast", [MATRIX], "int32", theirs=lambda x: x.float().view(torch.int32)),
    *(case(name, [WIDE]) for name in ["int", "long", "short", "bool", "float", "double", "half", "bfloat16"]),
    case("cast", [INTEGERS], "float64", theirs=torch.Tensor.double),
]  # fmt: skip

MOVEMENT = [
    case("reshape", [CUBE], -1, 6),
    case("reshape", [EMPTY], 0, 5),
    both("reshape", [CUBE], lambda x: x.permute(2, 0, 1).reshape(6, 38)),
    case("view", [SCALAR], 1, 1),
    case("expand", [floats(4, 1)], 2, -1, 5),
    case("permute", [CUBE], 1, 2, 0),
    case("transpose", [CUBE], 0, -1),
    both("T", [MATRIX], lambda x: x.T),
    case("flip", [CUBE], (0, 2)),
    case("shrink", [CUBE], ((1, 3), None, (2, 11)), theirs=lambda x: x[1:3, :, 2:11]),
    case("squeeze", [floats(1, 3, 1)]),
    case("squeeze", [floats(1, 3, 1)], -1),
    case("unsqueeze", [MATRIX], -2),
    case("flatten", [CUBE], 1),
    case("flatten", [SCALAR]),
    case("unflatten", [CUBE], 1, (2, -1)),
    case("split", [MATRIX], 8, 1),
    case("split", [MATRIX], [2, 0, 3]),
    case("chunk", [VECTOR], 3),
    case("unfold", [MATRIX], 1, 4, 3),
    case("meshgrid", [ROW, floats(3)], indexing="xy", theirs=lambda *xs: torch.meshgrid(*xs, indexing="xy")),
    case("pad", [MATRIX], (2, 1, 0, 3), value=1.5, theirs=lambda x: F.pad(x, (2, 1, 0, 3), value=1.5)),
    case("pad", [MATRIX], ((1, -2), (-3, 4)), theirs=lambda x: F.pad(x, (-3, 4, 1, -2))),
    case("pad", [EMPTY], (1, 2), theirs=lambda x: F.pad(x, (1, 2))),
    *(
        case("pad", [CUBE], (3, 2, 1, 2), mode, theirs=lambda x, mode=mode: F.pad(x, (3, 2, 1, 2), mode))
        for mode in ["reflect", "replicate", "circular"]
    ),
    *on_ref(*(
        case("pad", [CUBE], widths, mode, theirs=lambda x, widths=widths, mode=mode: F.pad(x, widths, mode))
        for mode in ["constant", "reflect", "replicate", "circular"]
        for widths in [(-1, 1), (3, -16), (-2, -3), (-4, 5, 2, -1), (2, 3, -2, 2)]
    )),
    case("cat", [MATRIX, integers(5, 2), floats(5, 0), MATRIX], dim=1, theirs=lambda *xs: torch.cat(xs, 1)),
    case("stack", [MATRIX, MATRIX], dim=-1, theirs=lambda *xs: torch.stack(xs, -1)),
    case("stack", [SCALAR, SCALAR], theirs=lambda *xs: torch.stack(xs)),
    case("repeat", [MATRIX], 2, 1, 3),
    case("repeat_interleave", [MATRIX], 3, 0),
    case("repeat_interleave", [MATRIX], 2),
    case("roll", [MATRIX], (2, -23), (0, 1)),
    case("roll", [MATRIX], 7),
    case("diag", [ROW]),
    case("diagonal", [CUBE], -1, 2, 0),
    case("triu", [CUBE], 2),
    case("tril", [MATRIX], -1),
    case("gather", [MATRIX, integers(4, 7, low=0, high=19)], ours=lambda x, i: x.gather(1, i),
         theirs=lambda x, i: x.gather(1, i)),
    case("one_hot", [integers(5, low=0, high=7)], 7, theirs=lambda x: F.one_hot(x, 7)),
    both("__getitem__", [CUBE], lambda x: x[1, None, ::2, 3:-2]),
    both("__getitem__", [CUBE, integers(6, 2, low=-4, high=4)], lambda x, i: x[:, i]),
    both("__getitem__", [MATRIX, bools(5, 19)], lambda x, mask: x[mask]),
    both("__getitem__", [MATRIX, ROW], written),
]  # fmt: skip


def _after_backward(x):
    leaf = x.detach()
    leaf.requires_grad = True
    (leaf * leaf).backward(x.detach().cos())
    leaf.sin().sum().backward()
    return leaf.grad


def _number(method, read):
    """A property, as a tensor to compare."""
    return Case(method, (CUBE,), lambda x: Tensor(read(x)), lambda x: torch.tensor(read(x)))


STATE = [
    *(case(name, [MATRIX]) for name in ["clone", "detach", "contiguous"]),
    *(case(name, [MATRIX], theirs=torch.clone) for name in ["realize", "contiguous_backward"]),
    *(case(name, [MATRIX], ours=lambda x, name=name: getattr(x * 2, name)("CPU:1"), theirs=lambda x: x * 2)
      for name in ["to", "to_"]),
    case("assign", [MATRIX, ROW], ours=lambda x, y: x.detach().assign(y), theirs=lambda x, y: y.expand_as(x)),
    case("replace", [MATRIX, MATRIX], ours=lambda x, y: (x * 2).replace(y), theirs=lambda x, y: y),
    case("gradient", [MATRIX], ours=lambda x: (x * x.sin()).gradient(x, gradient=x.cos())[0],
         theirs=lambda x: torch.autograd.grad(x * x.sin(), x, x.cos(), create_graph=True)[0]),
    both("backward", [MATRIX], _after_backward),
    _number("shape", lambda x: list(x.shape)),
    _number("size", lambda x: [*x.size(), x.size(-1)]),
    _number("ndim", lambda x: x.ndim),
    _number("numel", lambda x: x.numel()),
    _number("dtype", lambda x: str(x.short().dtype).endswith("int16")),
    _number("element_size", lambda x: x.half().element_size()),
    _number("is_floating_point", lambda x: [x.is_floating_point(), x.int().is_floating_point()]),
    _number("item", lambda x: (x > 0).sum().item()),
    _number("tolist", lambda x: (x > 0).tolist()),
    _number("numpy", lambda x: (x > 0).numpy()),
    case("nbytes", [CUBE], ours=lambda x: Tensor(x.short().nbytes()), theirs=lambda x: torch.tensor(x.short().nbytes)),
    case("data", [INTEGERS], ours=lambda x: Tensor(x.data()), theirs=torch.clone),
    made("device", torch.tensor(True), ours=lambda: Tensor(Tensor(1, "cpu:1").device == "CPU:1")),
]  # fmt: skip


def drawn(method, theirs, *args, ours=None, **kwargs):
    """Random values agree in shape, mean, deviation and outer deciles, to a twentieth of the deviation."""

    def statistics(x):
        values = np.sort(x.numpy().astype(np.float64), axis=None)
        return np.array([*x.shape, values.mean(), values.std(), *values[[len(values) // 10, -len(values) // 10]]])

    def from_ours():
        Tensor.manual_seed(0)
        torch.manual_seed(0)
        found, wanted = statistics(ours() if ours else getattr(Tensor, method)(*args, **kwargs)), statistics(theirs())
        return Tensor(np.abs(found - wanted) < 0.05 * wanted[-3])

    return Case(method, (), from_ours, lambda: torch.ones(6, dtype=torch.bool))


def _blank():
    return torch.empty(200, 300)


RANDOM = [
    made("empty", torch.zeros(2, 3, dtype=torch.int32), ours=lambda: Tensor.empty(2, 3, dtype="int32") * 0),
    made("manual_seed", torch.ones(9, dtype=torch.bool),
         ours=lambda: (Tensor.manual_seed(3) or Tensor.rand(9)) == (Tensor.manual_seed(3) or Tensor.rand(9))),
    made("randperm", torch.arange(19), ours=lambda: Tensor.randperm(19).sort()[0]),
    drawn("rand", lambda: _blank().uniform_(), 200, 300),
    drawn("randn", lambda: _blank().normal_(), 200, 300),
    drawn("rand_like", lambda: _blank().uniform_(), ours=lambda: Tensor.ones(200, 300).rand_like()),
    drawn("randn_like", lambda: _blank().normal_(), ours=lambda: Tensor.ones(200, 300).randn_like()),
    drawn("randint", lambda: _blank().random_(-3, 4), 200, 300, low=-3, high=4),
    drawn("normal", lambda: _blank().normal_(2, 3), 200, 300, mean=2, std=3),
    drawn("uniform", lambda: _blank().uniform_(2, 3), 200, 300, low=2, high=3),
    drawn("scaled_uniform", lambda: _blank().uniform_(-1, 1) / 60000**0.5, 200, 300),
    drawn("glorot_uniform", lambda: torch.nn.init.xavier_uniform_(_blank()), 200, 300),
    drawn("kaiming_uniform", lambda: torch.nn.init.kaiming_uniform_(_blank(), 0.5), 200, 300, a=0.5),
    drawn("kaiming_normal", lambda: torch.nn.init.kaiming_normal_(_blank(), 0.5), 200, 300, a=0.5),
    drawn("multinomial", lambda: torch.tensor([[1.0, 0, 3, 4]] * 2).multinomial(30000, True),
          ours=lambda: Tensor([[1.0, 0, 3, 4]] * 2).multinomial(30000, True)),
]  # fmt: skip

REDUCTIONS = [
    *(case("sum", [CUBE], axis, keepdim) for axis, keepdim in [(0, False), (-1, True), ((0, 2), False)]),
    *(case(name, [maker]) for name in ["sum", "mean", "max", "argmax"] for maker in [MATRIX, SCALAR]),
    *(case(name, [EMPTY], 1) for name in ["sum", "prod", "mean", "any", "all", "logsumexp", "cumsum", "softmax"]),
    case("sum", [EMPTY], 0),
    case("sum", [bools(5, 19)], 1),
    case("prod", [MATRIX], 0),
    case("max", [CUBE], (0, 1), theirs=lambda x: x.amax((0, 1))),
    case("min", [INTEGERS], 1, True, theirs=lambda x: x.amin(1, True)),
    case("any", [bools(5, 19, share=0.05)], 1),
    case("all", [bools(5, 19, share=0.9)], 0),
    case("allclose", [MATRIX, MATRIX], atol=1.0, theirs=lambda x, y: torch.tensor(x.allclose(y, atol=1.0))),
    case("argmax", [INTEGERS], 1),
    case("argmin", [CUBE], 1, True),
    case("mean", [CUBE], (0, 1)),
    case("var", [floats(5, 19, low=1000, high=1010)], 1),
    case("std", [MATRIX], 0, correction=0, theirs=lambda x: x.std(0, correction=0)),
    case("var_mean", [MATRIX], 1, theirs=lambda x: torch.var_mean(x, 1)),
    case("std_mean", [MATRIX], theirs=torch.std_mean),
    case("softmax", [floats(5, 19, low=-200, high=200)], -1),
    case("softmax", [CUBE], 1),
    case("softmax", [SCALAR], 0),
    case("log_softmax", [floats(5, 19, low=-200, high=200)], -1),
    case("softmin", [MATRIX], 0, theirs=lambda x: F.softmin(x, 0)),
    case("logsumexp", [floats(5, 19, low=500, high=505)], 1),
    case("cumsum", [CUBE], 1),
    case("cumsum", [INTEGERS], -1),
    case("cumprod", [MATRIX], 0),
]

QUERY, KEY, SHARED_KEY = floats(2, 4, 7, 8), floats(2, 4, 9, 8), floats(2, 2, 9, 8)
PRODUCT_SHAPES = [
    ((19,), (19,)), ((5, 19), (19,)), ((19,), (19, 5)), ((1, 70), (70, 33)), ((37, 45), (45, 51)), ((3, 1), (1, 4)),
    ((2, 1, 5, 7), (3, 7, 4)), ((7,), (2, 7, 3)), ((3, 0), (0, 4)), ((0, 3), (3, 4)),
]  # fmt: skip


def attention(inputs, **options):
    theirs = F.scaled_dot_product_attention
    return case("scaled_dot_product_attention", inputs, theirs=lambda *xs: theirs(*xs, **options), **options)


LAYERS = [
    *(case("matmul", [floats(*left), floats(*right)]) for left, right in PRODUCT_SHAPES),
    case("matmul", [INTEGERS, integers(19, 3)]),
    both("matmul", [MATRIX, MATRIX], lambda x, y: (x @ y.T, x.T @ y)),
    case("dot", [ROW, ROW]),
    case("linear", [CUBE, floats(19, 6), floats(6)], theirs=lambda x, w, b: F.linear(x, w.T, b)),
    case("sequential", [MATRIX], [Tensor.relu, Tensor.neg], theirs=lambda x: -x.relu()),
    case("layernorm", [CUBE], theirs=lambda x: F.layer_norm(x, (19,))),
    case("layernorm", [CUBE], (1, 2), 0.1, theirs=lambda x: F.layer_norm(x, (4, 19), eps=0.1)),
    case("dropout", [MATRIX], theirs=lambda x: x),
    attention([QUERY, KEY, KEY]),
    attention([QUERY, KEY, KEY], is_causal=True),
    attention([QUERY, KEY, KEY, bools(7, 9, share=0.15)]),
    attention([QUERY, SHARED_KEY, SHARED_KEY, floats(4, 7, 9)], enable_gqa=True),
]

BASIC_CASES = [*CREATION, *RANDOM, *ELEMENTWISE, *MOVEMENT, *STATE, *REDUCTIONS, *LAYERS]
