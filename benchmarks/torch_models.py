"""Models of transformers' classes with random weights: eager, under Inductor, and with `backend="treadle"`.

Each has the widths of a well-known checkpoint and fewer layers, so that Inductor compiles it within a minute.
"""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

import importlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.gpt import first_step_runner
from benchmarks.work import OURS, Amount, Row, Runner, Section

COMPARED_STEPS = 3
PEERS = ("torch", "torch-compiled")


class Model(NamedTuple):
    label: str
    kind: str
    sizes: dict[str, Any]
    shape: tuple[int, ...]
    """Of the tokens, or of the images."""

    def build(self) -> tuple[Any, dict[str, Any]]:
        import torch
        import transformers

        torch.manual_seed(0)
        kind = getattr(transformers, self.kind)
        model = kind(kind.config_class(**self.sizes))
        model.loss_type = model.loss_type or "ForCausalLM"  # Otherwise GPT-2 logs a warning, which breaks the graph.
        if len(self.shape) == 4:
            return model, {"pixel_values": torch.randn(self.shape)}
        return model, {"input_ids": torch.randint(model.config.vocab_size, self.shape)}


LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
T5 = {"num_layers": 2, "decoder_start_token_id": 0, "dropout_rate": 0.0}
GPT = {"n_embd": 384, "n_head": 6, "n_layer": 4, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
DECODING = {"vocab_size": 4096, "use_cache": False}
MODELS = {
    "bert": Model("BERT-base, 4 layers, 4×128", "BertModel", {"num_hidden_layers": 4}, (4, 128)),
    "vit": Model("ViT-base, 4 layers, 2 images", "ViTModel", {"num_hidden_layers": 4}, (2, 3, 224, 224)),
    "convnext": Model(
        "ConvNeXt-tiny, 6 blocks, 4 images",
        "ConvNextModel",
        {"depths": [1, 1, 3, 1], "layer_scale_init_value": 0.5},
        (4, 3, 224, 224),
    ),
    "llama": Model(
        "SmolLM2-135M, 8 layers, 512 tokens", "LlamaForCausalLM", LLAMA | DECODING | {"num_hidden_layers": 8}, (1, 512)
    ),
    "t5": Model("T5-small, 2 + 2 layers, 4×128", "T5ForConditionalGeneration", T5 | DECODING, (4, 128)),
    "gpt2": Model("GPT-2 of width 384, 4 layers, 4×256", "GPT2LMHeadModel", GPT | DECODING, (4, 256)),
}


def _compiled(engine: str, model: Any, freezing: bool = False) -> Any:
    import torch

    if engine == "torch":
        return model
    if engine == OURS:
        return torch.compile(model, backend="treadle", fullgraph=True, options={"fallback": False})
    # As an option of `compile`, freezing would come too late to keep the parameters out of the graph's inputs.
    importlib.import_module("torch._inductor.config").freezing = freezing
    return torch.compile(model, fullgraph=True)


def inference(engine: str, model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    import torch

    forward = _compiled(engine, model.eval(), freezing=True)
    return torch.no_grad()(lambda: forward(**inputs)[0])


@dataclass(frozen=True)
class Inference:
    name: str
    amount = Amount(1, "calls")

    @property
    def label(self) -> str:
        return MODELS[self.name].label

    def prepare(self, engine: str) -> Runner:
        return Runner(inference(engine, *MODELS[self.name].build()))


class Training(Inference):
    """Every engine steps with PyTorch's fused AdamW. Dropout is off, so that the losses can be compared."""

    def prepare(self, engine: str) -> Runner:
        import torch

        model, inputs = MODELS[self.name].build()
        forward, optimiser = _compiled(engine, model.train()), torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def step(tokens: Any) -> float:
            optimiser.zero_grad()
            loss = forward(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimiser.step()
            return loss.item()

        for _ in range(COMPARED_STEPS):
            step(inputs["input_ids"])
        # New tokens, since a model that has learnt its batch by heart has subnormal gradients.
        return Runner(lambda: step(torch.randint_like(inputs["input_ids"], model.config.vocab_size)))


class FirstCall(Inference):
    """In a new process with empty caches, from `torch.compile` until the first result."""

    amount = None

    def prepare(self, engine: str) -> Runner:
        return first_step_runner(__name__, f"{engine} {self.name}")


def _row(name: str, cases: list[Inference], target: float, **options: Any) -> Row:
    work = "; ".join(case.label for case in cases)
    return Row(
        f"torch-{name}", work, cases, target, **{"peers": PEERS, "effort": 3, "quick_peer": "torch-compiled"} | options
    )


TORCH_ROWS = [
    *(_row(name, [Inference(name)], 1.0) for name in ("bert", "vit", "convnext", "llama")),
    *(_row(f"{name}-step", [Training(name)], 1.2) for name in ("t5", "gpt2")),
    _row(
        "first-call",
        [FirstCall("bert")],
        3.0,
        peers=("torch-compiled",),
        effort=1,
        tolerance=1e-3,
        section=Section.WAITING,
    ),
]

if __name__ == "__main__":
    engine, name = sys.argv[1].split()
    built = MODELS[name].build()
    started = time.perf_counter()
    result = inference(engine, *built)()
    print(time.perf_counter() - started, result.flatten()[:64].norm().item())
