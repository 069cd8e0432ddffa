"""Small vocabularies that are trained on the spot, as a GGUF file's metadata holds them."""

import json

import tokenizers
from gguf_models import ALPHABET, BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED

TEXTS = [
    "Hello, world!  It's 2024: I'VE paid $1234567.89 for camelCaseWords.\n\n\tindented\r\n",
    " Ünïcödé, Привет мир, 你好世界, ½ and 🦙🧵 ",
    "<s>a <tool> b<|im_end|>\n c</s>",
    "if (x[i] != y) { return a/b; }   // ...",
]
ADDED = {"<s>": CONTROL, "</s>": CONTROL, "<|im_end|>": CONTROL, "<|endoftext|>": CONTROL, "<tool>": USER_DEFINED}


def _trained(texts, size, splitter, alphabet=()):
    """Merges cross the ends of words, so that text which is cut in other places gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=list(alphabet), max_token_length=8, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    ids = tokenizer.get_vocab()
    return sorted(ids, key=ids.get), json.loads(tokenizer.to_str())["model"]["merges"]


def byte_level_vocabulary(texts, size):
    """It names no pre-tokenizer."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces, merges = _trained(texts, size, splitter, ALPHABET)
    added = {text: type for text, type in ADDED.items() if text not in pieces}
    tokens = [*pieces, *added]
    metadata = {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [ADDED.get(token, NORMAL) for token in tokens],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokens.index("<s>"),
        "eos_token_id": tokens.index("</s>"),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def sentencepiece_vocabulary(texts, size):
    """As in Llama 2, the longer runs of spaces share one low score."""
    pieces, _ = _trained(texts, size, tokenizers.pre_tokenizers.Metaspace(split=False))
    spaces = {"▁" * count: -1e9 for count in range(2, 9)}
    scores = {piece: -float(rank) for rank, piece in enumerate(pieces) if piece not in ADDED} | spaces
    types = {"<unk>": UNKNOWN} | ADDED | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys(scores, NORMAL)
    metadata = {
        "model": "llama",
        "tokens": list(types),
        "token_type": list(types.values()),
        "scores": [scores.get(token, 0.0) for token in types],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
