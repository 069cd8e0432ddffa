"""Serve a language model over HTTP, with OpenAI's API."""

import argparse
import ipaddress
import os
import re
import signal
import socket
import sys
from pathlib import Path

import treadle as td
from treadle.cli.model_options import add_model_arguments, load_model
from treadle.support.collector import collector_paused

KEY_VARIABLE = "TREADLE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"refuse requests without this key (default: ${KEY_VARIABLE}, or no key)")
    add("--max-requests", type=int, default=64, metavar="N", help="running and waiting (default: %(default)s)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from treadle.server.running import Server, listen

    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    # An empty key is most often an unset shell variable, and must not mean that no key is needed.
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise td.ArgumentError("the API key must be one or more ASCII characters, with no spaces.")
    if arguments.max_requests < 1:
        raise td.ArgumentError(f"--max-requests must be at least 1, got {arguments.max_requests}.")

    with listen(arguments.host, arguments.port) as listener:  # First, since loading may take minutes.
        # This handler applies while loading, and when uvicorn raises the signal again after shutting down.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with collector_paused():
            model = load_model(arguments)
            list(model.generate("Hello", max_tokens=2, raw=True))  # A model that cannot run fails here, at the start.
        name = arguments.file or _model_name(arguments.model)
        _announce(name, listener, has_key=key is not None)
        Server(model, name, key, arguments.max_requests).run([listener])


def _model_name(source: str) -> str:
    """A hub name, or the last part of a path: clients have no need to know the server's folders."""
    return Path(os.path.abspath(source)).name if os.path.exists(source) else source


def _announce(name: str, listener: socket.socket, has_key: bool) -> None:
    host, port, *_ = listener.getsockname()
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        print(
            f"treadle: warning: anyone who can reach {host} can use the model. Set --api-key or {KEY_VARIABLE}.",
            file=sys.stderr,
        )
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    print(f"Serving {name} at http://{host}:{port}/v1", file=sys.stderr)
