"""The comparison of two checkouts notices a change to the generated code, and ignores a change of names."""

import re
import shutil

import pytest

import treadle as td
from benchmarks.compare_code.__main__ import ROOT, ProgramError, generated_code
from benchmarks.compare_code.differences import differences

PROGRAM = "from treadle import Tensor; x = Tensor([[1.0, 2.0], [3.0, 5.0]]); ({}).softmax(0)[Tensor([1])].numpy()"


def code_of(expression, source=ROOT / "src"):
    return generated_code(source, ["-c", PROGRAM.format(expression)])


@pytest.fixture(scope="module")
def code():
    return code_of("x * 3")


def edited(code, kind, pattern, replacement, count=0):
    changed = [(each, re.sub(pattern, replacement, text, count=count) if each == kind else text) for each, text in code]
    assert changed != code
    return changed


def test_a_change_in_another_checkout_is_noticed(code, tmp_path):
    shutil.copytree(ROOT / "src/treadle", tmp_path / "treadle", ignore=shutil.ignore_patterns("__pycache__"))
    for path in tmp_path.glob("treadle/backends/llvm/*.py"):
        path.write_text(path.read_text().replace("icmp slt", "icmp ult"))
    report = "\n".join(differences(code, code_of("x * 3", tmp_path)))
    assert re.search(r"\n +-.*icmp slt", report) and re.search(r"\n +\+.*icmp ult", report)


def test_a_program_that_fails_is_not_compared():
    with pytest.raises(ProgramError, match="ZeroDivisionError"):
        code_of("x.realize() * (1 / 0)")


def test_names_of_kernels_and_values_are_ignored(code):
    renamed = edited(code, "LLVM", r"%t\.(\d+)", r"%value.7\1")
    renamed = edited(renamed, "LLVM", r"(?<=define i64 @)\w+", "softmax")
    renamed = edited(renamed, "plan", r"kernel \w+", "kernel softmax")
    assert differences(code, renamed) == []


def test_another_operand_or_order_of_calls_is_noticed(code):
    assert differences(code, edited(code, "LLVM", r"(fmul [^%]*)(%\S+), (%\S+)", r"\1\2, \2"))
    assert differences(code, edited(code, "plan", r"(.*\n)(.*\n)", r"\2\1", count=1))


def test_cuda_is_compared_apart_from_names():
    (call,) = td.plan(td.Tensor.empty(64, 512, device="CUDA").softmax(-1)).calls
    code = [("CUDA", call.source)]
    assert differences(code, edited(code, "CUDA", r"\b(v\d+|m\d+_\w+|counter\d+)\b", r"new_\1")) == []
    assert differences(code, edited(code, "CUDA", r"\bexpf\(", "exp2f("))
    assert differences(code, edited(code, "CUDA", r"(v\d+) - (v\d+)", r"\2 - \1"))
