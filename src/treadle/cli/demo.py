"""Train a small GPT on Python's own documentation, with no network, and print what it writes."""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

import treadle as td
from treadle import Tensor, models, nn
from treadle.cli.terminal import tolerate_any_output

LAYERS, WIDTH, HEADS, CONTEXT, BATCH = 2, 128, 4, 64, 16
PEAK_RATE, FIRST_SHARE_OF_PEAK = 4e-3, 0.01
WARM_UP = 0.05
"""The learning rate rises over this share of the training, and then falls to zero."""
SAMPLE_LENGTH, TEMPERATURE = 400, 0.6
REPORTS = 10
"""How many times the loss is printed."""

_IMPORT_SECONDS = time.thread_time()
"""No clock is read before the package is imported, so the processor time that this thread has used stands in."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=float, default=40, metavar="S", help="for compiling and training (default: %(default)s)")
    add("--steps", type=int, metavar="N", help="stop after N steps, if the time is not up before")
    add("--seed", type=int, default=0, metavar="N", help="of the weights, batches and sample (default: %(default)s)")
    add("--autocast", choices=["bfloat16", "float16"], help="train in mixed precision (default: all in float32)")
    parser.set_defaults(run=run)


class Corpus:
    """The text behind Python's `help`, with a token for each character."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        # Indentation, tables and underlines are so easy to predict that a sample would be full of them.
        lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
        text = "\n".join(line for line in lines if not line.startswith(("|", "+-", "+=", "***", "===", "---")))
        self.alphabet, tokens = np.unique(list(text), return_inverse=True)
        self.tokens = tokens.astype(np.int32)

    def passages(self, generator: np.random.Generator, count: int, length: int) -> np.ndarray:
        starts = generator.integers(len(self.tokens) - length, size=(count, 1))
        return np.asarray(self.tokens[starts + np.arange(length)])


class Trainer:
    def __init__(self, corpus: Corpus, seed: int, autocast: str | None = None) -> None:
        self.corpus, self.generator, self.autocast = corpus, np.random.default_rng(seed), autocast
        Tensor.manual_seed(seed)
        sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_positions": CONTEXT}
        self.model = models.GPT2({"vocab_size": len(corpus.alphabet), "tie_word_embeddings": False, **sizes})
        for embedding in (self.model.wte, self.model.wpe):
            embedding.weight *= 0.1  # At a layer's usual scale they would drown what the blocks add.
        self.optimiser = nn.optim.AdamW(nn.state.get_parameters(self.model), betas=(0.9, 0.99))

    @td.jit
    def _step(self, passages: Tensor, rate: Tensor) -> Tensor:
        self.optimiser.lr = rate
        self.optimiser.zero_grad()
        with td.autocast(self.autocast):
            logits = self.model(passages[:, :-1])
        loss = logits.sparse_categorical_crossentropy(passages[:, 1:]).backward()
        self.optimiser.step()
        return loss

    @td.jit
    def _next_logits(self, window: Tensor) -> Tensor:
        return self.model(window)[-1]

    def step(self, done: float) -> float:
        """Learns from one batch and returns its loss. `done` is the share of the training that has passed."""
        rate = PEAK_RATE * min(FIRST_SHARE_OF_PEAK + done / WARM_UP, 1 - done)
        passages = self.corpus.passages(self.generator, BATCH, CONTEXT + 1)
        return float(self._step(Tensor(passages), Tensor(rate)).item())

    def sample(self, length: int, sampler: models.Sampler) -> str:
        """What the model writes after a passage of the text."""
        tokens = self.corpus.passages(self.generator, 1, CONTEXT)[0].tolist()
        for _ in range(length):
            tokens.append(sampler(self._next_logits(Tensor(tokens[-CONTEXT:])).numpy()))
        return "".join(self.corpus.alphabet[tokens[CONTEXT:]])


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds < math.inf:
        raise td.ArgumentError(f"--seconds must be finite and above 0, got {arguments.seconds}.")
    if arguments.steps is not None and arguments.steps < 1:
        raise td.ArgumentError(f"--steps must be at least 1, got {arguments.steps}.")
    sampler = models.Sampler(TEMPERATURE, seed=arguments.seed)
    tolerate_any_output(line_buffering=True)
    deadline, compiled_before = time.perf_counter() + arguments.seconds, td.counters.compiled
    seconds = defaultdict(float, {"import": _IMPORT_SECONDS})

    @contextlib.contextmanager
    def timed(phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[phase] += time.perf_counter() - started

    with timed("import"):
        corpus = Corpus()
    with _progress_bar() as show:
        with timed("trace and compile"):
            trainer = Trainer(corpus, arguments.seed, arguments.autocast)
            count = sum(int(parameter.numel()) for parameter in trainer.optimiser.params)
            print(f"Training a GPT of {count:,} parameters on {len(corpus.tokens):,} characters of Python's help.\n")
            trainer.sample(1, sampler)  # Compiled now, so that little is left to do when the time is up.
            _report_loss(1, [trainer.step(0)])
        with timed("training"):
            steps = _train(trainer, deadline, arguments.steps or math.inf, show)
    if not steps and arguments.steps != 1:
        print("\nCompiling left no time to train. The kernels are cached now, so run it again, or raise --seconds.")
    with timed("sampling"):
        print(f"\nIt writes:\n\n{trainer.sample(SAMPLE_LENGTH, sampler).strip()}\n")
    _report_times(seconds, td.counters.compiled - compiled_before, steps)


def _report_times(seconds: dict[str, float], kernels: int, steps: int) -> None:
    notes = {
        "trace and compile": f"{kernels} new kernels, and the first step",
        "training": f"{steps} more steps at {steps * BATCH * CONTEXT / seconds['training']:,.0f} tokens/s",
        "sampling": f"{SAMPLE_LENGTH} characters",
    }
    print("Where the time went:\n")
    for phase, spent in {**seconds, "total": sum(seconds.values())}.items():
        print(f"  {phase:<18}{spent:5.1f} s  {notes.get(phase, '')}".rstrip())


def _train(trainer: Trainer, deadline: float, most_steps: float, show: Callable[[float, str], None]) -> int:
    """Takes the steps after the first until either limit is reached, and returns how many it took."""
    started, steps, reports = time.perf_counter(), 1, 1
    recent: list[float] = []
    while (now := time.perf_counter()) < deadline and steps < most_steps:
        done = max((now - started) / (deadline - started), steps / most_steps)
        if recent and done >= reports / REPORTS:
            _report_loss(steps, recent)
            recent, reports = [], int(done * REPORTS) + 1
        recent.append(trainer.step(done))
        steps += 1
        show(done, f"step {steps:5}  loss {recent[-1]:.3f}")
    if recent:
        _report_loss(steps, recent)
    return steps - 1


def _report_loss(step: int, losses: list[float]) -> None:
    print(f"step {step:5}  loss {statistics.fmean(losses):.3f}")


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Gives a function that takes the share done and a label. The bar is drawn only on a terminal."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn()
    with Progress(*columns, refresh_per_second=5, transient=True, disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("Compiling for this machine", total=None)
        yield lambda done, label: progress.update(task, total=1, completed=done, description=label)
