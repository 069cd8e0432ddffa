"""Reading a JSON object field by field, with errors that name the field."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NoReturn

from treadle.server.errors import ApiError

LONGEST_QUOTE = 60


class Fields:
    """The fields of a JSON object that have not been read yet. A null counts as absent, as it does for OpenAI.

    `path` says where the object is in the request, as in `messages[0]`. The request's own path is empty.
    """

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            message = f"{path or 'the body'} must be a JSON object, got {_quote(value)}."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, path or None, "invalid_value")
        self._unread = {name: field for name, field in value.items() if field is not None}
        self._prefix = f"{path}." if path else ""

    def path(self, name: str) -> str:
        return self._prefix + name

    def refuse(self, name: str, expected: str, value: object) -> NoReturn:
        path = self.path(name)
        if value is None:
            message = f"{path} is missing. It must be {expected}."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, path, "missing_required_parameter")
        raise ApiError(
            HTTPStatus.BAD_REQUEST, f"{path} must be {expected}, got {_quote(value)}.", path, "invalid_value"
        )

    def take(self, name: str, default: object = None) -> Any:
        return self._unread.pop(name, default)

    def text(self, name: str, default: str | None = None) -> str:
        value = self.take(name, default)
        if not isinstance(value, str):
            self.refuse(name, "a string", value)
        return value

    def flag(self, name: str) -> bool:
        value = self.take(name, False)
        if not isinstance(value, bool):
            self.refuse(name, "true or false", value)
        return value

    def number(self, name: str, default: float, least: float, most: float) -> float:
        value = self.take(name, default)
        if type(value) not in (int, float) or not least <= value <= most:  # To `isinstance`, true is an int.
            self.refuse(name, f"a number from {least} to {most}", value)
        return float(value)

    def integer(self, name: str, least: int | None = None) -> int | None:
        value = self.take(name)
        if value is None:
            return None
        if type(value) is not int:
            self.refuse(name, "an integer", value)
        if least is not None and value < least:
            self.refuse(name, f"at least {least}", value)
        return value

    def refuse_the_rest(self, neutral: Mapping[str, object]) -> None:
        """Refuses a field that nothing has read, unless it has its `neutral` value, with which it asks for nothing."""
        for name, value in self._unread.items():
            path = self.path(name[:LONGEST_QUOTE])
            if name not in neutral:
                raise ApiError(HTTPStatus.BAD_REQUEST, f"{path} is not supported.", path, "unsupported_parameter")
            if value != neutral[name] or isinstance(value, bool) != isinstance(neutral[name], bool):  # 0 == False
                message = f"{path} is supported only as {_quote(neutral[name])}, got {_quote(value)}."
                raise ApiError(HTTPStatus.BAD_REQUEST, message, path, "unsupported_value")


def _quote(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= LONGEST_QUOTE else text[:LONGEST_QUOTE] + "..."
