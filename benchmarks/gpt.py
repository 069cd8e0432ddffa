"""An AdamW step of a small GPT: warm, on batches of new lengths, and as the first thing that a process does."""

import functools
import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.kernels import normal
from benchmarks.lengths import Lengths, Service
from benchmarks.ops import Ops, jax_ops, method_ops, torch_ops
from benchmarks.work import OURS, Amount, Runner

LAYERS, WIDTH, HEADS, VOCABULARY = 4, 128, 4, 256
BATCH, LENGTH = 16, 128
RATE, BETAS, EPSILON, DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01
COMPARED_STEPS = 4
"""The loss after these depends on every gradient and on the optimiser's state."""

Arrays = dict[str, np.ndarray]
Trainer = Callable[[np.ndarray], float]
"""Takes one step on rows of at most `LENGTH + 1` tokens, and returns the loss before it."""


def initial_weights(layers: int = LAYERS) -> Arrays:
    generator = np.random.default_rng(0)
    weights = {"tokens": normal(generator, (VOCABULARY, WIDTH)), "places": normal(generator, (LENGTH, WIDTH))}
    linears, norms = {"head": (VOCABULARY, WIDTH)}, ["norm"]
    for layer in range(layers):
        factors = {"qkv": (3, 1), "mix": (1, 1), "up": (4, 1), "down": (1, 4)}
        linears |= {f"{layer}.{name}": (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in factors.items()}
        norms += [f"{layer}.norm1", f"{layer}.norm2"]
    weights |= {f"{name}.weight": normal(generator, shape, shape[1] ** -0.5) for name, shape in linears.items()}
    weights |= {f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms}
    for name in (*linears, *norms):
        weights[f"{name}.bias"] = np.zeros(len(weights[f"{name}.weight"]), np.float32)
    return weights


def loss_of(ops: Ops, weights: dict[str, Any], rows: Any) -> Any:
    def apply(op: Any, name: str, x: Any) -> Any:
        return op(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    linear, norm = functools.partial(apply, ops.linear), functools.partial(apply, ops.layer_norm)
    length = rows.shape[1] - 1
    x = ops.embed(weights["tokens"], rows[:, :-1]) + weights["places"][:length]
    for layer in range(sum(name.endswith("qkv.weight") for name in weights)):
        qkv = linear(f"{layer}.qkv", norm(f"{layer}.norm1", x))
        q, k, v = (ops.swap(part.reshape(len(rows), length, HEADS, -1), 1, 2) for part in ops.split(qkv, 3))
        x = x + linear(f"{layer}.mix", ops.swap(ops.attention(q, k, v), 1, 2).reshape(-1, length, WIDTH))
        x = x + linear(f"{layer}.down", ops.gelu(linear(f"{layer}.up", norm(f"{layer}.norm2", x))))
    return ops.cross_entropy(linear("head", norm("norm", x)).reshape(-1, VOCABULARY), rows[:, 1:].reshape(-1))


def _treadle(arrays: Arrays, autocast: str | None = None, **jit_options: bool) -> Trainer:
    import treadle as td

    ops, weights = method_ops(td.Tensor), {name: td.Tensor(array) for name, array in arrays.items()}
    optimiser = td.nn.optim.AdamW(list(weights.values()), lr=RATE, betas=BETAS, eps=EPSILON, weight_decay=DECAY)

    @functools.partial(td.jit, **jit_options)
    def step(rows: Any) -> Any:
        optimiser.zero_grad()
        loss = loss_of(ops, weights, rows).backward()
        optimiser.step()
        return loss

    def train(rows: np.ndarray) -> float:
        return step(td.Tensor(rows)).item()

    return td.autocast(autocast)(train) if autocast else train


def _tinygrad(arrays: Arrays) -> Trainer:
    from tinygrad import Context, Tensor, TinyJit, nn

    ops, weights = method_ops(Tensor), {name: Tensor(array).realize() for name, array in arrays.items()}
    optimiser = nn.optim.AdamW(list(weights.values()), RATE, *BETAS, EPSILON, DECAY)

    @TinyJit
    @Context(TRAINING=1)
    def step(rows: Any) -> Any:
        optimiser.zero_grad()
        loss = loss_of(ops, weights, rows).backward()
        return loss.realize(*optimiser.schedule_step())

    return lambda rows: step(Tensor(rows).realize()).item()


def _torch(arrays: Arrays, is_compiled: bool = False, dynamic: bool = False, autocast: str | None = None) -> Trainer:
    import torch

    weights = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    optimiser = torch.optim.AdamW(weights.values(), RATE, BETAS, EPSILON, DECAY, fused=True)
    forward = functools.partial(loss_of, torch_ops(), weights)
    if autocast:
        forward = torch.autocast("cpu", getattr(torch, autocast))(forward)
    if is_compiled:
        forward = torch.compile(forward, fullgraph=True, dynamic=dynamic)

    def step(rows: np.ndarray) -> float:
        optimiser.zero_grad()
        loss = forward(torch.from_numpy(rows))
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def _jax(arrays: Arrays) -> Trainer:
    import jax

    ops = jax_ops()
    state = jax.device_put(
        (np.float32(0), {name: (array, np.zeros_like(array), np.zeros_like(array)) for name, array in arrays.items()})
    )

    def update(count: Any, gradient: Any, weight: Any, mean: Any, square: Any) -> Any:
        mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
        square = BETAS[1] * square + (1 - BETAS[1]) * gradient * gradient
        direction = mean / (1 - BETAS[0] ** count) / (jax.numpy.sqrt(square / (1 - BETAS[1] ** count)) + EPSILON)
        return weight - RATE * (direction + DECAY * weight), mean, square

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: Any, rows: Any) -> Any:
        count, slots = state
        loss, gradients = jax.value_and_grad(loss_of, 1)(ops, {name: slot[0] for name, slot in slots.items()}, rows)
        return (count + 1, {name: update(count + 1, gradients[name], *slot) for name, slot in slots.items()}), loss

    def step(rows: np.ndarray) -> float:
        nonlocal state
        state, loss = jax.block_until_ready(advance(state, rows))
        return float(loss)

    return step


TRAINERS: dict[str, Callable[..., Trainer]] = {
    OURS: _treadle,
    "torch": _torch,
    "torch-compiled": functools.partial(_torch, is_compiled=True),
    "jax": _jax,
    "tinygrad": _tinygrad,
}


def batches_of_rows() -> np.ndarray:
    """Enough that the model does not learn them by heart, which would fill the gradients with subnormal numbers."""
    return np.random.default_rng(1).integers(VOCABULARY, size=(64, BATCH, LENGTH + 1), dtype=np.int32)


class Step:
    label = f"{LAYERS} layers, width {WIDTH}, {BATCH}x{LENGTH} tokens"
    amount = Amount(
        BATCH * LENGTH, "tokens", 6 * BATCH * LENGTH * WIDTH * (LAYERS * (12 * WIDTH + LENGTH) + VOCABULARY)
    )

    def prepare(self, engine: str) -> Runner:
        step, batches = TRAINERS[engine](initial_weights()), batches_of_rows()
        for _ in range(COMPARED_STEPS):
            step(batches[0])  # One batch again and again, so that a wrong update shows plainly in its loss.
        following = itertools.cycle(batches)
        return Runner(lambda: step(next(following)))


@dataclass(frozen=True)
class StepsOfNewLengths:
    lengths: Lengths
    amount = Amount(1, "steps")

    @property
    def label(self) -> str:
        return f"{LAYERS} layers, width {WIDTH}, {BATCH} rows of {self.lengths.label} tokens"

    def prepare(self, engine: str) -> Runner:
        batches, untimed = batches_of_rows(), self.lengths.warm + self.lengths.compared

        def batch_of(length: int) -> np.ndarray:
            # The untimed steps share their tokens, so that a wrong update shows plainly in the compared losses.
            number = 0 if length in untimed else length % len(batches)
            return batches[number, :, : length + 1].copy()

        return Service(TRAINERS[engine](initial_weights(), dynamic=True), batch_of, self.lengths).runner()


class FirstStep:
    """In a new process with an empty compile cache, from after the engine's import until the first loss is read."""

    label = f"{Step.label}, empty compile cache"
    amount = None

    def prepare(self, engine: str) -> Runner:
        return first_step_runner(__name__, engine)


def first_step_runner(module: str, argument: str) -> Runner:
    """Runs a module that calls `print_first_step`, each time in a new process with an empty compile cache."""

    def start() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as empty:
            caches = {"TREADLE_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty, "CACHEDB": f"{empty}/cache.db"}
            process = subprocess.run(
                [sys.executable, "-m", module, argument], env=os.environ | caches, capture_output=True, text=True
            )
        if process.returncode:
            raise RuntimeError(process.stderr.strip().rpartition("\n")[2])
        seconds, loss = map(float, process.stdout.split()[-2:])
        return seconds, loss

    return Runner(lambda: start()[1], stopwatch=lambda: start()[0])


def print_first_step(engine: str, arrays: Arrays, rows: np.ndarray) -> None:
    """Its seconds and its loss."""
    # PyTorch's optimisers import its compiler when they are first used, and imports are not to be timed.
    importlib.import_module("torch._dynamo" if engine.startswith("torch") else engine)
    started = time.perf_counter()
    loss = TRAINERS[engine](arrays)(rows)
    print(time.perf_counter() - started, loss)


if __name__ == "__main__":
    print_first_step(sys.argv[1], initial_weights(), batches_of_rows()[0])
