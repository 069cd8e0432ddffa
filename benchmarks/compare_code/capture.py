"""What runs in a checkout's process. As a script, given the name of a row, it does each case of that row once.

Code is taken where it leaves Treadle, so that the checkouts on the two sides may be laid out differently.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.work import OURS, each

GPU_ROWS = "gpu"
GPU_TARGETS = ("sm_80", "sm_90")
FOLDER_VARIABLE = "CAPTURED_CODE"
FIXED_FUNCTIONS = ("@run(", "@stamp(")
"""The runner and the stopwatch are written by hand, so the modules that define them are not generated code."""


def _record(kind: str, text: str) -> None:
    path = Path(os.environ[FOLDER_VARIABLE], f"rank{os.environ.get('PMI_RANK', 0)}.jsonl")
    with path.open("a") as file:
        file.write(json.dumps([kind, text]) + "\n")


def install(source: str) -> None:
    """From now on, records each module that LLVM parses and each plan that the Treadle in `source` makes."""
    from llvmlite.binding import ffi

    # Beneath the lock, since some commits parse inside it and some outside.
    locked = ffi.lib.LLVMPY_ParseAssembly
    parse = locked._cfn

    def parse_and_record(context: Any, text: Any, error: Any) -> Any:
        source = getattr(text, "value", text).decode()
        if not any(function in source for function in FIXED_FUNCTIONS):
            _record("LLVM", source)
        return parse(context, text, error)

    locked._cfn = parse_and_record

    package = "planner" if Path(source, "treadle/planner/plan.py").exists() else "schedule"
    plans = importlib.import_module(f"treadle.{package}.plan")
    if not Path(plans.__file__).is_relative_to(source):
        raise ImportError(f"Treadle came from {plans.__file__}, and not from {source}")
    initialise = plans.Plan.__init__

    def initialise_and_record(plan: Any, *arguments: Any, **options: Any) -> None:
        initialise(plan, *arguments, **options)
        _record("plan", plans.plan_text(plan))

    plans.Plan.__init__ = initialise_and_record


def _plan_gpu_rows() -> None:
    """Planning needs no card. The row that decodes does need one, so it is left out."""
    import treadle as td
    from benchmarks import gpu
    from benchmarks.ops import method_ops

    cases = [case for row in gpu.rows(is_small=False) for case in row.cases if isinstance(case, gpu.Kernel)]
    for target in GPU_TARGETS:
        for case in cases:
            with td.Context(DEV="CUDA", TARGET=target):
                operands = [td.Tensor.empty(*shape, dtype=case.dtype) for shape in case.shapes]
                for call in td.plan(case.function(method_ops(td.Tensor), *operands)).calls:
                    _record("CUDA", call.source)


def _run_row(name: str) -> None:
    from benchmarks.rows import ROWS

    (row,) = (row for row in ROWS if row.name == name)
    for case in row.cases:
        runner = case.prepare(OURS)
        for output in each(runner.run()):
            runner.read(output)


if __name__ == "__main__":
    if sys.argv[1] == GPU_ROWS:
        _plan_gpu_rows()
    else:
        _run_row(sys.argv[1])
