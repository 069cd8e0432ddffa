"""Between text and tokens: the tokenizer, and decoding a stream."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from treadle import ArgumentError
from treadle.models.chat_templates import read_chat_template, render_chat
from treadle.models.checkpoint import Checkpoint
from treadle.models.errors import ModelError, PromptTooLongError, models_extra
from treadle.models.gguf_checkpoint import GGUFCheckpoint
from treadle.models.tokenizer_files import read_tokenizer

Messages = Sequence[Mapping[str, str]]
"""A conversation, as in `[{"role": "user", "content": "Hello"}]`."""

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character decode to, while the rest are still to come."""
ESCAPE = "\ufdd0\ufdef"
"""Noncharacters, which Unicode keeps for a program's own use. They stop a special token from being matched."""
SLICE = 16384
"""Long text is counted in slices of this many characters. One blocks all threads for some tens of milliseconds."""


class Tokenizer:
    """A model's tokenizer and chat template."""

    _opening: Sequence[int] = ()
    """What a conversation starts with, if its template leaves that out."""

    def __init__(self, checkpoint: Checkpoint | GGUFCheckpoint) -> None:
        if isinstance(checkpoint, GGUFCheckpoint):
            vocabulary = checkpoint.vocabulary
            self._tokenizer, self._special = vocabulary.tokenizer(), vocabulary.special_tokens
            # llama.cpp adds the BOS token itself, so the templates in GGUF files need not.
            self._opening = vocabulary.opening
            template = checkpoint.metadata.get("tokenizer.chat_template")
        else:
            self._tokenizer, self._special = read_tokenizer(checkpoint)
            template = read_chat_template(checkpoint)
        self.end_token: int | None = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        self.chat_template: str | None = template or None
        _delete_escapes(self._tokenizer)

    @functools.cached_property
    def _special_token_starts(self) -> re.Pattern[str]:
        """Matches the first character of each special token in a text."""
        tokens = [each.content for each in self._tokenizer.get_added_tokens_decoder().values() if each.special]
        patterns = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens]
        return re.compile("|".join(patterns) or "(?!)")  # The latter matches nothing.

    def escape(self, text: str) -> str:
        """`text`, marked so that a special token in it, such as `<|im_end|>`, is encoded as ordinary characters.

        Use it on a message from someone else, which could otherwise end its turn and forge the next.
        """
        return self._special_token_starts.sub(rf"\g<0>{ESCAPE}", text)

    def encode(self, text: str, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """The tokens of `text`. Text that is far too long for a `context` is refused before all of it is read."""
        _require_unicode(text, "the prompt")
        if context is not None and len(text) > SLICE:
            self._check_roughly(text, context)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _check_roughly(self, text: str, context: int) -> None:
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self._tokenizer.encode(text[start : start + SLICE], add_special_tokens=False))
            if count > 2 * context:  # A cut may add a few tokens, but cannot double them.
                raise PromptTooLongError(
                    f"the prompt has about {count} tokens in its first {min(start + SLICE, len(text))} characters, "
                    f"more than the context of {context}."
                )

    def encode_chat(self, messages: Messages, context: int | None = None) -> list[int]:
        """The conversation in the model's own format, up to the start of its answer. `context` is as for `encode`."""
        if self.chat_template is None:
            raise ModelError("the model has no chat template. Give it plain text.")
        _check_messages(messages)
        text = render_chat(self.chat_template, messages, self._special)
        tokens = self.encode(text, add_special_tokens=False, context=context)
        if tokens[: len(self._opening)] == list(self._opening):
            return tokens
        return [*self._opening, *tokens]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of `tokens`."""
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to those of `after`, as they come, and in whole characters only."""
        stream = TextStream(self, after)
        yield from filter(None, map(stream.add, tokens))
        if piece := stream.rest():
            yield piece


class TextStream:
    """Decodes the tokens that follow those of `after`, one at a time."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        # A token's text depends on the one before (its leading space, for one), so the last piece is decoded again.
        self._shown = list(after)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that `token` completes, which is empty while a character is only partly there."""
        self._pending.append(token)
        piece = self._added()
        if not piece or piece.endswith(INCOMPLETE):
            return ""
        self._shown, self._pending = self._pending, []
        return piece

    def rest(self) -> str:
        """The whole characters that are still held back."""
        return self._added().rstrip(INCOMPLETE)

    def _added(self) -> str:
        return self._decode(self._shown + self._pending)[len(self._decode(self._shown)) :]


def _require_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode at character {error.start}.") from None


def _check_messages(messages: Messages) -> None:
    for message in messages:
        # Jinja renders a missing field as nothing, so the model would answer an empty conversation.
        if not isinstance(message, Mapping) or "role" not in message:
            raise ArgumentError(f"a conversation is a list of dicts with a role and content, got {message!r:.60}.")
        if isinstance(content := message.get("content"), str):
            # Checked before rendering, so that the error gives a place in the message and not in the whole prompt.
            _require_unicode(content.replace(ESCAPE, ""), f"the {message['role']} message")


def _delete_escapes(tokenizer: Any) -> None:
    """Makes `tokenizer` drop each `ESCAPE`. A normalizer does it, since those run after special tokens are matched."""
    with models_extra():
        from tokenizers import normalizers
    deletion, own = normalizers.Replace(ESCAPE, ""), tokenizer.normalizer
    tokenizer.normalizer = deletion if own is None else normalizers.Sequence([deletion, own])
