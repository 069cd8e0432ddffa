"""What the engines spell differently, each in its best ordinary form. An engine is imported when it is asked for."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.work import CORES

EPSILON = 1e-5

Ops = SimpleNamespace


def _with_conv_gradients(ops: Ops) -> Ops:
    """For engines that drop the forward convolution when only its gradients are used."""
    ops.conv_gradients = lambda x, weight, cotangent, **options: ops.gradients(
        lambda x, weight: ops.conv(x, weight, None, **options), (x, weight), cotangent
    )
    return ops


def method_ops(tensor: Any) -> Ops:
    """For Treadle and tinygrad, whose classes `tensor` have the same methods."""
    ops = Ops(
        gelu=tensor.gelu,
        relu=tensor.relu,
        tanh=tensor.tanh,
        where=tensor.where,
        arange=tensor.arange,
        swap=tensor.transpose,
        split=lambda x, count: x.chunk(count, -1),
        softmax=lambda x: x.softmax(-1),
        layer_norm=lambda x, weight, bias: x.layernorm(-1, EPSILON) * weight + bias,
        linear=lambda x, weight, bias: x.linear(weight.T, bias),
        embed=lambda table, tokens: table[tokens],
        cross_entropy=lambda logits, labels: logits.sparse_categorical_crossentropy(labels),
        attention=lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        conv=lambda x, weight, bias, **options: x.conv2d(weight, bias, **options),
        conv_transpose=tensor.conv_transpose2d,
        scaled_product=lambda a, b, scale: (a[:, :, None] * b * scale).sum(1),
        squared_distances=lambda a, b: (a[:, None] - b).square().sum(-1),
        least=tensor.min,
        sort=tensor.sort,
        ragged_dot=lambda rows, matrices, sizes: rows.ragged_dot(matrices, sizes),
        segment_sum=lambda rows, segments, count: tensor.zeros(count, rows.shape[1]).scatter_reduce(
            0, segments[:, None].expand(rows.shape), rows, "sum"
        ),
        embed_gradient=lambda table, tokens, cotangent: table[tokens].gradient(table, gradient=cotangent),
        max_pool=lambda x, size, stride, padding: x.max_pool2d((size, size), stride, padding=padding),
        gradients=lambda function, operands, cotangent: function(*operands).gradient(*operands, gradient=cotangent),
    )
    return _with_conv_gradients(ops)


def numpy_ops() -> Ops:
    def softmax(x: np.ndarray) -> np.ndarray:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON) * weight + bias

    return Ops(
        gelu=lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
        softmax=softmax,
        layer_norm=layer_norm,
    )


def torch_ops(threads: int = CORES) -> Ops:
    import torch
    from torch.nn import functional

    def gradients(function: Any, operands: Any, cotangent: Any) -> Any:
        if torch.compiler.is_compiling():  # This form compiles to one graph.
            return torch.func.vjp(function, *operands)[1](cotangent)
        leaves = [operand.detach().requires_grad_() for operand in operands]
        return torch.autograd.grad(function(*leaves), leaves, cotangent)

    def conv_gradients(x: Any, weight: Any, cotangent: Any, stride: int, padding: int, groups: int) -> Any:
        """What autograd calls. Going through it would add the time of the forward convolution."""
        geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups
        return torch.ops.aten.convolution_backward(cotangent, x, weight, None, *geometry, [True, True, False])[:2]

    torch.set_num_threads(threads)
    return Ops(
        gelu=lambda x: functional.gelu(x, approximate="tanh"),
        relu=torch.relu,
        tanh=torch.tanh,
        where=torch.where,
        arange=torch.arange,
        swap=torch.transpose,
        split=lambda x, count: x.chunk(count, -1),
        softmax=lambda x: x.softmax(-1),
        layer_norm=lambda x, weight, bias: functional.layer_norm(x, [int(x.shape[-1])], weight, bias, EPSILON),
        linear=functional.linear,
        embed=lambda table, tokens: functional.embedding(tokens, table),
        cross_entropy=lambda logits, labels: functional.cross_entropy(logits, labels.long()),
        attention=lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        conv=functional.conv2d,
        conv_transpose=functional.conv_transpose2d,
        scaled_product=lambda a, b, scale: torch.addmm(a.new_empty(()), a, b, beta=0, alpha=scale),
        squared_distances=lambda a, b: torch.cdist(a, b).square(),
        least=torch.amin,
        sort=lambda x: x.sort(stable=True),
        ragged_dot=lambda rows, matrices, sizes: torch.cat(
            [run @ matrix for run, matrix in zip(rows.split(sizes.tolist()), matrices)]
        ),
        segment_sum=lambda rows, segments, count: rows.new_zeros(count, rows.shape[1]).index_add_(0, segments, rows),
        # What autograd calls. Going through it would add the time of the lookup.
        embed_gradient=lambda table, tokens, cotangent: torch.ops.aten.embedding_dense_backward(
            cotangent, tokens, len(table), -1, False
        ),
        max_pool=functional.max_pool2d,
        rfft=torch.fft.rfft,
        gradients=gradients,
        conv_gradients=conv_gradients,
    )


def jax_ops() -> Ops:
    import jax
    from jax import numpy as jnp

    def attention(*operands: Any) -> Any:
        return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in operands), is_causal=True).swapaxes(1, 2)

    # XLA convolves with channels last. It cancels the transposes between one of these calls and the next.
    def conv(x: Any, weight: Any, bias: Any, stride: int, padding: int, groups: int = 1) -> Any:
        y = jax.lax.conv_general_dilated(
            x.transpose(0, 2, 3, 1),
            weight.transpose(2, 3, 1, 0),
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
        return (y if bias is None else y + bias).transpose(0, 3, 1, 2)

    def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
        window = (1, size, size, 1), (1, stride, stride, 1), [(0, 0), *[(padding, padding)] * 2, (0, 0)]
        return jax.lax.reduce_window(x.transpose(0, 2, 3, 1), -math.inf, jax.lax.max, *window).transpose(0, 3, 1, 2)

    ops = Ops(
        gelu=jax.nn.gelu,
        relu=jax.nn.relu,
        tanh=jnp.tanh,
        where=jnp.where,
        arange=jnp.arange,
        swap=jnp.swapaxes,
        split=lambda x, count: jnp.split(x, count, -1),
        softmax=jax.nn.softmax,
        layer_norm=lambda x, weight, bias: jax.nn.standardize(x, epsilon=EPSILON) * weight + bias,
        linear=lambda x, weight, bias: x @ weight.T if bias is None else x @ weight.T + bias,
        embed=lambda table, tokens: table[tokens],
        cross_entropy=lambda logits, labels: (
            -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()
        ),
        attention=attention,
        conv=conv,
        max_pool=max_pool,
        gradients=lambda function, operands, cotangent: jax.vjp(function, *operands)[1](cotangent),
    )
    return _with_conv_gradients(ops)
