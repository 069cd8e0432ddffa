"""Products and training steps in bfloat16.

Treadle always rounds. PyTorch does only where the processor multiplies bfloat16, with AMX or AVX-512 BF16: elsewhere
its bfloat16 is far slower than its float32, and beating that would prove nothing.
"""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import gpt
from benchmarks.decoders import MODEL
from benchmarks.kernels import normal
from benchmarks.language import model_folder
from benchmarks.work import CORES, OURS, Amount, Row, Runner, Section, flops

NARROW = "bfloat16"
PEERS = ("torch", "torch-compiled")
RANK, ADAPTED, TOKENS, RATE = 8, ("q_proj", "v_proj"), 256, 1e-3

_PROCESSORS = Path("/proc/cpuinfo")
HAS_UNIT = _PROCESSORS.exists() and any(flag in _PROCESSORS.read_text() for flag in ("amx_bf16", "avx512_bf16"))
BESIDE = "beside PyTorch under autocast" if HAS_UNIT else "beside PyTorch in float32, as there is no bfloat16 unit"


@dataclass(frozen=True)
class Matmul:
    size: int
    stored: str
    """The dtype of the operands. Rounding those of float32 is timed."""

    @property
    def label(self) -> str:
        return f"{self.size}x{self.size}x{self.size}, from {self.stored}"

    @property
    def amount(self) -> Amount:
        amount = flops(2 * self.size**3)
        return amount._replace(operations=0) if HAS_UNIT else amount  # The floor knows only the peak of float32.

    def prepare(self, engine: str) -> Runner:
        generator = np.random.default_rng(0)
        arrays = [normal(generator, (self.size, self.size)) for _ in range(2)]
        if engine == OURS:
            import treadle as td

            product = td.jit(td.autocast(NARROW)(lambda a, b: a @ b))
            operands = [td.Tensor(array).cast(self.stored).realize() for array in arrays]
        else:
            import torch

            torch.set_num_threads(CORES)
            product = torch.autocast("cpu", torch.bfloat16, enabled=HAS_UNIT)(lambda a, b: a @ b)
            if engine == "torch-compiled":
                product = torch.compile(product, fullgraph=True, dynamic=False)
            operands = [
                torch.tensor(array).to(getattr(torch, self.stored if HAS_UNIT else "float32")) for array in arrays
            ]
        return Runner(functools.partial(product, *operands), lambda result: result.float().numpy())


def _training(step: gpt.Trainer, batches: np.ndarray) -> Runner:
    for _ in range(gpt.COMPARED_STEPS):
        step(batches[0])
    # The loss that is compared is that batch's again, so that a wrong update shows plainly.
    following = itertools.cycle(batches)
    return Runner(lambda: step(next(following)))


class GptStep:
    label, amount = gpt.Step.label, Amount(gpt.BATCH * gpt.LENGTH, "tokens")

    def prepare(self, engine: str) -> Runner:
        autocast = NARROW if engine == OURS or HAS_UNIT else None
        return _training(gpt.TRAINERS[engine](gpt.initial_weights(), autocast=autocast), gpt.batches_of_rows())


def _adapt(layers: Any, trained: Callable[[np.ndarray], Any], adapted: Callable[[Any, Any, Any], Any]) -> list[Any]:
    """Replaces projections by `adapted(projection, down, up)`, and gives the weights to train."""
    generator, weights = np.random.default_rng(0), []
    for layer, name in itertools.product(layers, ADAPTED):
        projection = getattr(layer.self_attn, name)
        outputs, inputs = map(int, projection.weight.shape)
        weights += map(trained, (normal(generator, (inputs, RANK), inputs**-0.5), np.zeros((RANK, outputs), "f")))
        setattr(layer.self_attn, name, adapted(projection, *weights[-2:]))
    return weights


def _treadle_lora(folder: Path) -> gpt.Trainer:
    import treadle as td
    from treadle import models

    decoder = models.load(folder, context=TOKENS).session.decoder
    for weight in td.nn.state.get_parameters(decoder):
        weight.requires_grad = False
    weights = _adapt(decoder.layers, td.Tensor, lambda base, down, up: lambda x: base(x) + x @ down @ up)
    optimiser = td.nn.optim.AdamW(weights, RATE, betas=gpt.BETAS, eps=gpt.EPSILON, weight_decay=gpt.DECAY)

    @td.jit
    @td.autocast(NARROW)
    def step(tokens: Any) -> Any:
        optimiser.zero_grad()
        loss = decoder(tokens[:-1]).cross_entropy(tokens[1:]).backward()
        optimiser.step()
        return loss

    return lambda tokens: step(td.Tensor(tokens)).item()


def _torch_lora(folder: Path, is_compiled: bool) -> gpt.Trainer:
    import torch
    from transformers import AutoModelForCausalLM

    class Adapted(torch.nn.Module):
        def __init__(self, base: Any, down: Any, up: Any) -> None:
            super().__init__()
            self.base, self.down, self.up = base, down, up

        def forward(self, x: Any) -> Any:
            return self.base(x) + x @ self.down @ self.up

    torch.set_num_threads(CORES)
    # The frozen weights are held in the dtype of the products, so that no step converts them.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=NARROW if HAS_UNIT else "float32").requires_grad_(False)
    weights = _adapt(model.model.layers, lambda array: torch.nn.Parameter(torch.tensor(array)), Adapted)
    optimiser = torch.optim.AdamW(weights, RATE, gpt.BETAS, gpt.EPSILON, gpt.DECAY, fused=True)

    def loss_of(tokens: Any) -> Any:
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits, tokens[1:])

    forward = torch.compile(loss_of, dynamic=False) if is_compiled else loss_of

    def step(tokens: np.ndarray) -> float:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_UNIT):
            loss = forward(torch.from_numpy(tokens))
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


class LoraStep:
    label, amount = f"{MODEL.partition('/')[2]}, rank {RANK}, {TOKENS} tokens", Amount(TOKENS, "tokens")

    def prepare(self, engine: str) -> Runner:
        folder = model_folder()
        step = _treadle_lora(folder) if engine == OURS else _torch_lora(folder, engine == "torch-compiled")
        return _training(step, np.random.default_rng(1).integers(1000, 20_000, size=(16, TOKENS + 1)))


# The engines round at different places, if both do, so their results agree only as far as bfloat16 goes.
LOW_PRECISION_ROWS = [
    Row(
        "bfloat16-matmul",
        f"1024³ and 2048³, from bfloat16 and from float32, {BESIDE}",
        [Matmul(size, stored) for size in (1024, 2048) for stored in (NARROW, "float32")],
        0.95,
        PEERS,
        tolerance=1e-2,
    ),
    Row(
        "gpt-step-autocast",
        f"`gpt-step` in bfloat16, {BESIDE}",
        [GptStep()],
        1.2,
        PEERS,
        tolerance=2e-3,
        effort=3,
        section=Section.MODELS,
    ),
    Row(
        "lora-step-autocast",
        f"AdamW on adapters of rank {RANK} in SmolLM2-135M, 1×{TOKENS} tokens, in bfloat16, {BESIDE}",
        [LoraStep()],
        1.2,
        PEERS,
        tolerance=1e-2,
        effort=5,
        section=Section.MODELS,
    ),
]
