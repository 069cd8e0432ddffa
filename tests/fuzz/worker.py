"""Checking cases in a child process, by default under guard pages. The parent must not have computed anything."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import tempfile
import traceback

import treadle as td
from fuzz import guards
from fuzz.shrinking import commented, problem_of, report

CASE_SECONDS = 300
"""A case that takes longer counts as a hang."""
CASES_PER_WORKER = 300
CRASH_LINES = 120
"""Enough for the stacks of several threads that wait for each other."""


class Worker:
    """A child process that draws and checks cases, so that a crash or a hang is one more failure to report."""

    def __init__(self, has_guards=True):
        self._process, self._has_guards = None, has_guards

    def _start(self):
        self._folder, self._calls = tempfile.TemporaryDirectory(prefix="treadle-fuzz-"), 0
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, pipe):
        self._pipe.close()
        os.dup2(os.open(f"{self._folder.name}/errors", os.O_WRONLY | os.O_CREAT), 2)
        faulthandler.enable(2, all_threads=False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if self._has_guards:
            guards.install()
        with td.Context(DEV="CPU", VERIFY=1, CACHE_DIR=f"{self._folder.name}/cache"):
            while True:
                function, argument = pipe.recv()
                try:
                    pipe.send((function(argument), None))
                except Exception:
                    pipe.send((None, traceback.format_exc(-4)))

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._folder.cleanup()
        self._process = None

    def call(self, function, argument):
        """The result and None, or None and what went wrong."""
        if not self._process or self._calls >= 2 * CASES_PER_WORKER:
            self.stop()
            self._start()
        self._calls += 1
        self._pipe.send((function, argument))
        try:
            if self._pipe.poll(CASE_SECONDS):
                return self._pipe.recv()
            problem = f"The worker did not answer in {CASE_SECONDS} seconds."
        except EOFError:
            self._process.join()
            status = self._process.exitcode
            with open(f"{self._folder.name}/errors", errors="replace") as errors:
                ending = signal.Signals(-status).name if status < 0 else f"status {status}"
                problem = f"The worker crashed with {ending}.\n{''.join(errors.readlines()[:CRASH_LINES])}"
        self.stop()
        return None, problem

    def problem_of(self, case):
        problem, crash = self.call(problem_of, case)
        return problem or crash

    def failure(self, draw, seed):
        """None, or the report on this seed."""
        case, problem = self.call(draw, seed)
        if problem:
            return commented(problem)
        return (problem := self.problem_of(case)) and report(case, problem, self.problem_of)
