"""Internal: how byte-level BPE cuts text into words before it merges. A GGUF file gives only the name of its rules."""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    patterns: list[str]
    """Each in turn cuts the words so far, before and after every match."""
    keeps_whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, even if the merges do not lead to it."""
    adds_bos: bool = False
    """Whether a text starts with the BOS token, where the file does not say."""


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = f"{BEFORE_WORD}{UPPER}*{LOWER}+|{BEFORE_WORD}{UPPER}+{LOWER}*"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|{THREE_DIGITS}|{SYMBOLS}[\r\n]*|{WHITE_SPACE}"
QWEN2 = rf"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|{DIGIT}|{SYMBOLS}[\r\n]*|{WHITE_SPACE}"
TEKKEN = rf"{CASED_WORD}|{DIGIT}|{SYMBOLS}[\r\n/]*|{WHITE_SPACE}"
GPT4O = rf"(?:{CASED_WORD}){CONTRACTION}?|{THREE_DIGITS}|{SYMBOLS}[\r\n/]*|{WHITE_SPACE}"

PRETOKENIZERS = {
    "default": Pretokenizer([r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
    "falcon": Pretokenizer([r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    **dict.fromkeys(["gpt-2", "mpt", "olmo"], Pretokenizer([GPT2])),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], Pretokenizer([DIGIT, GPT2])),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "falcon3"], Pretokenizer([LLAMA3], keeps_whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(["dbrx", "smaug-bpe"], Pretokenizer([LLAMA3])),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], Pretokenizer([QWEN2])),
    "tekken": Pretokenizer([TEKKEN], keeps_whole_words=True, adds_bos=True),
    "gpt-4o": Pretokenizer([GPT4O]),
}
