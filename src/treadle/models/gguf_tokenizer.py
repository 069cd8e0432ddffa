"""Internal: a `tokenizers` tokenizer from the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import FileFormatError
from treadle.models.config import Config
from treadle.models.errors import ModelError, models_extra
from treadle.models.gguf_pretokenizers import PRETOKENIZERS, Pretokenizer
from treadle.models.tokenizer_files import SPACE, sentencepiece_decoder

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.processors import PostProcessor

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""The types of token."""
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
"""What a chat template calls each special token, and what the metadata does."""
SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
ENDS_OF_TURNS = {
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
}  # fmt: skip
"""A file often records only one of the tokens at which its model stops, so the others are known by their text."""


class Token(NamedTuple):
    id: int
    text: str
    type: int


class Vocabulary:
    """The tokens of a GGUF file, and the rules by which llama.cpp splits text into them."""

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        entries = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
        self._name, self._model_name = name, str(metadata.get("general.name", "")).lower()
        self._is_sentencepiece = entries.get("model") == "llama"
        if self._is_sentencepiece:
            entries = SENTENCEPIECE_DEFAULTS | entries
        elif entries.get("model") == "gpt2":
            self._pretokenizer = self._named_pretokenizer(entries.get("pre") or "default")
            entries = {"add_bos_token": self._pretokenizer.adds_bos} | entries
        else:
            raise ModelError(
                f"{name} has the unsupported tokenizer {entries.get('model')!r:.60}: "
                f"{PREFIX}model must be gpt2 (byte-level BPE) or llama (SentencePiece)."
            )
        self._settings = Config(entries)
        self._texts: list[str] = self._list("tokens", str)
        self.size = len(self._texts)
        self._types: list[int] = self._for_each_token("token_type", int, NORMAL)
        self._added = [
            Token(id, self._texts[id], type)
            for id, type in enumerate(self._types)
            if type in (UNKNOWN, CONTROL, USER_DEFINED) and self._texts[id]
        ]

    def _named_pretokenizer(self, name: object) -> Pretokenizer:
        if not isinstance(name, str) or name not in PRETOKENIZERS:
            raise ModelError(
                f"{self._name} has the unsupported pre-tokenizer {name!r:.60}: "
                f"{PREFIX}pre must be one of {', '.join(PRETOKENIZERS)}."
            )
        return PRETOKENIZERS[name]

    def _list(self, key: str, kind: Any) -> list[Any]:
        values = self._settings.entries.get(key)
        # All the items of a GGUF array have one type.
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise FileFormatError(f"{self._name} lacks the list {PREFIX}{key}, or its items have the wrong type.")
        return values

    def _for_each_token(self, key: str, kind: Any, default: object) -> list[Any]:
        if key not in self._settings.entries:
            return [default] * len(self._texts)
        if len(values := self._list(key, kind)) != len(self._texts):
            raise FileFormatError(f"{self._name} has {len(self._texts)} tokens, but {len(values)} in {PREFIX}{key}.")
        return values

    def _token(self, role: str) -> Token | None:
        """The token with a role such as `bos`, if the file has one. Some give an id out of range for none."""
        id = self._settings.entries.get(f"{role}_token_id")
        if type(id) is not int or not 0 <= id < len(self._texts):
            return None
        return Token(id, self._texts[id], self._types[id])

    def _automatic(self, role: str) -> Token | None:
        """The `bos` or the `eos` token, if the file says to add it to every text."""
        token = self._token(role)
        return token if token and self._settings.flag(f"add_{role}_token", False) else None

    @property
    def opening(self) -> list[int]:
        """The tokens that every prompt starts with."""
        bos = self._automatic("bos")
        return [bos.id] if bos else []

    @property
    def special_tokens(self) -> dict[str, str]:
        """The texts of the special tokens by their roles, such as `eos_token`."""
        return {name: token.text for name, role in ROLES.items() if (token := self._token(role))}

    @property
    def stop_tokens(self) -> set[int]:
        recorded = {token.id for role in ("eos", "eot", "eom") if (token := self._token(role))}
        return recorded | {token.id for token in self._added if token.text in ENDS_OF_TURNS}

    def tokenizer(self) -> Tokenizer:
        with models_extra():
            from tokenizers import AddedToken
        # Unused tokens only pad the vocabulary. Left out, they decode to nothing.
        ids = {text: id for id, text in enumerate(self._texts) if self._types[id] != UNUSED}
        try:
            tokenizer = self._sentencepiece(ids) if self._is_sentencepiece else self._byte_level(ids)
        except (FileFormatError, ModelError):
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise FileFormatError(f"{self._name} has a malformed vocabulary ({error}).") from None
        added = [
            AddedToken(text, normalized=False, special=type != USER_DEFINED, rstrip=self._absorbs_spaces(text))
            for _, text, type in self._added
        ]
        tokenizer.add_tokens(added)
        tokenizer.post_processor = self._surrounding()
        return tokenizer

    def _surrounding(self) -> PostProcessor:
        """Puts the BOS token before every text and the EOS token after it, if the file asks for them."""
        from tokenizers import processors

        # The template's own syntax would misread some tokens' texts, so the template calls them by their roles.
        template, special = ["$A"], []
        if bos := self._automatic("bos"):
            template.insert(0, "bos")
            special.append({"id": "bos", "ids": [bos.id], "tokens": [bos.text]})
        if eos := self._automatic("eos"):
            template.append("eos")
            special.append({"id": "eos", "ids": [eos.id], "tokens": [eos.text]})
        return processors.TemplateProcessing(single=template, special_tokens=special)

    def _absorbs_spaces(self, text: str) -> bool:
        """Phi-3's tokens absorb the white space after them. No key says so, and llama.cpp too goes by the name."""
        is_phi3 = "phi-3" in self._model_name or "phi3" in self._model_name
        return is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        merges = [tuple(merge.split(" ", 1)) for merge in self._list("merges", str)]
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=self._pretokenizer.keeps_whole_words))
        if self._settings.flag("normalizer.nfc", False):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._pretokenizer.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        from tokenizers import Tokenizer, models, normalizers

        scores = self._for_each_token("scores", int | float, 0.0)
        pieces = {text: scores[id] for text, id in ids.items() if self._types[id] == NORMAL}
        unknown = self._token("unknown")
        model = models.BPE(ids, _merges(pieces), unk_token=unknown.text if unknown else None, byte_fallback=True)
        has_prefix_space = self._settings.flag("add_space_prefix", True)
        steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        if has_prefix_space:
            steps.append(normalizers.Prepend(SPACE))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(steps), sentencepiece_decoder(has_prefix_space)
        return tokenizer


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best piece, so each way to cut a piece in two is a merge.

    Runs of spaces have equal scores, and SentencePiece then joins the leftmost pair. That pair's left half is the
    longest, so among equal scores a longer left half ranks first.
    """
    merges: list[tuple[str, str]] = []
    for piece in scores:
        cuts = (cut for cut in range(1, len(piece)) if piece[:cut] in scores and piece[cut:] in scores)
        merges += [(piece[:cut], piece[cut:]) for cut in cuts]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
