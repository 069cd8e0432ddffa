"""What `td.plan` and DEBUG show."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, Opt, OptOps, Tensor
from treadle.runtime.timing import Timing
from treadle.targets.target import runs_here, target_for

LEFT, RIGHT = normal(19, 23), normal(23, 29)


def product():
    return Tensor(LEFT) @ Tensor(RIGHT)


def test_a_plan_describes_each_call():
    result = product()
    with td.Context(NOOPT=1):
        plan = td.plan(result)
        (call,) = plan.calls
        assert_close(result, LEFT @ RIGHT)
    assert (call.kind, call.device, call.name, call.opts) == ("kernel", "CPU", "matmul", [])
    assert (call.outputs, call.operands) == (["out0"], ["in0", "in1"])
    assert [(axis.name, axis.extent, axis.type) for axis in call.axes] == [
        ("i0", 19, AxisType.LOOP),
        ("i1", 29, AxisType.LOOP),
        ("r0", 23, AxisType.REDUCE),
    ]
    assert repr(plan).splitlines() == [
        "plan of 1 call, 0 bytes of scratch",
        "  result0 = kernel matmul[19x29x23](input0, input1)",
        "  return result0",
    ]
    assert "sum(" in str(call) and "for r0" in call.nest
    llvm.parse_assembly(call.source).verify()


def test_chosen_opts_can_be_pasted_back():
    (call,) = td.plan(product()).calls
    assert call.opts and eval(repr(call.opts), {"Opt": Opt, "OptOps": OptOps, "AxisType": AxisType}) == call.opts


def test_planning_computes_and_compiles_nothing():
    result = product() + 0.125
    td.counters.reset()
    first = repr(td.plan(result))
    assert (td.counters.compiled, td.counters.peak_bytes) == (0, td.counters.live_bytes)
    assert repr(td.plan(result)) == first
    assert td.plan(result.realize()).calls == td.plan().calls == []


def test_a_transfer_is_a_copy():
    moved = (Tensor(LEFT) + 1).to("CPU:1")
    assert [(call.kind, call.device) for call in td.plan(moved).calls] == [("kernel", "CPU"), ("copy", "CPU:1")]
    td.counters.reset()
    assert_same(moved, LEFT + 1)
    assert td.counters.transfers == 1


def test_what_has_no_plan_is_refused():
    with pytest.raises(td.DTypeError, match="plan needs tensors, got ndarray"):
        td.plan(LEFT)
    with pytest.raises(td.DeviceError, match="REF device"):
        td.plan(Tensor(LEFT, device="REF") + 1)


def test_code_for_another_cpu_is_shown_and_not_run():
    result = product()
    with td.Context(TARGET="sse2" if runs_here(target_for("neon", 1)) else "neon"):
        assert "x float>" in td.plan(result).calls[0].source
        with pytest.raises(td.DeviceError, match="cannot run code for TARGET"):
            result.realize()
    assert_close(result, LEFT @ RIGHT)


@pytest.mark.parametrize("level", range(5))
def test_each_debug_level_adds_to_the_last(level, capsys):
    with td.Context(DEBUG=level):
        assert_close(product(), LEFT @ RIGHT)
    printed = capsys.readouterr()
    marks = ["bytes of temporaries", "GFLOP/s", "opts=[", "define i64"]
    assert [mark for mark in marks if mark in printed.err] == marks[:level]
    assert not printed.out and bool(printed.err) == bool(level)


def test_rates_follow_from_the_work_and_the_time(monkeypatch, capsys):
    rows = td.Variable("rows", 1, 19).bind(10)
    report = Timing.report
    with monkeypatch.context() as patch, td.Context(DEBUG=2):
        patch.setattr(Timing, "report", lambda self, times: report(self, times._replace(nanoseconds=np.array([100]))))
        assert_close(Tensor(LEFT)[:rows] @ Tensor(RIGHT), LEFT[:10] @ RIGHT)
    figures = re.search(r"(\S+) us +(\S+) GFLOP/s +(\S+) GB/s", capsys.readouterr().err).groups()
    expected = [0.1, 2 * 10 * 23 * 29 / 100, 4 * (10 * 23 + 23 * 29 + 10 * 29) / 100]
    assert list(map(float, figures)) == pytest.approx(expected, abs=0.051)
