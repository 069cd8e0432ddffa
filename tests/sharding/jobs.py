"""Starting MPI jobs, and checking how they end."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tensor.oracle import assert_same

from treadle import nn

TESTS = Path(__file__).parents[1]
SCENARIOS, EXAMPLE = TESTS / "sharding/on_ranks.py", TESTS.parent / "examples/data_parallel.py"
MPIEXEC = Path(sys.executable).with_name("mpiexec")
ENDS_WITHIN_SECONDS = 20
"""Far below TIMEOUT, and far above what a busy machine needs."""


def run(command, seconds=200, **environment):
    """The exit status, and all that was printed."""
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | environment
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*map(str, command)], env=environment, text=True, **pipes) as job:
        try:
            printed = job.communicate(timeout=seconds)[0]
        finally:
            job.terminate()  # mpiexec passes this on to the ranks, which a kill would leave running.
    return job.returncode, printed


def launch(count, *arguments, script=SCENARIOS, **options):
    return run([MPIEXEC, "-n", count, sys.executable, script, *arguments], **options)


def losses(status, printed):
    assert status == 0, printed
    return [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]


def assert_ended_with_its_checkpoint(status, printed, folder):
    """For the scenario `failing`."""
    assert status != 0 and (folder / "failed").exists(), printed
    assert time.time() - (folder / "failed").stat().st_mtime < ENDS_WITHIN_SECONDS
    assert_same(nn.state.safe_load(folder / "x.safetensors")["x"], [3] * 1000)


def assert_finishes(device, count, *arguments, **options):
    status, printed = launch(count, *arguments, DEV=device, **options)
    assert (status, printed.count("finished")) == (0, count), printed


def assert_fails_with(message, device, *arguments, **options):
    status, printed = launch(2, *arguments, DEV=device, seconds=60, **options)
    assert status != 0 and message in printed, printed
    assert not any(line.startswith("wrong:") for line in printed.splitlines()), printed
