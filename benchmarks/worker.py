"""An engine's own long-lived process, which is paused whenever it is not being asked something."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.rows import ROWS
from benchmarks.survey_rows import SURVEY_ROWS
from benchmarks.sweep import sweep_row
from benchmarks.work import Row, Runner, each

BATCH_SECONDS = 1e-4
"""The clock is read no more often than this, since reading it takes a good part of the shortest calls."""
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
"""These keep NumPy from choosing the best kernels for the CPU, and make every start compile the Python source again."""


class EngineError(Exception):
    """An engine is absent, has failed, or took too long."""


class Worker:
    """The parent's handle. The process starts at the first question, and again after it has been given up on."""

    def __init__(self, engine: str, is_verbose: bool, source: Path | None = None) -> None:
        """`source` is a folder to import the engine from, in place of the installed one."""
        self._source = source
        self._engine, self._output = engine, sys.stderr if is_verbose else subprocess.DEVNULL
        self._process: subprocess.Popen[bytes] | None = None
        self._compile_cache: str | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        environment = {name: value for name, value in os.environ.items() if name not in UNSET}
        if self._source:
            environment["PYTHONPATH"] = str(self._source)
        if self._compile_cache:
            environment["TREADLE_CACHE_DIR"] = self._compile_cache
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", self._engine, str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env=environment | {"DEV": "CPU", "JAX_PLATFORMS": "cpu"},
                pass_fds=[theirs.fileno()],
                process_group=0,  # So that a signal also reaches the compilers and other processes that it starts.
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """Calls a method of the process's `Server`."""
        self._process = self._process or self._start()
        os.killpg(self._process.pid, signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(patience):
                self.close()
                raise EngineError(f"gave up after {patience:g} s")
            failure, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise EngineError("its process died") from None
        os.killpg(self._process.pid, signal.SIGSTOP)
        if failure:
            raise EngineError(failure)
        return answer

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Questions go to a new process with an empty compile cache, so no earlier case or run has met their shapes."""
        self.close()
        with tempfile.TemporaryDirectory() as self._compile_cache:
            try:
                yield
            finally:
                self.close()
                self._compile_cache = None

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._process = None


class Server:
    """What runs in the engine's process."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._row: Row | None = None
        self._runner: Runner | None = None
        self._last_seconds = 0.0

    def prepare(self, row: str, case: int) -> list[np.ndarray]:
        """Makes a case ready and warm, and returns its outputs."""
        self._runner, self._last_seconds = None, 0.0
        self._row = next((known for known in (*ROWS, *SURVEY_ROWS) if known.name == row), None) or sweep_row(row)
        self._runner = self._row.cases[case].prepare(self._engine)
        return [self._runner.read(output) for output in each(self._runner.run())]

    def time_slice(self) -> float:
        """The mean seconds for a call, over one slice."""
        run, _, stopwatch = self._runner
        if stopwatch:
            return stopwatch()
        clock = time.process_time if self._row.counts_cpu_time else time.perf_counter
        if 0 < self._last_seconds < self._row.slice_seconds:
            run()  # Wakes the thread pool, and takes the caches back from the engine before.
        batch = range(math.ceil(BATCH_SECONDS / self._last_seconds) if self._last_seconds else 1)
        calls, seconds, started = 0, 0.0, clock()
        while seconds < self._row.slice_seconds:
            for _ in batch:
                run()
            calls, seconds = calls + len(batch), clock() - started
        self._last_seconds = seconds / calls
        return self._last_seconds


def serve(engine: str, connection: Connection) -> None:
    server = Server(engine)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((None, getattr(server, method)(*arguments)))
        except ModuleNotFoundError as error:
            connection.send((f"{error.name} is not installed", None))
        except NotImplementedError as error:
            connection.send((str(error).partition("\n")[0] or "not implemented", None))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            connection.send((f"{type(error).__name__}: {error}".partition("\n")[0], None))


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
