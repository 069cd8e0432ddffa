"""Errors as OpenAI's API reports them."""

from http import HTTPStatus
from typing import Any


class ApiError(Exception):
    """Why a request gets no reply. `parameter` names the part of it that is at fault, and `code` is for programs."""

    def __init__(self, status: HTTPStatus, message: str, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code

    def body(self) -> dict[str, Any]:
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            kind = "server_error"
        elif self.status == HTTPStatus.TOO_MANY_REQUESTS:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}
