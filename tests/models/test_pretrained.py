"""Real weights give what transformers gives in float32."""

import pytest
import torch
import transformers
from tiny_models import assert_logits_close, oracle_greedy, oracle_logits

from treadle import models
from treadle.models.scheduler import CHUNK

LONG_PROMPT = " ".join(f"On day {day} the weaver finished {3 * day + 2} rows." for day in range(1, 33))
PROMPTS = ["def fibonacci(n):", "Café, 東京 and 🧵 are", LONG_PROMPT]
NEW_TOKENS = 16


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("openai-community/gpt2", marks=pytest.mark.long)]
)
def test_greedy_output_and_logits_match_transformers(name):
    try:
        model = models.load(name)
    except models.HubUnreachableError as error:
        pytest.skip(str(error))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    model.stop_tokens.clear()
    for text in PROMPTS:
        if tokenizer.chat_template:
            encoded = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        else:
            encoded = tokenizer(text)
        prompt = encoded["input_ids"]
        expected = oracle_greedy(oracle, prompt, NEW_TOKENS)
        logits = oracle_logits(oracle, prompt + expected)
        assert_logits_close(model.session.next_logits(prompt), logits[len(prompt) - 1], 1e-3)

        generation = model.generate(text, NEW_TOKENS)
        streamed = "".join(generation)
        assert (generation.prompt, generation.tokens) == (prompt, expected)
        assert streamed == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
        assert_logits_close(model.session.next_logits(prompt + expected), logits[-1], 1e-3)
    assert len(prompt) > CHUNK
