"""Long loops of small steps: a recurrent network, and many steps of training."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.kernels import ENGINES, normal
from benchmarks.ops import Ops, jax_ops, method_ops, torch_ops
from benchmarks.work import OURS, Amount, Runner

WIDTH = 32
RATE = 0.05


class Scan:
    """The states of `h = tanh(x @ w.T + h @ u.T)`. PyTorch and ONNX Runtime have this as one operator."""

    STEPS, BATCH = 2000, 8
    label = f"tanh RNN, batch {BATCH}, width {WIDTH}, {STEPS} steps"
    amount = Amount(STEPS, "steps", STEPS * 2 * 2 * BATCH * WIDTH**2)

    def prepare(self, engine: str) -> Runner:
        if engine == OURS:
            import treadle

            function = functools.partial(_scanned, treadle.scan)
        elif engine == "jax":
            import jax

            function = functools.partial(_scanned, jax.lax.scan)
        else:
            function = _built_in
        generator = np.random.default_rng(0)
        inputs = [normal(generator, (self.STEPS, self.BATCH, WIDTH)), normal(generator, (self.BATCH, WIDTH))]
        # Small enough that the recurrence forgets rounding errors.
        weights = [normal(generator, (WIDTH, WIDTH), 0.5 * WIDTH**-0.5) for _ in range(2)]
        return ENGINES[engine](function, inputs + weights, {})


def _scanned(scan: Callable[..., Any], ops: Ops, xs: Any, initial: Any, w: Any, u: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        state = ops.tanh(x @ w.T + state @ u.T)
        return state, state

    return scan(step, initial, xs)[1]


def _built_in(ops: Ops, xs: Any, initial: Any, w: Any, u: Any) -> Any:
    import torch

    options = {"has_biases": False, "num_layers": 1, "dropout": 0.0, "train": False, "bidirectional": False}
    return torch.rnn_tanh(xs, initial[None], [w, u], batch_first=False, **options)[0]


class TrainingLoop:
    """The loss at each step of SGD on a perceptron of two layers. Each call goes on from the one before."""

    STEPS, BATCH = 1000, 16
    label = f"{STEPS} SGD steps, width {WIDTH}, batch {BATCH}"
    amount = Amount(STEPS, "steps", STEPS * 5 * 2 * BATCH * WIDTH**2)

    def prepare(self, engine: str) -> Runner:
        generator = np.random.default_rng(0)
        weights = [normal(generator, shape, WIDTH**-0.5) for shape in [(WIDTH, WIDTH), (WIDTH,)] * 2]
        xs = normal(generator, (self.STEPS, self.BATCH, WIDTH))
        return Runner(TRAINERS[engine](weights, xs, np.sin(xs)))


def _loss(ops: Ops, weights: Sequence[Any], x: Any, target: Any) -> Any:
    error = ops.linear(ops.tanh(ops.linear(x, *weights[:2])), *weights[2:]) - target
    return (error * error).mean()


def _train_treadle(arrays: list[np.ndarray], *data: np.ndarray) -> Callable[[], Any]:
    import treadle as td

    ops, weights = method_ops(td.Tensor), [td.Tensor(array) for array in arrays]
    optimiser = td.nn.optim.SGD(weights, lr=RATE)

    @td.jit
    def train(xs: Any, targets: Any) -> Any:
        def step(i: Any) -> Any:
            optimiser.zero_grad()
            loss = _loss(ops, weights, xs[i], targets[i]).backward()
            optimiser.step()
            return loss

        return td.loop(len(xs), step)

    return functools.partial(train, *(td.Tensor(array).realize() for array in data))


def _train_torch(arrays: list[np.ndarray], *data: np.ndarray, is_compiled: bool = False) -> Callable[[], Any]:
    import torch

    ops, weights = torch_ops(), [torch.tensor(array, requires_grad=not is_compiled) for array in arrays]
    batches = list(zip(*map(torch.tensor, data)))

    def step(x: Any, target: Any) -> Any:
        if is_compiled:
            gradients, loss = torch.func.grad_and_value(lambda weights: _loss(ops, weights, x, target))(weights)
        else:
            loss = _loss(ops, weights, x, target)
            gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-RATE)
        return loss.detach()

    chosen = torch.compile(step, fullgraph=True, dynamic=False) if is_compiled else step
    return lambda: torch.stack([chosen(*batch) for batch in batches])


def _train_jax(arrays: list[np.ndarray], *data: np.ndarray) -> Callable[[], Any]:
    import jax

    ops, (weights, batches) = jax_ops(), jax.device_put((arrays, data))

    def step(weights: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(_loss, 1)(ops, weights, *batch)
        return [weight - RATE * gradient for weight, gradient in zip(weights, gradients)], loss

    jitted = jax.jit(functools.partial(jax.lax.scan, step))

    def train() -> Any:
        nonlocal weights
        weights, losses = jitted(weights, batches)
        return losses.block_until_ready()

    return train


TRAINERS: dict[str, Callable[..., Callable[[], Any]]] = {
    OURS: _train_treadle,
    "torch": _train_torch,
    "torch-compiled": functools.partial(_train_torch, is_compiled=True),
    "jax": _train_jax,
}
