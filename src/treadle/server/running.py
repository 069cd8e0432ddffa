"""Listening on a port, and shutting down in order."""

import asyncio
import socket

import uvicorn

from treadle import ArgumentError, models
from treadle.server.app import Api
from treadle.server.jobs import Jobs

GRACE_SECONDS = 5.0
"""How long replies may go on after SIGTERM. Docker kills a process after 10."""
FLUSH_SECONDS = 1
"""How long clients then have to read the error that ends their reply."""


def listen(host: str, port: int) -> socket.socket:
    """A socket that queues connections until a server takes them. Port 0 is any free port."""
    if not host:  # An empty host would mean every address, and is most often an unset shell variable.
        raise ArgumentError("the host is empty. To listen on every address, give 0.0.0.0.")
    if not 0 <= port <= 65535:
        raise ArgumentError(f"the port must be from 0 to 65535, got {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a token may wait 40 ms for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


class Server(uvicorn.Server):
    """Serves a model on the sockets given to `run`, until SIGTERM or SIGINT comes or `should_exit` is set."""

    def __init__(self, model: models.LanguageModel, model_name: str, key: str | None, max_requests: int) -> None:
        self._jobs = Jobs(model, max_requests)
        config = uvicorn.Config(
            Api(self._jobs, model_name, key).application(),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=int(GRACE_SECONDS) + FLUSH_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._jobs.end_all)
        await super().shutdown(sockets)
        await self._jobs.close()
