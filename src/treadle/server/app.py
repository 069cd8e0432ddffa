"""The routes: what each path checks and answers."""

import asyncio
import functools
import hashlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.errors import ApiError
from treadle.server.jobs import Job, Jobs
from treadle.server.options import Options, read_chat_options, read_text_options
from treadle.server.replies import ChatReply, Json, Reply, TextReply

LARGEST_BODY = 2 * 2**20
"""In bytes. It allows 16 for each token of a context of 131,072, and bounds the time spent on tokenizing."""
ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


class Api:
    """OpenAI's API for one model. With a `key`, every path but /health needs it."""

    def __init__(self, jobs: Jobs, model_name: str, key: str | None) -> None:
        self._jobs, self._model_name = jobs, model_name
        self._key_digest = None if key is None else _digest(key)
        self._card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "treadle"}

    def application(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/chat/completions", self._chat_completion, methods=["POST"]),
            Route("/v1/completions", self._text_completion, methods=["POST"]),
        ]
        # Starlette logs whatever reaches the handler for `Exception`, so the expected errors are listed on their own.
        return Starlette(routes=routes, exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], _error))

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok", "requests": len(self._jobs)})

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, request: Request) -> Response:
        self._check_key(request)
        if request.path_params["name"] != self._model_name:
            raise ApiError(HTTPStatus.NOT_FOUND, f"the only model is {self._model_name}.", "model", "model_not_found")
        return _json(self._card)

    async def _chat_completion(self, request: Request) -> ASGIApp:
        self._check_key(request)
        return functools.partial(self._complete, read_chat_options(await _read_json(request)), ChatReply)

    async def _text_completion(self, request: Request) -> ASGIApp:
        self._check_key(request)
        return functools.partial(self._complete, read_text_options(await _read_json(request)), TextReply)

    async def _complete(self, options: Options, kind: type[Reply], scope: Scope, receive: Receive, send: Send) -> None:
        """Generates and sends a reply, as an ASGI application: a plain response would not notice a client hang up."""
        job = self._jobs.start(options)
        watching = asyncio.create_task(_end_on_hanging_up(job, receive))
        try:
            reply = kind(self._model_name, await job.accepted(), job.pieces())
            if options.stream:
                events = _events(reply.chunks(options.include_usage))
                headers = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
                await StreamingResponse(events, headers=headers).stream_response(send)
            else:
                await _json(await reply.whole())(scope, receive, send)
        finally:
            watching.cancel()
            job.end()

    def _check_key(self, request: Request) -> None:
        if self._key_digest is None:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key), self._key_digest):
            message = 'the API key is missing or wrong. Send it in the header "Authorization: Bearer KEY".'
            raise ApiError(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Digests have one length, so the time that a comparison takes does not reveal even the key's length."""
    return hashlib.sha256(key.encode()).digest()


async def _read_json(request: Request) -> object:
    """Starlette can limit a body too, but its refusal is plain text and not an error in OpenAI's shape."""
    _check_size(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            _check_size(len(body))
        return json.loads(body)
    except ClientDisconnect:
        raise _hung_up() from None
    except (ValueError, RecursionError) as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {error}.", code="invalid_json") from None


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        message = f"the body is larger than the limit of {LARGEST_BODY} bytes."
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message, code="request_too_large")


async def _end_on_hanging_up(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.end(_hung_up())


def _hung_up() -> ApiError:
    """An error that only ends the request: nobody reads it, since the connection is closed."""
    return ApiError(HTTPStatus.BAD_REQUEST, "the client hung up.")


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """Server-sent events. The status has been sent before any error comes, so an error replaces the last event."""
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
            await asyncio.sleep(0)  # Lets the event loop notice a closed socket, even while chunks are queued.
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    else:
        yield "data: [DONE]\n\n"


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return _json(error.body(), error.status, ERROR_HEADERS.get(error.status))
    if isinstance(error, HTTPException):  # No route has the path, or the method.
        status = HTTPStatus(error.status_code)
        message = f"{request.method} {request.scope['path']}: {status.phrase.lower()}."
        return _json(ApiError(status, message).body(), status, error.headers)
    status = HTTPStatus.INTERNAL_SERVER_ERROR
    return _json(ApiError(status, "the server failed. Its log has the cause.").body(), status)


def _json(body: Json, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> Response:
    """A response in ASCII, since an error may quote half of a surrogate pair, which UTF-8 cannot encode."""
    return Response(json.dumps(body), status, headers, media_type="application/json")
