"""From the body of a request to the arguments of `LanguageModel.generate`."""

import sys
from dataclasses import dataclass
from http import HTTPStatus

from treadle import ArgumentError, models
from treadle.server.errors import ApiError
from treadle.server.fields import Fields

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
"""OpenAI's roles, and what chat templates call them."""
IGNORED = (
    "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
    "service_tier", "user",
)  # fmt: skip
"""Options that cannot change a reply."""
NEUTRAL = {
    "best_of": 1, "echo": False, "function_call": "none", "functions": [], "logit_bias": {}, "logprobs": False,
    "modalities": ["text"], "n": 1, "response_format": {"type": "text"}, "store": False, "suffix": "", "tools": [],
    "top_logprobs": 0,
}  # fmt: skip
"""Options that are not implemented, each with the value that turns it off."""
NEUTRAL_IN_A_MESSAGE: dict[str, object] = {"annotations": [], "tool_calls": []}

TEXT_MAX_TOKENS = 16
"""OpenAI's default for a text completion. A chat completion has none."""
MOST_STOP_STRINGS, LONGEST_STOP_STRING = 16, 256
"""Stop strings are searched for after each token, which takes time from every request in the batch."""


@dataclass(frozen=True)
class Options:
    """What a request asks for."""

    prompt: str | list[dict[str, str]]
    """Text to continue, or a conversation to answer."""
    max_tokens: int
    sampler: models.Sampler
    stop: list[str]
    stream: bool
    include_usage: bool


def read_chat_options(body: object) -> Options:
    fields = Fields(body)
    messages = fields.take("messages")
    if not isinstance(messages, list) or not messages:
        fields.refuse("messages", "a list of one or more messages", messages)
    conversation = [_message(Fields(message, f"messages[{place}]")) for place, message in enumerate(messages)]
    return _options(fields, conversation, default_max_tokens=sys.maxsize)


def read_text_options(body: object) -> Options:
    fields = Fields(body)
    prompt = fields.take("prompt")
    if isinstance(prompt, list) and len(prompt) == 1:
        (prompt,) = prompt
    if not isinstance(prompt, str):
        fields.refuse("prompt", "one string (several prompts and token numbers are not supported)", prompt)
    return _options(fields, prompt, default_max_tokens=TEXT_MAX_TOKENS)


def _options(fields: Fields, prompt: str | list[dict[str, str]], default_max_tokens: int) -> Options:
    fields.text("model", default="")  # Any name will do: there is one model, and each reply names it.
    for name in IGNORED:
        fields.take(name)
    tool_choice = fields.take("tool_choice", "none")
    if tool_choice not in ("none", "auto"):
        fields.refuse("tool_choice", '"none" or "auto", as tools are not supported', tool_choice)

    streaming = Fields(fields.take("stream_options", {}), "stream_options")
    options = Options(
        prompt=prompt,
        max_tokens=_max_tokens(fields) or default_max_tokens,
        sampler=_sampler(fields),
        stop=_stop_strings(fields),
        stream=fields.flag("stream"),
        include_usage=streaming.flag("include_usage"),
    )
    streaming.refuse_the_rest({"include_obfuscation": False})
    fields.refuse_the_rest(NEUTRAL)
    return options


def _message(fields: Fields) -> dict[str, str]:
    role = fields.text("role")
    if role not in ROLES:
        fields.refuse("role", f"one of {', '.join(ROLES)}", role)
    content, name = fields.take("content"), fields.text("name", default="")
    fields.refuse_the_rest(NEUTRAL_IN_A_MESSAGE)
    if isinstance(content, list):
        path = fields.path("content")
        content = "".join(_text_part(Fields(part, f"{path}[{place}]")) for place, part in enumerate(content))
    if not isinstance(content, str):
        fields.refuse("content", "a string or a list of text parts", content)
    message = {"role": ROLES[role], "content": content}
    if name:
        message["name"] = name
    return message


def _text_part(fields: Fields) -> str:
    kind = fields.text("type")
    if kind != "text":
        fields.refuse("type", '"text", as the model reads nothing else', kind)
    return fields.text("text")


def _max_tokens(fields: Fields) -> int | None:
    older, newer = fields.integer("max_tokens", least=1), fields.integer("max_completion_tokens", least=1)
    if older and newer and older != newer:
        fields.refuse("max_tokens", f"absent or equal to max_completion_tokens, which is {newer}", older)
    return newer or older


def _sampler(fields: Fields) -> models.Sampler:
    seed = fields.integer("seed")
    try:
        return models.Sampler(
            temperature=fields.number("temperature", default=1, least=0, most=2),
            top_k=fields.integer("top_k", least=1),
            top_p=fields.number("top_p", default=1, least=0, most=1),
            seed=None if seed is None else seed % 2**64,  # OpenAI's seeds are signed.
            min_p=fields.number("min_p", default=0, least=0, most=1),
            repetition_penalty=fields.number("repetition_penalty", default=1, least=0.1, most=10),
            presence_penalty=fields.number("presence_penalty", default=0, least=-2, most=2),
            frequency_penalty=fields.number("frequency_penalty", default=0, least=-2, most=2),
        )
    except ArgumentError as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, str(error), code="invalid_value") from None


def _stop_strings(fields: Fields) -> list[str]:
    stop = fields.take("stop", [])
    strings = stop if isinstance(stop, list) else [stop]
    if len(strings) > MOST_STOP_STRINGS:
        fields.refuse("stop", f"at most {MOST_STOP_STRINGS} strings", stop)
    for string in strings:
        if not isinstance(string, str) or not 1 <= len(string) <= LONGEST_STOP_STRING:
            fields.refuse("stop", f"a string of 1 to {LONGEST_STOP_STRING} characters, or a list of them", string)
    return strings
