"""`treadle demo`, with a small model and for a few steps."""

import contextlib
import math
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

from treadle.cli import demo
from treadle.cli.main import main

SMALL = {"LAYERS": 1, "WIDTH": 32, "CONTEXT": 16, "SAMPLE_LENGTH": 40}


@pytest.fixture
def run(capsys, monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(demo, name, value)
    return lambda *arguments: (main(["demo", *arguments]), *capsys.readouterr())


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step +(\d+)  loss (\S+)$", output, re.MULTILINE)}


def test_the_loss_falls_and_a_sample_and_the_times_follow(run):
    status, output, errors = run("--steps", "150", "--seconds", "600")
    assert (status, errors) == (0, "")
    corpus, reported = demo.Corpus(), losses(output)
    alphabet, shares = set(corpus.alphabet), np.bincount(corpus.tokens) / len(corpus.tokens)
    assert reported[1] == pytest.approx(math.log(len(alphabet)), abs=0.5)
    assert max(reported) == 150
    assert reported[150] < -shares @ np.log(shares) - 0.2  # It knows more than how common each character is.
    sample, times = output.partition("It writes:")[2].split("Where the time went:")
    assert len(sample.strip()) > 30 and set(sample) <= alphabet
    phases = re.findall(r"^  (\D+?) +[\d.]+ s", times, re.MULTILINE)
    assert phases == ["import", "trace and compile", "training", "sampling", "total"]
    assert "\x1b" not in output


def test_it_learns_as_well_in_mixed_precision(run):
    arguments = ("--steps", "150", "--seconds", "600")
    plain, mixed = (losses(run(*arguments, *flags)[1]) for flags in ((), ("--autocast", "bfloat16")))
    assert mixed != plain and mixed == pytest.approx(plain, abs=0.02)


def test_the_clock_stops_it_even_if_compiling_took_all_the_time(run):
    status, output, _ = run("--seconds", "1e-6")
    assert status == 0 and list(losses(output)) == [1] and "It writes:" in output
    assert "no time to train" in output


@pytest.mark.parametrize("arguments", [("--seconds", "0"), ("--seconds", "nan"), ("--steps", "0"), ("--seed", "-1")])
def test_a_bad_argument_is_named_before_any_work(run, arguments):
    status, output, errors = run(*arguments)
    assert (status, output) == (1, "") and arguments[0].lstrip("-") in errors


def test_a_terminal_gets_a_progress_bar_with_no_extra_installed():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["huggingface_hub", "tokenizers", "jinja2", "torch"]))
from treadle.cli import demo, main
vars(demo).update({SMALL})
sys.exit(main.main(["demo", "--steps", "3"]))
"""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TREADLE_DEV": "REF"}
    with subprocess.Popen([sys.executable, "-c", script], stdout=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # Linux ends it with an error.
            while piece := file.read(4096):
                shown += piece
    assert process.returncode == 0
    assert re.search(rb"loss [\d.]+ [^\n]*\d+%", shown) and b"Where the time went" in shown
