"""Internal: `tokenizer.json`, as the files beside it amend it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle import FileFormatError
from treadle.models.checkpoint import ADDED_TOKENS, CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, Checkpoint
from treadle.models.config import Config
from treadle.models.errors import models_extra

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer
    from tokenizers.decoders import Decoder

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""How SentencePiece writes a space."""
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
PLAIN = "TokenizersBackend"
"""The class that takes `tokenizer.json` as it is."""
DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}
"""The special tokens that each of transformers' classes assumes where the files name none."""


def read_tokenizer(checkpoint: Checkpoint) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by their roles, such as `eos_token`."""
    with models_extra():
        import tokenizers
    text = checkpoint.text(TOKENIZER)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise FileFormatError(f"{checkpoint.path(TOKENIZER)} is not a valid tokenizer ({error}).") from None
    # A file saved after training keeps the truncation and padding of its last batch.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    entries = checkpoint.json(TOKENIZER_CONFIG, is_optional=True)
    if "added_tokens_decoder" not in entries:  # That entry replaces the older files.
        entries |= checkpoint.json(SPECIAL_TOKENS, is_optional=True)
    config = Config(entries)
    kind = _class_name(entries, checkpoint.json(CONFIG, is_optional=True), text)
    if kind == "LlamaTokenizer":
        tokenizer = _with_llama_spaces(tokenizer, config)
    if kind == "GPT2Tokenizer" and isinstance(tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = config.flag("add_prefix_space", False)
    tokenizer.encode_special_tokens = config.flag("split_special_tokens", False)

    try:
        tokenizer.add_tokens(_listed_tokens(checkpoint, entries, tokenizer))
        return tokenizer, _add_special_tokens(tokenizer, DEFAULT_TOKENS.get(kind, {}) | entries)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileFormatError(
            f"{checkpoint.name} has a malformed token in {TOKENIZER_CONFIG}, {SPECIAL_TOKENS} "
            f"or {ADDED_TOKENS} ({error})."
        ) from None


def _class_name(entries: Mapping[str, Any], model: Mapping[str, Any], tokenizer_json: str) -> str:
    """The class that transformers would use. Many folders name Llama's without meaning it."""
    family = model.get("model_type")
    if family == "qwen2":
        return "Qwen2Tokenizer"
    default = "GPT2Tokenizer" if family == "gpt2" else PLAIN
    name = str(entries.get("tokenizer_class") or model.get("tokenizer_class") or default).removesuffix("Fast")
    if family == "mistral" or (name == "LlamaTokenizer" and '"ByteLevel"' in tokenizer_json):
        return PLAIN
    return name


def sentencepiece_decoder(has_prefix_space: bool) -> Decoder:
    """Turns SentencePiece's pieces back into text, without the space that encoding may have put first."""
    from tokenizers import decoders

    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def _with_llama_spaces(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """Older files put a space before every stretch of text between special tokens, whatever the config says."""
    from tokenizers import Tokenizer, pre_tokenizers

    has_prefix_space = config.flag("add_prefix_space", True)
    if not has_prefix_space:
        scheme = "never"
    elif config.flag("legacy", False):
        scheme = "always"
    else:
        scheme = "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(has_prefix_space)
    return Tokenizer.from_str(tokenizer.to_str())  # The added tokens were normalised when they were read.


def _listed_tokens(checkpoint: Checkpoint, entries: Mapping[str, Any], tokenizer: Tokenizer) -> list[AddedToken]:
    """The tokens that the files add, in the order of their ids, since a new token takes the next free one."""
    if "added_tokens_decoder" in entries:
        by_id = {int(id): token for id, token in entries["added_tokens_decoder"].items()}
    else:
        known, special = tokenizer.get_added_tokens_decoder(), _special_tokens(entries)
        special_texts = {token.content for token in special.values()}
        older = checkpoint.json(ADDED_TOKENS, is_optional=True)
        by_id = {
            id: {"content": text, "special": text in special_texts} for text, id in older.items() if id not in known
        }
    return [_token(by_id[id]) for id in sorted(by_id)]


def _special_tokens(entries: Mapping[str, Any]) -> dict[str | int, AddedToken]:
    """The special tokens by their roles, and by number where they have none."""
    extra = entries.get("extra_special_tokens") or entries.get("additional_special_tokens") or []
    roles = [key for key, value in entries.items() if key.endswith("_token") and isinstance(value, str | dict)]
    # New tokens are numbered in this order.
    tokens: dict[str | int, Any] = {role: entries[role] for role in [*ROLES, *roles] if role in roles}
    tokens |= extra if isinstance(extra, dict) else dict(enumerate(extra))
    return {role: _token(token, special=True) for role, token in tokens.items()}


def _add_special_tokens(tokenizer: Tokenizer, entries: Mapping[str, Any]) -> dict[str, str]:
    special = _special_tokens(entries)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in special.values() if token.content not in known])
    return {role: token.content for role, token in special.items() if isinstance(role, str)}


def _token(entry: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    from tokenizers import AddedToken

    if isinstance(entry, str):
        return AddedToken(entry, **overrides)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry} | overrides)
