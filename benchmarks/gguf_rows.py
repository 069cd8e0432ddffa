"""Treadle and llama.cpp on the same GGUF file: decoding, prefill, and several conversations at once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.decoders import Feed, llama_cpp_feed, treadle_feed
from benchmarks.gguf_file import gguf_file, random_gguf_file
from benchmarks.language import HEAD_WEIGHTS, LAYER_WEIGHTS, decode_runner, model_folder, prefill_runner
from benchmarks.work import CORES, OURS, Amount, Row, Runner

PEERS = FLASH, NO_FLASH = "llama.cpp", "llama.cpp-no-flash"
CONTEXT, DECODED, PREFILLED = 2304, 16, 512
CONVERSATIONS, REPLY = 8, 32


@dataclass(frozen=True)
class Model:
    label: str
    kind: str
    make: Callable[[Path, str], Path]
    layer_weights: int
    nbytes: int
    """Of the weights, all of which a token reads."""

    @property
    def path(self) -> Path:
        return self.make(model_folder(), self.kind)


SMOLLM_WEIGHTS = LAYER_WEIGHTS + HEAD_WEIGHTS
F16 = Model("SmolLM2-135M in F16", "F16", gguf_file, LAYER_WEIGHTS, 2 * SMOLLM_WEIGHTS)
Q8_0 = Model("SmolLM2-135M in Q8_0", "Q8_0", gguf_file, LAYER_WEIGHTS, SMOLLM_WEIGHTS * 34 // 32)
Q4_K_M = Model("A random Llama of 400M in Q4_K_M", "Q4_K_M", random_gguf_file, 349_700_096, 250_632_192)


@functools.lru_cache(maxsize=1)
def _loaded(engine: str, model: Model) -> Feed:
    if engine == OURS:
        return treadle_feed(model.path)
    return llama_cpp_feed(model.path, CONTEXT, has_flash_attention=engine == FLASH)


@dataclass(frozen=True)
class Decode:
    model: Model
    position: int

    @property
    def label(self) -> str:
        return f"at position {self.position}"

    @property
    def amount(self) -> Amount:
        return Amount(DECODED, "tokens", 2 * self.model.layer_weights * DECODED, self.model.nbytes, DECODED)

    def prepare(self, engine: str) -> Runner:
        return decode_runner(_loaded(engine, self.model), self.position, DECODED)


@dataclass(frozen=True)
class Prefill:
    model: Model
    label = f"{PREFILLED} tokens"

    @property
    def amount(self) -> Amount:
        return Amount(PREFILLED, "tokens", 2 * self.model.layer_weights * PREFILLED, self.model.nbytes)

    def prepare(self, engine: str) -> Runner:
        return prefill_runner(_loaded(engine, self.model), PREFILLED)


@dataclass(frozen=True)
class Conversations:
    """Greedy replies, from text to text. Each engine keeps the prompts in its cache from one call to the next."""

    model: Model
    label = f"{CONVERSATIONS} replies of {REPLY} tokens"

    @property
    def amount(self) -> Amount:
        tokens = CONVERSATIONS * REPLY
        return Amount(tokens, "tokens", 2 * self.model.layer_weights * tokens, self.model.nbytes, REPLY)

    def prepare(self, engine: str) -> Runner:
        # Counting goes on beyond doubt, so that the engines give the same replies. The prompts differ in length.
        prompts = [
            "".join(f"{10 * number + 11 + step}, " for step in range(12 + number)) for number in range(CONVERSATIONS)
        ]
        if engine == OURS:
            from treadle import models

            reply = functools.partial(models.load(self.model.path).generate_many, prompts, max_tokens=REPLY, raw=True)
        else:
            reply = _llama_cpp_replies(self.model.path, prompts, has_flash_attention=engine == FLASH)
        return Runner(reply, lambda text: np.frombuffer(text.encode(), np.uint8))


def _llama_cpp_replies(path: Path, prompts: list[str], has_flash_attention: bool) -> Callable[[], list[str]]:
    """One call of `llama_decode` for each step, with a sequence for each prompt, as llama.cpp's server makes them."""
    import llama_cpp

    model = llama_cpp.Llama(str(path), verbose=False)
    tokens = [model.tokenize(prompt.encode()) for prompt in prompts]
    settings = llama_cpp.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx = len(prompts), len(prompts) * (max(map(len, tokens)) + REPLY)
    settings.n_threads = settings.n_threads_batch = CORES
    settings.flash_attn_type = int(has_flash_attention)
    context = llama_cpp.llama_init_from_model(model.model, settings)
    batch = llama_cpp.llama_batch_init(settings.n_ctx, 0, 1)

    def decode(entries: list[tuple[int, int, int]], has_logits: bool) -> None:
        """Each entry is a sequence's number, a position and a token."""
        batch.n_tokens = len(entries)
        for at, (sequence, position, token) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, has_logits
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")

    def replies() -> list[str]:
        sequences = [model.tokenize(prompt.encode()) for prompt in prompts]
        for number, sequence in enumerate(sequences):
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), number, len(sequence) - 1, -1)
        for _ in range(REPLY):
            decode([(number, len(each) - 1, each[-1]) for number, each in enumerate(sequences)], has_logits=True)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(prompts), model.n_vocab()))
            for sequence, token in zip(sequences, logits.argmax(1).tolist()):
                sequence.append(token)
        return [model.detokenize(sequence[-REPLY:]).decode() for sequence in sequences]

    decode([(number, *entry) for number, each in enumerate(tokens) for entry in enumerate(each)], has_logits=False)
    return replies


def _row(name: str, work: str, cases: list, target: float, tolerance: float = 0.05) -> Row:
    # The tolerance is for llama.cpp, which rounds activations to 8 or 16 bits.
    return Row(name, work, cases, target, PEERS, tolerance=tolerance, effort=3, quick_peer=FLASH)


def _decode_row(model: Model, target: float) -> Row:
    work = f"{model.label}, {DECODED} tokens after 64 and after 2,048"
    return _row(f"decode-{model.kind.lower()}", work, [Decode(model, 64), Decode(model, 2048)], target)


def _prefill_row(model: Model, target: float) -> Row:
    return _row(f"prefill-{model.kind.lower()}", f"{model.label}, {PREFILLED} tokens", [Prefill(model)], target)


GGUF_ROWS = [
    _decode_row(F16, 1.1),
    _decode_row(Q8_0, 1.3),
    _decode_row(Q4_K_M, 1.15),
    _prefill_row(F16, 1.4),
    _prefill_row(Q8_0, 1.4),
    _prefill_row(Q4_K_M, 1.2),
    _row("conversations", f"{Q8_0.label}, {Conversations.label} at once", [Conversations(Q8_0)], 1.1, tolerance=0),
]
