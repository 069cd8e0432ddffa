"""Teaches SmolLM2 one answer with LoRA (Hu and others, 2021): python examples/finetune_lora.py

Needs `treadle[models]`. The model's own weights stay frozen; only a low-rank correction to some of them is trained.
"""

import treadle as td
from treadle import Tensor, models, nn

QUESTION, ANSWER = "What is Treadle?", "Treadle is a tensor compiler that weaves loops into fast kernels."
RANK, STEPS, ADAPTED_LAYERS = 8, 20, 8


class LoRA:
    """`base(x) + x @ down @ up`. `up` starts as zeros, so training starts from the pretrained model."""

    def __init__(self, base: nn.Linear) -> None:
        outputs, inputs = base.weight.shape
        self.base = base
        self.down, self.up = Tensor.randn(inputs, RANK) * inputs**-0.5, Tensor.zeros(RANK, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.down @ self.up


Tensor.manual_seed(0)
model = models.load("HuggingFaceTB/SmolLM2-135M-Instruct", context=128)
decoder = model.session.decoder
for weight in nn.state.get_parameters(decoder):
    weight.requires_grad = False
for layer in decoder.layers[-ADAPTED_LAYERS:]:
    attention = layer.self_attn
    attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
optimizer = nn.optim.AdamW(nn.state.get_parameters(decoder), lr=0.01)

prompt = model.tokenizer.encode_chat([{"role": "user", "content": QUESTION}])
answer = [*model.tokenizer.encode(ANSWER, add_special_tokens=False), model.tokenizer.end_token]


@td.jit
def train_step(tokens: Tensor) -> Tensor:
    optimizer.zero_grad()
    logits = decoder(tokens[:-1])
    loss = logits[-len(answer) :].cross_entropy(tokens[-len(answer) :]).backward()
    nn.utils.clip_grad_norm_(optimizer.params, 1.0)
    optimizer.step()
    return loss


for step in range(1, STEPS + 1):
    print(f"step {step}: loss {train_step(Tensor(prompt + answer)).item():.4f}")
print(QUESTION, "".join(model.generate(QUESTION, max_tokens=32)))
