"""Teaches a language model some answers with LoRA (Hu and others, 2021): python examples/finetune_lora.py

Needs `treadle[models]`. The model's own weights stay frozen, and may be quantised; only a low-rank correction to some
of them is trained. The examples differ in length, and one trace of the step serves them all.
"""

import argparse

import treadle as td
from treadle import Tensor, models, nn

ANSWERS = {
    "What is Treadle?": "Treadle is a tensor compiler that weaves loops into fast kernels.",
    "Which language is Treadle written in?": "It is written in Python.",
}
RANK, EPOCHS, ADAPTED_LAYERS = 8, 12, 8


class LoRA:
    """`base(x) + x @ down @ up`. `up` starts as zeros, so training starts from the pretrained model."""

    def __init__(self, base: nn.Linear) -> None:
        outputs, inputs = base.weight.shape
        self.base = base
        self.down, self.up = Tensor.randn(inputs, RANK) * inputs**-0.5, Tensor.zeros(RANK, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.down @ self.up


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, GGUF file or repository")
parser.add_argument("--quantize", choices=["q8_0", "q4_0", "q4_k"], help="hold the frozen weights in this format")
options = parser.parse_args()

Tensor.manual_seed(0)
model = models.load(options.model, context=128)
decoder, tokenizer = model.session.decoder, model.tokenizer
if options.quantize:
    nn.quantize(decoder, options.quantize)
for weight in nn.state.get_parameters(decoder):
    weight.requires_grad = False
for layer in decoder.layers[-ADAPTED_LAYERS:]:
    attention = layer.self_attn
    attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
optimizer = nn.optim.AdamW(nn.state.get_parameters(decoder), lr=0.01)


def encoded(question: str, answer: str) -> tuple[Tensor, Tensor]:
    """The tokens that the model reads, and those that it is to give after the last few of them."""
    prompt = tokenizer.encode_chat([{"role": "user", "content": question}])
    reply = tokenizer.encode(answer, add_special_tokens=False)
    return Tensor(prompt + reply), Tensor([*reply, tokenizer.end_token])


@td.jit(dynamic=True)
def train_step(tokens: Tensor, targets: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = decoder(tokens)[-targets.shape[0] :].cross_entropy(targets).backward()
    nn.utils.clip_grad_norm_(optimizer.params, 1.0)
    optimizer.step()
    return loss


examples = [encoded(*pair) for pair in ANSWERS.items()]
for epoch in range(1, EPOCHS + 1):
    losses = [train_step(*example).item() for example in examples]
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
for question in ANSWERS:
    print(question, "".join(model.generate(question, max_tokens=32)))
