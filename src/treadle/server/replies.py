"""A reply in OpenAI's shapes: whole, or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from treadle import models

Json = dict[str, Any]
FINISH_REASONS = {"stop token": "stop", "stop string": "stop", "max tokens": "length", "context full": "length"}


class Reply(ABC):
    """The `pieces` of text that a generation gives. The two endpoints differ in their names and where the text goes."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, generation: models.Generation, pieces: AsyncIterator[str]) -> None:
        self._generation, self._pieces = generation, pieces
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _piece(self, text: str, is_first: bool) -> Json: ...

    async def whole(self) -> Json:
        text = "".join([piece async for piece in self._pieces])
        choice = _choice(self._whole_text(text), self._finish_reason())
        return {**self._header, "object": self.whole_object, "choices": [choice], "usage": self._usage()}

    async def chunks(self, include_usage: bool) -> AsyncIterator[Json]:
        """An empty opening, a chunk for each piece, one with the reason for finishing, and then the usage."""
        header: Json = {**self._header, "object": self.chunk_object}
        if include_usage:
            header["usage"] = None
        yield header | {"choices": [_choice(self._piece("", is_first=True))]}
        async for piece in self._pieces:
            yield header | {"choices": [_choice(self._piece(piece, is_first=False))]}
        yield header | {"choices": [_choice(self._piece("", is_first=False), self._finish_reason())]}
        if include_usage:
            yield header | {"choices": [], "usage": self._usage()}

    def _finish_reason(self) -> str:
        assert self._generation.ending is not None
        return FINISH_REASONS[self._generation.ending]

    def _usage(self) -> Json:
        prompt, completion = len(self._generation.prompt), len(self._generation.tokens)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str, is_first: bool) -> Json:
        if is_first:
            return {"delta": {"role": "assistant", "content": text}}
        return {"delta": {"content": text} if text else {}}


class TextReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str, is_first: bool) -> Json:
        return {"text": text}


def _choice(content: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
