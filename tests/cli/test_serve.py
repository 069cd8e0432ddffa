"""`treadle serve`, as a user starts and stops it. tests/server has what it answers."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tiny_models import save_model

from treadle.cli import serve
from treadle.cli.main import main


def test_it_says_where_it_listens_takes_its_key_from_the_environment_and_ends_cleanly(tmp_path):
    save_model(tmp_path / "tiny", num_hidden_layers=1)
    command = [sys.executable, "-m", "treadle", "serve", "--model", tmp_path / "tiny", "--port=0", "--cache-mib=1"]
    environment = os.environ | {"TREADLE_DEV": "REF", "TREADLE_API_KEY": "secret"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.fullmatch(r"Serving tiny at http://127\.0\.0\.1:(\d+)/v1\n", process.stderr.readline())[1]
            for key, status in (("other", 401), ("secret", 200)):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
                    body = json.dumps({"prompt": "abc", "max_tokens": 2})
                    connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})
                    assert connection.getresponse().status == status
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)


def assert_refused(arguments, cause, capsys):
    assert main(["serve", "--model=not/loaded/yet", "--port=0", *arguments]) == 1
    errors = capsys.readouterr().err
    assert errors.startswith("treadle: error: ") and errors.count("\n") == 1 and cause in errors, errors


def test_a_port_in_use_is_refused_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused([f"--port={port}"], f"127.0.0.1, port {port}: Address already in use", capsys)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--port=65536", "from 0 to 65535"),
        ("--api-key=", "API key"),
        ("--max-requests=0", "at least 1"),
        ("--host=", "the host is empty"),
    ],
)
def test_a_bad_argument_gives_one_line(argument, cause, capsys):
    assert_refused([argument], cause, capsys)


def test_a_missing_extra_gives_the_install_command(capsys, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("treadle.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_refused([], 'needs uvicorn. In Treadle\'s source folder, run: pip install ".[serve]"', capsys)


@pytest.mark.parametrize(
    ("host", "has_key", "warns"), [("0.0.0.0", False, True), ("0.0.0.0", True, False), ("127.0.0.1", False, False)]
)
def test_it_warns_if_open_to_the_network_with_no_key(host, has_key, warns, capsys):
    listener = SimpleNamespace(family=socket.AF_INET, getsockname=lambda: (host, 8000))
    serve._announce("tiny", listener, has_key)
    assert ("warning: anyone who can reach" in capsys.readouterr().err) == warns
