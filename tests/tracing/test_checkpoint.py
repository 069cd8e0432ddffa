"""checkpoint gives the gradients that there would be without it, in less memory."""

import numpy as np
import pytest
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor, nn


def unchanged(fn):
    return fn


def block(x, w):
    return ((x @ w).relu() @ w.T).dropout(0.3).tanh() + x[x[:, 0].argsort()]


def two_blocks(wrap, x, w):
    return wrap(lambda x: wrap(block)(x, w).sin())(wrap(block)(x, w)).square().sum()


def in_a_scan(wrap, x, w):
    return td.scan(lambda x, _: (wrap(block)(x, w), None), x, length=2)[0].square().sum()


def around_a_scan(wrap, x, w):
    return wrap(in_a_scan)(unchanged, x, w)


def in_a_vmap(wrap, x, w):
    return td.vmap(lambda x: two_blocks(wrap, x, w.expand(1, *w.shape)[0]))(x.stack(x * 2)).sum()


def around_a_jit(wrap, x, w):
    return wrap(lambda: td.jit(block)(x, w).sin())().sum()


def by_backward(fn):
    def gradients(x, w):
        x, w = (each.detach().requires_grad_() for each in (x, w))
        loss = fn(x, w).realize()
        loss.backward()
        return x.grad, w.grad

    return gradients


def gradient(fn):
    return td.grad(fn, (0, 1))


TRANSFORMS = {
    "grad": gradient,
    "backward": by_backward,
    "grad of jit": lambda fn: gradient(td.jit(fn)),
    "dynamic": lambda fn: td.jit(by_backward(fn), dynamic=True),
    "vmap of grad": lambda fn: lambda x, w: td.vmap(gradient(fn), (0, None))(x.stack(x + 1), w),
    "second": lambda fn: gradient(lambda x, w: td.grad(fn)(x, w).square().sum()),
    "jvp of grad": lambda fn: lambda x, w: td.jvp(gradient(fn), (x, w), (x, w))[1],
    "sharded": lambda fn: lambda x, w: gradient(fn)(x.shard(("REF:0", "REF:1"), 0), w.to(("REF:0", "REF:1"))),
}


def compare(transform, loss):
    results = []
    for wrap in (unchanged, td.checkpoint):
        Tensor.manual_seed(0)
        with td.Context(TRAINING=1):
            results.append(
                transform(lambda x, w, wrap=wrap: loss(wrap, x, w))(Tensor(normal(4, 3)), Tensor(normal(3, 5)))
            )
    for expected, found in zip(*results):
        assert_close(found, expected.numpy(), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        *((name, two_blocks) for name in TRANSFORMS),
        *(("backward", loss) for loss in (in_a_scan, around_a_scan, in_a_vmap, around_a_jit)),
        ("dynamic", in_a_scan),
        ("second", around_a_scan),
    ],
)
def test_gradients_and_random_numbers_are_the_same(name, loss, on_ref):
    compare(TRANSFORMS[name], loss)


def test_compiled_in_a_loop_and_on_a_group():
    compare(lambda fn: lambda x, w: gradient(fn)(x.shard(("CPU:0", "CPU:1"), 0), w.to(("CPU:0", "CPU:1"))), in_a_scan)


def test_a_target_inside_and_writes(on_ref):
    norm, x, inner = nn.BatchNorm(3), Tensor(normal(4, 3)), []
    norm.bias.requires_grad = True

    @td.checkpoint
    def function():
        inner.append(norm(x))
        return inner[0].exp()

    with td.Context(TRAINING=1):
        y = function()
    assert_close(y.sum().gradient(inner[0])[0], y.numpy())
    y.sum().backward()
    assert_close(norm.bias.grad, y.numpy().sum(0))
    assert_close(norm.running_mean, 0.1 * x.numpy().mean(0))


@pytest.mark.parametrize("compile_step", [unchanged, td.jit], ids=["plain", "jit"])
def test_it_lowers_the_peak_of_memory(compile_step):
    """Each of 8 layers has a wide activation. A checkpoint leaves a few of those in memory, and not all."""
    rows, width, wide = 512, 16, 512
    x = Tensor(normal(rows, width)).realize()
    layers = [(nn.Linear(width, wide), nn.Linear(wide, width)) for _ in range(8)]
    parameters = nn.state.get_parameters(layers)
    optimiser = nn.optim.SGD(parameters, lr=0)
    Tensor.realize(*parameters)

    def peak(wrap):
        @compile_step
        def step(x):
            optimiser.zero_grad()
            for up, down in layers:
                x = x + wrap(lambda x, up=up, down=down: down(up(x).tanh().contiguous()))(x)
            x.square().mean().backward()
            gradient = layers[0][0].weight.grad
            Tensor.realize(*(each.grad for each in parameters))
            optimiser.step()
            return gradient

        td.counters.reset()
        found = step(x).numpy()
        return (td.counters.peak_bytes - td.counters.live_bytes) / (rows * wide * 4), found

    with td.Context(TRAINING=1):
        (kept, expected), (recomputed, found) = peak(unchanged), peak(td.checkpoint)
    assert kept > 8 and recomputed < kept / 3
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
