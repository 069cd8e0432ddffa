"""Colour and the progress bar appear on a terminal, and nowhere else."""

import re
import sys

import pytest

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor
from treadle.runtime.terminal import progress_bar

COLOURED = "sum[3x\x1b[31m5\x1b[0mx\x1b[33m2\x1b[0m]"


def pretend_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)


@pytest.fixture
def sums():
    return Tensor.empty(6, 5).sum(1).contiguous(opts=[Opt(OptOps.SPLIT, "i0", (2, AxisType.UPCAST))])


def test_names_are_coloured_by_role_on_a_terminal(sums, capsys, monkeypatch):
    plan = td.plan(sums)
    plain = f"{plan}\n{plan.calls[0]}"
    pretend_terminal(monkeypatch)
    shown = f"{plan}\n{plan.calls[0]}"
    assert shown.count(COLOURED) == 2 and re.sub("\x1b.*?m", "", shown) == plain
    assert plan.calls[0].name == "sum" and "sum[3x5x2]" in plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert f"{plan}\n{plan.calls[0]}" == plain


def test_debug_output_is_coloured_on_a_terminal(sums, capsys, monkeypatch):
    pretend_terminal(monkeypatch)
    with Context(DEBUG=3):
        sums.realize()
    assert capsys.readouterr().err.count(COLOURED) == 2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(is_terminal, capsys, monkeypatch):
    if is_terminal:
        pretend_terminal(monkeypatch)
    with progress_bar("Tuning") as show:
        show(0.5, "7 tried")
    assert ("7 tried" in capsys.readouterr().err) == is_terminal
