"""Complex tensors against PyTorch, in values and gradients."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import treadle as td
from treadle import DTypeError, Tensor, dtypes, nn

FUNCTIONS = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
    "asinh",
    "acosh",
    "atanh",
    "sigmoid",
    "abs",
    "angle",
    "conj",
    "neg",
    "square",
    "reciprocal",
]
INDEX = np.array([[2, 0, 0, 3], [1, 1, 2, 0], [0, 3, 1, 2]])


def numbers(*shape, seed=0, dtype=np.complex128):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.array(parts[0] + 1j * parts[1], dtype)


def assert_close(actual, expected, roundings=64):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().resolve_conj().resolve_neg()
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 0 if actual.dtype == bool else roundings * np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, tolerance, tolerance / 8)


def compare(ours, theirs, *arrays):
    given = [torch.tensor(each, requires_grad=True) for each in arrays]
    own = [Tensor(each, requires_grad=True) for each in arrays]
    actual, expected = ours(*own), theirs(*given)
    assert_close(actual, expected)
    if expected.requires_grad:
        seed = torch.randn(expected.shape, dtype=expected.dtype, generator=torch.manual_seed(0))
        actual.backward(Tensor(seed.numpy()))
        expected.backward(seed)
        for mine, other in zip(own, given):
            if other.grad is not None:
                assert_close(mine.grad, other.grad)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(on_ref, name):
    on_axes = np.array([0.5, -0.5, 0.5j, -0.5j, 1e-9 + 2e-9j, 1 + 0.25j])
    compare(getattr(Tensor, name), getattr(torch, name), np.concatenate([2 * numbers(40), on_axes]))


@pytest.mark.parametrize("name", ["sqrt", "log", "log1p", "asin", "acos", "atan", "asinh", "acosh", "atanh", "angle"])
def test_the_sign_of_zero_chooses_the_side_of_a_cut(on_ref, name):
    z = np.array([complex(*each) for a in (3, -3) for b in (0.0, -0.0) for each in ((a, b), (b, a))])
    assert_close(getattr(Tensor(z), name)(), getattr(np, name)(z))


def test_large_and_small_values_do_not_overflow():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, -1e38 + 1e-38j], np.complex64)
    x = Tensor(z)
    for actual, expected in (
        (x.abs(), abs(z)),
        (x.sqrt(), np.sqrt(z)),
        (x.log(), np.log(z)),
        (x / x.conj(), z / z.conj()),
    ):
        np.testing.assert_allclose(actual.numpy(), expected, 1e-6)
    far = Tensor([200 + 1j, -200 + 1j])
    assert_close(far.tanh(), np.complex64([1, -1]))
    assert_close(far.sigmoid(), np.complex64([1, 0]))
    assert Tensor([math.inf, -math.inf], dtype="complex64").exp().tolist() == [math.inf, 0]
    assert (Tensor(0j) ** Tensor([0j, 2, 0.5 + 1j])).tolist() == [1, 0, 0]


def written(z, w, x):
    z = z.clone()
    z[0] = w[1] * 2j
    z[:, 1:3] *= w[:, :2]
    z.real[1] = x[0]
    z.imag += x
    z[[2, 0], [1, 3]] = w[0, :2]
    return z


ALIKE = {
    "arithmetic": lambda z, w, x: (z * w - x) / (w + 2j) + x / z - (1 - 0.5j) * z / 3,
    "powers": lambda z, w, x: z**w + z**3 + w**-2 + z**0.5 + z**1.7 + 2**w + x**1j + z**0,
    "parts": lambda z, w, x: z.real * w.imag + z.conj().imag,
    "comparisons": lambda z, w, x: (z == w) | (z != z.conj()) & (z.real == x),
    "sums": lambda z, w, x: z.sum(0) * w.mean() + z.cumsum(1) + z.var(0) + w.std(),
    "products": lambda z, w, x: z.prod() + z.prod(1, True) + w.cumprod(1),
    "matmul": lambda z, w, x: z @ w.T.conj() @ z @ w[0],
    "views": lambda z, w, x: z.T.reshape(2, 6)[:, ::2].flip(1).unsqueeze(0).expand(2, 2, 3) * w[0, 0],
    "indexing": lambda z, w, x: z[[2, 0, 0]] + w[x > 0].sum() + z.roll(1, 1).tril() + w.diagonal()[:, None],
    "windows": lambda z, w, x: z.unfold(1, 2, 1) * w.repeat(1, 2)[:, :2, None].sum(1, True),
    "writes": written,
    "casts": lambda z, w, x: z.cfloat().cdouble().detach() + x.cdouble() * w.bool(),
    "predicates": lambda z, w, x: (z / (x > 0)).isfinite() & ~w.isnan() & ~w.isinf() | z.isclose(w, atol=1),
}
SPELLED_APART = {
    "complex": (lambda z, w, x: Tensor.complex(x, z.imag[0]), lambda z, w, x: torch.complex(x, z.imag[0])),
    "polar": (lambda z, w, x: Tensor.polar(z.abs(), x), lambda z, w, x: torch.polar(z.abs(), x)),
    "pairs": (
        lambda z, w, x: (z.view_as_real() * x[..., None]).flip(2).view_as_complex(),
        lambda z, w, x: torch.view_as_complex((torch.view_as_real(z) * x[..., None]).flip(2)),
    ),
    "einsum": (
        lambda z, w, x: Tensor.einsum("ij,kj,ki->j", z, w, x[:, :3]),
        lambda z, w, x: torch.einsum("ij,kj,ki->j", z, w, x[:, :3] + 0j),
    ),
    "cat": (lambda z, w, x: z.cat(x, w, dim=1), lambda z, w, x: torch.cat([z, x, w], 1)),
    "pad": (
        lambda z, w, x: z.pad((1, 2), value=3) + w.pad((2, 1), "reflect") + z.pad((0, 3), value=1j),
        lambda z, w, x: (
            (pad := torch.nn.functional.pad)(z, (1, 2), value=3)
            + pad(w, (2, 1), "reflect")
            + torch.cat([z, torch.full((3, 3), 1j)], 1)
        ),
    ),
    "where": (lambda z, w, x: (x > 0).where(z, 0.1j), lambda z, w, x: torch.where(x > 0, z, 0.1j)),
    "scatter": (
        lambda z, w, x: z.scatter(1, INDEX, w, "add").gather(1, INDEX),
        lambda z, w, x: z.scatter_add(1, torch.tensor(INDEX), w).gather(1, torch.tensor(INDEX)),
    ),
    "convolution": (
        lambda z, w, x: z[None].conv2d(w[None, :, :2], padding=1),
        lambda z, w, x: torch.conv1d(z[None], w[None, :, :2], padding=1),
    ),
}
CASES = {name: (each, each) for name, each in ALIKE.items()} | SPELLED_APART


@pytest.mark.parametrize("name", CASES)
def test_methods(on_ref, name):
    compare(*CASES[name], numbers(3, 4), numbers(3, 4, seed=1), numbers(3, 4, seed=2).real)


@pytest.mark.parametrize("name", ["arithmetic", "powers", "matmul", "writes", "pairs"])
def test_forward_mode(on_ref, name):
    (ours, theirs), shape = CASES[name], (3, 4)
    point, direction = (
        (numbers(*shape, seed=n), numbers(*shape, seed=n + 1), numbers(*shape).real * n) for n in (1, 3)
    )
    expected = torch.autograd.functional.jvp(
        theirs, tuple(map(torch.tensor, point)), tuple(map(torch.tensor, direction))
    )
    assert_close(td.jvp(ours, point, direction)[1], expected[1])


def test_checkpoint():
    compare(td.checkpoint(lambda z: (z * z).exp()), lambda z: (z * z).exp(), numbers(5))


@pytest.mark.parametrize("name", ["arithmetic", "matmul", "writes"])
def test_compiled(name):
    ours, theirs = CASES[name]
    compare(td.jit(ours), theirs, numbers(3, 4), numbers(3, 4, seed=1), numbers(3, 4, seed=2).real)


def test_a_product_is_four_real_ones():
    z = Tensor.empty(64, 64, dtype="complex64")
    assert sum("matmul" in call.name for call in td.plan(z @ z).calls) == 4


def test_writes_are_made_in_place():
    z = Tensor(expected := numbers(300, 100)).realize()
    z[7] = expected[7] = 2j
    assert td.plan(z).scratch_bytes == 0 and "result" not in str(td.plan(z))
    z.view_as_real()[3, :, 1] = expected.imag[3] = 5
    assert_close(z, expected)


def test_promotion():
    def kind(left, right):
        return (Tensor(1, dtype=left) * (Tensor(1, dtype=right) if isinstance(right, str) else right)).dtype.name

    assert {kind(each, 1j) for each in ("bool", "int64", "float16", "float32", "complex64")} == {"complex64"}
    assert kind("float64", 1j) == kind("float64", "complex64") == kind("float64", [1j]) == "complex128"
    assert kind("complex64", "int64") == kind("complex64", [0.5]) == "complex64"
    assert not any(each.is_complex for each in dtypes.all) and not Tensor(1j).is_floating_point()


@pytest.mark.parametrize("dtype", dtypes.all_complex, ids=str)
def test_to_and_from_other_libraries(on_ref, dtype):
    array = numbers(3, 4, dtype=dtype.numpy)
    z = Tensor(array)
    assert z.dtype is dtype and z.tolist() == array.tolist() and complex(z[1, 2]) == z[1, 2].item() == array[1, 2]
    assert_close(torch.from_dlpack(z.T), array.T)
    assert_close(np.from_dlpack(z.imag), array.imag)
    assert_close(td.from_dlpack(torch.tensor(array).T) * 1j, array.T * 1j)
    for restored in pickle.loads(pickle.dumps(z.view_as_real())), copy.deepcopy(z.view_as_real()):
        assert_close(restored.view_as_complex(), array)
    assert Tensor.full((1,), 1 - 2j, dtype).tolist() == Tensor([1 - 2j]).tolist() == [1 - 2j]
    assert Tensor.eye(2, dtype=dtype).tolist() == [[1, 0], [0, 1]]


def test_random(on_ref):
    Tensor.manual_seed(0)
    normal, uniform = (draw(100, 200, dtype="complex64").numpy().ravel() for draw in (Tensor.randn, Tensor.rand))
    np.testing.assert_allclose(np.cov(normal.real, normal.imag), np.eye(2) / 2, atol=0.02)
    np.testing.assert_allclose(np.cov(uniform.real, uniform.imag), np.eye(2) / 12, atol=0.003)
    assert abs(normal.mean()) < 0.02 and abs(uniform.mean() - (0.5 + 0.5j)) < 0.01


def test_loops_vmap_and_varying_sizes():
    def recurrence(rate, inputs):
        return td.scan(lambda state, x: (state * rate + x,) * 2, rate.zeros_like(), inputs)[1]

    def unrolled(rate, inputs):
        return torch.stack([sum(inputs[j] * rate ** (i - j) for j in range(i + 1)) for i in range(len(inputs))])

    batched = td.jit(td.vmap(recurrence, (0, 1), 1), dynamic=True)
    for steps in 3, 5:
        compare(batched, unrolled, numbers(4), numbers(steps, 4, seed=1))
    z = Tensor(array := numbers(4))
    assert_close(td.loop(4, lambda i: z[i] * z[i], reduce="prod"), (array * array).prod())


def test_sharded():
    array = numbers(6, 4)
    z = Tensor(array).shard(("CPU:0", "CPU:1"), 0)
    assert_close((z.conj().T @ z).to("CPU"), array.conj().T @ array)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("Adam", {"amsgrad": True}), ("AdamW", {})]
)
def test_training(on_ref, name, options):
    x, start = numbers(5, 3), numbers(3, seed=1)
    ours, theirs = Tensor(start), torch.tensor(start, requires_grad=True)
    for weight, inputs, library in (ours, Tensor(x), nn), (theirs, torch.tensor(x), torch.nn):
        optimiser = getattr(nn.optim if library is nn else torch.optim, name)([weight], lr=0.1, **options)
        for _ in range(3):
            optimiser.zero_grad()
            (inputs @ weight - 1j).abs().sum().backward()
            library.utils.clip_grad_norm_([weight], 1.0, 1)
            optimiser.step()
    assert_close(ours, theirs)


def test_saving_and_loading(tmp_path):
    arrays = {"narrow": numbers(2, 3, dtype=np.complex64), "wide": numbers(3), "scalar": numbers()}
    nn.state.safe_save({name: Tensor(each) for name, each in arrays.items()}, path := tmp_path / "z.safetensors")
    for name, loaded in nn.state.safe_load(path).items():
        assert_close(loaded, arrays[name], roundings=0)


REFUSED = [
    "max",
    "min",
    "argmax",
    "sort",
    "argsort",
    "cummax",
    "softmax",
    "logsumexp",
    "relu",
    "gelu",
    "erf",
    "floor",
    "ceil",
    "round",
    "sign",
    "float",
    "int",
    "double",
    "layernorm",
    "unique",
]


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_real_numbers_says_so(name):
    with pytest.raises(DTypeError, match=f"{name} needs real numbers, got complex64"):
        getattr(Tensor([1j, 2, 3]), name)()


@pytest.mark.parametrize(
    "call",
    [
        lambda z: z < 1, lambda z: z.real >= 1j, lambda z: z // 2, lambda z: z % 2, lambda z: ~z, lambda z: z.clamp(0),
        lambda z: z.maximum(0), lambda z: z.bitcast("int64"), lambda z: float(z[0]), lambda z: z.real.imag,
        lambda z: z.real.assign(z), lambda z: z.real.__setitem__(0, 1j), lambda z: z.real.__setitem__(0, z[0]),
        lambda z: z.real.pad((1, 1), value=1j), lambda z: Tensor([1j], dtype="float32"), lambda z: z.complex(z),
        lambda z: Tensor(z.numpy(), dtype="int32"), lambda z: Tensor.full((2,), 1j, "float32"), lambda z: z.atan2(1),
        lambda z: z.requires_grad_().sum().backward(), lambda z: z.hypot(z),
        td.jacfwd(Tensor.conj), lambda z: z.logaddexp(z),
    ],
)  # fmt: skip
def test_no_part_is_dropped_unnoticed(on_ref, call):
    with pytest.raises(DTypeError):
        call(Tensor([1j, 2, 3]))
