"""The language model in each engine. As a script, given ENGINE FOLDER PROMPT, it prints the next token."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.work import CORES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_CONTEXT = 512

Feed = Callable[[list[int], int], np.ndarray]
"""`feed(tokens, kept)` gives the logits after `tokens`, of which the first `kept` are in the cache already."""


def treadle_feed(source: Path) -> Feed:
    from treadle import models

    session = models.load(source).session

    def feed(tokens: list[int], kept: int) -> np.ndarray:
        if not kept:
            session.reset()
        return session.next_logits(tokens)

    return feed


def _transformers(folder: Path, dtype: str) -> Feed:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    torch.set_num_threads(CORES)
    model, cache = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), DynamicCache()

    @torch.inference_mode()
    def feed(tokens: list[int], kept: int) -> np.ndarray:
        nonlocal cache
        if not kept:
            cache = DynamicCache()
        elif surplus := cache.get_seq_length() - kept:
            cache.crop(-surplus)
        logits = model(torch.tensor([tokens[kept:]]), past_key_values=cache, logits_to_keep=1).logits
        return logits[0, -1].float().numpy()

    return feed


def _llama_cpp(folder: Path, kind: str, has_flash_attention: bool = True) -> Feed:
    from benchmarks.gguf_file import gguf_file

    return llama_cpp_feed(gguf_file(folder, kind), PEER_CONTEXT, has_flash_attention)


def llama_cpp_feed(path: Path, context: int, has_flash_attention: bool) -> Feed:
    import llama_cpp

    model = llama_cpp.Llama(
        str(path), n_ctx=context, n_threads=CORES, n_threads_batch=CORES, flash_attn=has_flash_attention, verbose=False
    )

    def feed(tokens: list[int], kept: int) -> np.ndarray:
        model.n_tokens = kept
        model.eval(tokens[kept:])
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).copy()

    return feed


def _tinygrad(folder: Path) -> Feed:
    from benchmarks.tinygrad_llama import Llama

    return Llama(folder, PEER_CONTEXT).feed


ENGINES: dict[str, Callable[[Path], Feed]] = {
    "treadle": treadle_feed,
    "transformers": functools.partial(_transformers, dtype="bfloat16"),
    "transformers-f32": functools.partial(_transformers, dtype="float32"),
    "llama.cpp": functools.partial(_llama_cpp, kind="F16"),
    "llama.cpp-no-flash": functools.partial(_llama_cpp, kind="F16", has_flash_attention=False),
    "llama.cpp-bf16": functools.partial(_llama_cpp, kind="BF16"),
    "tinygrad": _tinygrad,
}


def print_next_token(engine: str, folder: str, prompt: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    logits = ENGINES[engine](Path(folder))(tokenizer.encode(prompt).ids, 0)
    print(tokenizer.decode([int(logits.argmax())]), flush=True)


if __name__ == "__main__":
    print_next_token(*sys.argv[1:])
