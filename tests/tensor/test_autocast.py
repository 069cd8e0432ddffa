"""Products under autocast, beside PyTorch in float64 with each factor rounded by hand."""

import threading

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treadle as td
from treadle import Context, Tensor, dtypes, nn


class Rounded(torch.autograd.Function):
    """Rounds a value or its gradient. The backward pass does the other, so a second derivative is rounded too."""

    @staticmethod
    def forward(context, x, dtype, rounds_value):
        context.options = dtype, not rounds_value
        return x.float().to(getattr(torch, dtype)).double() if rounds_value else x.clone()

    @staticmethod
    def backward(context, gradient):
        return Rounded.apply(gradient, *context.options), None, None


def rounding(product, dtype="bfloat16"):
    return lambda *factors: Rounded.apply(product(*(Rounded.apply(x, dtype, True) for x in factors)), dtype, False)


matmul = rounding(torch.matmul)


def normals(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def expected_results(function, arrays):
    """The result, its gradient's seed, and the gradients of the operands."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    result = function(*leaves)
    seed = np.random.default_rng(1).standard_normal(tuple(result.shape), np.float32)
    return seed, [result, *torch.autograd.grad(result, leaves, torch.tensor(seed).double())]


def assert_close(results, expected, tolerance=2e-6):
    """Relative to the largest value. One rounding too many or too few is 2e-4 even in float16."""
    for result, wanted in zip(results, expected, strict=True):
        wanted = wanted.detach().numpy()
        assert result.dtype is dtypes.float32
        np.testing.assert_allclose(result.numpy(), wanted, rtol=0, atol=tolerance * abs(wanted).max())


def check(ours, theirs, shapes, dtype="bfloat16", tolerance=2e-6, place=lambda number, tensor: tensor):
    arrays = normals(*shapes)
    seed, expected = expected_results(theirs, arrays)
    leaves = [place(number, Tensor(array)) for number, array in enumerate(arrays)]
    with td.autocast(dtype):
        result = ours(*leaves)
    assert_close([result, *result.gradient(*leaves, gradient=Tensor(seed, result.device))], expected, tolerance)


def ragged(rows, matrices):
    return torch.cat([run @ matrix for run, matrix in zip(rows.split([5, 0, 14]), matrices)])


PRODUCTS = {
    "matmul": (Tensor.matmul, torch.matmul, [(3, 13, 40), (40, 35)]),
    "dot": (Tensor.dot, torch.dot, [(50,), (50,)]),
    "einsum": (lambda a, b: Tensor.einsum("bij,kj->kbi", a, b), lambda a, b: torch.einsum("bij,kj->kbi", a, b),
               [(2, 5, 9), (7, 9)]),
    "conv2d": (lambda x, w: x.conv2d(w, stride=2, padding=1), lambda x, w: F.conv2d(x, w, None, 2, 1),
               [(2, 8, 7, 7), (8, 8, 3, 3)]),
    "conv_transpose2d": (lambda x, w: x.conv_transpose2d(w, stride=2), lambda x, w: F.conv_transpose1d(x, w, None, 2),
                         [(2, 4, 6), (4, 3, 3)]),
    "ragged_dot": (lambda x, w: x.ragged_dot(w, [5, 0, 14]), ragged, [(19, 8), (3, 8, 16)]),
}  # fmt: skip


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("device", "dtype"), [("CPU", "bfloat16"), ("REF", "bfloat16"), ("REF", "float16")])
def test_factors_are_rounded_in_both_passes_and_results_are_not(name, device, dtype):
    ours, theirs, shapes = PRODUCTS[name]
    with Context(DEV=device):
        check(ours, rounding(theirs, dtype), shapes, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("device", "target"), [("CPU", "host"), ("CPU", "sse2"), ("SIM", "sm_80")])
def test_every_target_rounds_alike_and_no_bias_is_rounded(device, target, dtype):
    product = rounding(torch.matmul, dtype)
    with Context(DEV=device, TARGET=target):
        check(Tensor.linear, lambda x, w, b: product(x, w) + b, [(32, 16), (16, 32), (32,)], dtype)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_ties_overflow_and_nan_round_as_a_cast_does(dtype):
    ties = [0x3F808000, 0x3F818000, 0x3F801000, 0x3F803000, 0x3F808001, 0x00018000]
    extremes = [0x7F7FFFFF, 0x477FF000, 0xFF800000, 0x7F800001, 0xFFFFFFFF]
    values = np.array(ties + extremes, np.uint32).view(np.float32)[:, None]
    with td.autocast(dtype), np.errstate(all="ignore"):
        np.testing.assert_array_equal((Tensor(values) @ Tensor([[1.0]])).numpy(), values.astype(dtype).astype("f"))


def test_a_second_derivative_rounds_its_factors_too(on_ref):
    (weights,) = normals((6, 7))

    def theirs(a, b):
        return torch.autograd.grad(matmul(a, b), a, torch.tensor(weights).double(), create_graph=True)[0] + a

    check(lambda a, b: (a @ b).gradient(a, gradient=Tensor(weights))[0] + a, theirs, [(6, 5), (5, 7)])


def attention(q, k, v):
    scores = matmul(q, k.mT) * q.shape[-1] ** -0.5
    return matmul(scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).softmax(-1), v)


def causal(q, k, v):
    return q.scaled_dot_product_attention(k, v, is_causal=True)


def test_both_products_of_attention_round(on_ref):
    check(causal, attention, [(2, 9, 16)] * 3)


@Context(PCONTIG=2)
def test_fused_attention_differs_only_by_roundings_of_its_weights():
    """Large scores make the rounding of queries and keys count for far more than those."""
    arrays = [array * scale for array, scale in zip(normals(*[(150, 16)] * 3), (4, 4, 1))]
    seed, expected = expected_results(attention, arrays)
    leaves = [*map(Tensor, arrays)]
    with td.autocast("bfloat16"):
        result = causal(*leaves)
    results = [result, *result.gradient(*leaves, gradient=Tensor(seed))]
    Tensor.realize(*results)
    assert_close(results, expected, 6e-3)
    unrounded = F.scaled_dot_product_attention(*map(torch.tensor, arrays), is_causal=True)
    assert (unrounded - expected[0]).abs().max() > 2e-2 * expected[0].abs().max()


def test_vmap():
    check(td.vmap(Tensor.matmul, (0, None)), matmul, [(3, 4, 8), (8, 5)])


def test_a_loop_and_its_gradient():
    def ours(xs, w):
        return td.scan(lambda total, x: (total + x @ w, x.sum()), Tensor.zeros(4, 16), xs)[0]

    check(ours, lambda xs, w: sum(matmul(x, w) for x in xs), [(3, 4, 8), (8, 16)])


@pytest.mark.parametrize("axes", [(0, None), (1, 0)], ids=["rows", "terms"])
def test_sharded_sums_are_finished_before_they_are_rounded(axes):
    def place(number, tensor):
        return tensor.shard(("CPU", "CPU:1"), (*axes, None)[number])

    shapes = [(6, 8), (8, 4), (4, 5)]
    check(lambda a, b, c: a @ b @ c, lambda a, b, c: matmul(matmul(a, b), c), shapes, place=place)


def test_the_mode_is_part_of_a_traces_signature_and_backward_may_follow_the_block():
    x, w = normals((33, 70), (70, 64))
    weight = Tensor(w, requires_grad=True)
    function = td.jit(lambda x: x @ weight)
    for dtype in (None, "bfloat16", "float16", "bfloat16", None):
        seed, (result, _, gradient) = expected_results(rounding(torch.matmul, dtype or "float32"), [x, w])
        with td.autocast(dtype):
            found = function(Tensor(x))
        weight.grad = None
        found.backward(Tensor(seed))
        assert_close([found, weight.grad], [result, gradient])


def test_grad_of_a_decorated_function(on_ref):
    x, w = normals((4, 8), (8, 3))
    found = td.grad(td.autocast(dtypes.bfloat16)(lambda w: (Tensor(x) @ w).mean()))(Tensor(w))
    leaf = torch.tensor(w).double().requires_grad_()
    assert_close([found], torch.autograd.grad(matmul(torch.tensor(x).double(), leaf).mean(), leaf))


UNROUNDED = {
    "float64": lambda a, b: a.double() @ b.double(),
    "a float64 result": lambda a, b: a.matmul(b, "float64"),
    "integers": lambda a, b: (a * 999).int() @ (b * 999).int(),
    "the other 16-bit type": lambda a, b: a.half() @ b.half(),
    "an einsum that sums nothing": lambda a, b: Tensor.einsum("ij,ij->ij", a, b),
    "norms and losses": lambda a, b: a.layernorm().cross_entropy(b.softmax()),
    "turned off": td.autocast(None)(Tensor.matmul),
}


@pytest.mark.parametrize("name", UNROUNDED)
def test_what_is_left_alone(on_ref, name):
    a, b = map(Tensor, normals((8, 8), (8, 8)))
    np.testing.assert_array_equal(td.autocast("bfloat16")(UNROUNDED[name])(a, b).numpy(), UNROUNDED[name](a, b).numpy())


def test_an_optimiser_steps_in_float32(on_ref):
    def stepped(dtype):
        weight, gradient = map(Tensor, normals((6, 8), (6, 8)))
        optimiser = nn.optim.Muon([weight])
        weight.grad = gradient
        with td.autocast(dtype):
            optimiser.step()
        return weight.numpy()

    np.testing.assert_array_equal(stepped("bfloat16"), stepped(None))


def test_other_threads_do_not_round():
    x, found = Tensor([1 + 2**-10]), []
    with td.autocast("bfloat16"):
        thread = threading.Thread(target=lambda: found.append((x @ Tensor([1.0])).item()))
        thread.start()
        thread.join()
        assert [*found, (x @ Tensor([1.0])).item()] == [1 + 2**-10, 1]


@pytest.mark.parametrize("dtype", ["float32", "int8", "cpu", True, len])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(td.DTypeError, match='autocast needs "bfloat16", "float16" or None'):
        td.autocast(dtype)
