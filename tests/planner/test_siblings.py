"""Products with one rematerialised matrix and with its transpose share a kernel, which computes the matrix once."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import treadle as td
from treadle import Context, Tensor


def operands(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def torch_gradients(function, arrays):
    *leaves, cotangent = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    return [each.numpy() for each in torch.autograd.grad(function(*leaves), leaves, cotangent)]


def gradients_of(function):
    return lambda *tensors: function(*tensors[:-1]).gradient(*tensors[:-1], gradient=tensors[-1])


def joint_kernels(tensors):
    return [str(call) for call in td.plan(*tensors).calls if "summing loop" in str(call)]


def attention(q, k, v, **options):
    if isinstance(q, Tensor):
        return q.scaled_dot_product_attention(k, v, **options)
    return functional.scaled_dot_product_attention(q, k, v, **options)


def causal(q, k, v):
    return attention(q, k, v, is_causal=True)


CASES = {
    "causal, with rows that no tile divides": (causal, [(2, 139, 8)] * 4),
    "more keys than queries": (attention, [(2, 37, 8), (2, 150, 8), (2, 150, 5), (2, 37, 5)]),
    "grouped queries": (
        lambda q, k, v: attention(q, k, v, is_causal=True, enable_gqa=True),
        [(1, 6, 41, 8), (1, 2, 41, 8), (1, 2, 41, 8), (1, 6, 41, 8)],
    ),
    "heads after positions, and scaled keys": (
        lambda q, k, v: causal(q.transpose(1, 2), (k * 0.5).transpose(1, 2), v.transpose(1, 2)).transpose(1, 2),
        [(2, 40, 3, 8)] * 4,
    ),
    "a chain": (lambda a, b, c: (a @ b).tanh() @ c, [(2, 50, 4), (2, 4, 60), (2, 60, 6), (2, 50, 6)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_compute_the_matrix_once(name):
    function, shapes = CASES[name]
    arrays = operands(*shapes)
    with Context(PCONTIG=2, THREADS=2):
        results = gradients_of(function)(*map(Tensor, arrays))
        (kernel,) = joint_kernels(results)
        Tensor.realize(*results)
    assert kernel.count("exp(") + kernel.count("tanh(") == 1
    for result, expected in zip(results, torch_gradients(function, arrays)):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-4)


def test_one_joint_kernel_serves_lengths_that_vary():
    with Context(PCONTIG=2, THREADS=1):
        function = td.jit(gradients_of(causal), dynamic=True)
        for length in (131, 200):
            arrays = operands(*[(2, length, 8)] * 4)
            for result, expected in zip(function(*map(Tensor, arrays)), torch_gradients(causal, arrays)):
                np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-4)


def test_too_few_batches_for_the_threads_keep_their_kernels_apart():
    results = gradients_of(causal)(*map(Tensor, operands(*[(2, 40, 8)] * 4)))
    with Context(PCONTIG=2, THREADS=64):
        assert not joint_kernels(results)


def test_a_gradient_that_another_waits_for_keeps_its_kernel():
    a, b, c = arrays = operands((2, 40, 4), (2, 4, 40), (2, 40, 4))
    matrix = (Tensor(a) @ Tensor(b)).tanh()
    result = matrix.transpose(1, 2) @ (matrix @ Tensor(c)).cumsum(1)
    with Context(PCONTIG=2, THREADS=2):
        assert not joint_kernels([result])
        result.realize()
    a, b, c = (array.astype(np.float64) for array in arrays)
    expected = np.tanh(a @ b).swapaxes(1, 2) @ (np.tanh(a @ b) @ c).cumsum(1)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-3)


def test_a_mask_that_leaves_nothing_of_the_matrix():
    def function(a, b, c):
        is_kept = (torch if isinstance(a, torch.Tensor) else Tensor).arange(70) < 0
        matrix = is_kept.where(a @ b, 0) if isinstance(a, Tensor) else torch.where(is_kept, a @ b, 0)
        return matrix.log_softmax(-1) @ c

    arrays = operands((2, 37, 4), (2, 4, 70), (2, 70, 4), (2, 37, 4))
    with Context(PCONTIG=2, THREADS=1):
        results = td.jit(gradients_of(function))(*map(Tensor, arrays))
    for result, expected in zip(results, torch_gradients(function, arrays)):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-4)
