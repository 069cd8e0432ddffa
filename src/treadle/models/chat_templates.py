"""Internal: the Jinja template that turns a conversation into a model's prompt, rendered as transformers does."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from treadle.models.checkpoint import CHAT_TEMPLATE, TOKENIZER_CONFIG, Checkpoint
from treadle.models.errors import ModelError, models_extra

TRAINING_MARK = re.compile(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})")
"""transformers' own template tag, which marks the text to train on and renders it unchanged."""


def read_chat_template(checkpoint: Checkpoint) -> Any:
    """The template's text, from its own file or else from the tokenizer's config. None if there is none."""
    if checkpoint.has(CHAT_TEMPLATE):
        return checkpoint.text(CHAT_TEMPLATE)
    template = checkpoint.json(TOKENIZER_CONFIG, is_optional=True).get("chat_template")
    if isinstance(template, list):
        defaults = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        return next(defaults, {}).get("template")
    return template


def render_chat(source: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    """The text of `messages` by the template `source`, up to the start of the model's answer."""
    with models_extra():
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime, **special_tokens}
    try:
        template = environment.from_string(TRAINING_MARK.sub(r"\1with", source))
        return template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ModelError(f"the model's chat template failed ({error}). A raw prompt skips it.") from None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
