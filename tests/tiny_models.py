"""Tiny random language models, built and saved by transformers, which is also their oracle."""

import json

import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY = 259
"""One token for each byte, and three special ones."""
CONTEXT = 300
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n<turn>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
OWN_ENTRIES = {
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"head_dim": 8, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phi3": {"pad_token_id": 258},
    "gemma3_text": {
        "head_dim": 8,
        "query_pre_attn_scalar": 12,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def save_tokenizer(folder, chat_template=TEMPLATE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<turn>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, kind="llama", dtype=torch.float32, shard_size="1GB", **changes):
    """Saves a model and its tokenizer. Returns the same model, in float32."""
    entries = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 257}
    if kind == "gpt2":
        entries |= {"n_embd": 24, "n_head": 4, "n_layer": 2, "n_positions": CONTEXT}
    else:
        entries |= {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
        entries |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": CONTEXT}
    entries |= OWN_ENTRIES.get(kind, {})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **entries | changes))
    with torch.no_grad():
        for parameter in model.parameters():  # Fresh biases are 0 and fresh scales are 1, which would hide faults.
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(*shape):
    return np.random.default_rng(0).integers(0, 256, shape).tolist()


@torch.no_grad()
def oracle_logits(oracle, tokens):
    return oracle(torch.tensor(tokens).reshape(-1, np.shape(tokens)[-1])).logits.numpy().reshape(*np.shape(tokens), -1)


def oracle_greedy(oracle, tokens, count):
    """Exactly `count` new tokens: it does not stop early."""
    prompt = torch.tensor([tokens])
    output = oracle.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return output[0, len(tokens) :].tolist()


def assert_logits_close(actual, expected, share_of_range=1e-4):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= share_of_range * np.ptp(expected)
