"""The ranks of an MPI job: checking that they are in step, and their collectives. No wait is without a limit."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle.ir.dtype import DType
from treadle.ir.index import Index
from treadle.ir.ops import Op
from treadle.ir.sharding import Collective, Split
from treadle.support.errors import DistributedError
from treadle.support.memory import Array
from treadle.support.settings import settings

if TYPE_CHECKING:
    from treadle.runtime.distributed.nccl import Nccl

T = TypeVar("T")

EAGER_SECONDS = 0.05
"""A wait polls without sleeping for this long, since MPI moves data only while it is polled."""
NAP_SECONDS = 1e-3
LAST_WORDS_SECONDS = 0.3
"""Given to mpiexec to pass on what was printed, before an abort ends that too."""

_LEAVING = -1
"""The mark of a rank that has reached the end of its script. No hash is -1."""
_LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK")
"""Set by the launchers of MPICH and of Open MPI."""
_COMBINERS = {Op.ADD: np.add, Op.MUL: np.multiply, Op.MAX: np.maximum, Op.MIN: np.minimum}
_REMEDY = "Every rank must compute, read and save the same distributed tensors, in the same order."


def _has_peers() -> bool:
    """Whether MPICH's launcher started this process beside others. Open MPI's ends a job at any failure by itself."""
    return os.environ.get("PMI_SIZE", "1") != "1"


@atexit.register
def _end_unjoined() -> None:
    """A rank that fails before it joins would leave the others waiting. The launcher takes note only of a signal."""
    if _has_peers() and not _worlds and hasattr(sys, "last_value"):
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def ending_after_timeout() -> Iterator[None]:
    """For a wait that cannot be polled, and that keeps Python's other threads from running."""
    faulthandler.dump_traceback_later(settings().TIMEOUT, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class World:
    def __init__(self) -> None:
        try:
            import mpi4py
        except ImportError:
            raise DistributedError(
                'several processes need mpi4py. In Treadle\'s folder: pip install ".[mpi]"'
            ) from None
        mpi4py.rc.finalize = False  # Finalising waits for all ranks, so it is done only once all are leaving.
        with ending_after_timeout() if _has_peers() else contextlib.nullcontext():
            from mpi4py import MPI

        self._mpi: Any = MPI
        # Marks have a communicator of their own, so that they can never be taken for a tensor's data.
        self._data, self._control = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._data.rank, self._data.size
        self.devices: tuple[str, ...] = ()
        self.lock = threading.RLock()
        """Held for a whole run that communicates, since collectives are matched by their order alone."""
        self.local_rank: int | None = None
        self.nccl: Nccl | None = None
        self._failure: DistributedError | None = None
        self._unfinished: list[object] = []
        """Memory that MPI may still write to."""
        self._pid = os.getpid()
        if self.size > 1:
            sys.excepthook = functools.partial(self._abort, sys.excepthook)
        atexit.register(self._leave)

    def _abort(self, show: Callable[..., object], *exception: object) -> None:
        if os.getpid() != self._pid:
            show(*exception)
            return
        self.fail(f"rank {self.rank} failed.")  # MPI's abort may return, and the exit must then not look voluntary.
        try:
            # One write, so that the tracebacks of several ranks do not mix.
            with contextlib.redirect_stderr(io.StringIO()) as text:
                show(*exception)
            sys.stderr.write(f"treadle: rank {self.rank} failed, which ends the job.\n{text.getvalue()}")
            sys.stdout.flush()
            time.sleep(LAST_WORDS_SECONDS)
        finally:
            self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """A process that ends without finalising makes mpiexec end the others."""
        if os.getpid() != self._pid or self._mpi.Is_finalized() or self._failure:
            return
        if set(self._marks(_LEAVING, float("inf"))) == {_LEAVING}:
            self._mpi.Finalize()
        else:
            print(f"treadle: rank {self.rank} has exited while others still compute. {_REMEDY}", file=sys.stderr)
            time.sleep(LAST_WORDS_SECONDS)

    def fail(self, problem: str) -> DistributedError:
        """The error to raise. The ranks cannot find each other again, so all later collectives raise it too."""
        self._failure = self._failure or DistributedError(problem)
        return self._failure

    def _check_in_step(self) -> None:
        if self._failure:
            raise DistributedError(f"the ranks are out of step since an earlier error: {self._failure}")

    def _wait(self, start: Callable[[], Any], seconds: float, *memory: object) -> None:
        """Starts a non-blocking call, which uses `memory`, and polls it for at most `seconds`."""
        self._check_in_step()
        request, began = start(), time.monotonic()
        self._unfinished.append(memory)
        try:
            while not request.Test():
                if (waited := time.monotonic() - began) > seconds:
                    raise self.fail(f"rank {self.rank} waited {seconds:g} seconds for the others (TIMEOUT). {_REMEDY}")
                if waited > EAGER_SECONDS:
                    time.sleep(NAP_SECONDS)
                else:
                    os.sched_yield()
        except BaseException as error:  # The call cannot be taken back, and would be matched with the others' next.
            self.fail(f"a wait on rank {self.rank} ended with {error!r}.")
            raise
        self._unfinished.pop()

    def _marks(self, mark: int, seconds: float) -> list[int]:
        """Every rank's mark, which says what it is about to do."""
        own, marks = np.array([mark], np.int64), np.empty(self.size, np.int64)
        self._wait(lambda: self._control.Iallgather(own, marks), seconds, own, marks)
        return list(marks.tolist())

    def agree(self, mark: int, seconds: float) -> None:
        """Returns once every rank has come here, with the same hash of what it is about to do."""
        marks = self._marks(mark, seconds)
        if _LEAVING in marks:
            raise self.fail(f"rank {marks.index(_LEAVING)} has exited, and rank {self.rank} needs it. {_REMEDY}")
        if others := [rank for rank, other in enumerate(marks) if other != mark]:
            raise self.fail(f"ranks {self.rank} and {others[0]} are about to compute different things. {_REMEDY}")

    def gathered(self, value: T) -> list[T]:
        """Every rank's `value`. The ranks must have just agreed."""
        return list(self._control.allgather(value))

    def neighbours(self, value: T) -> list[T]:
        """The `value` of each rank on this machine."""
        machine = self._mpi.Get_processor_name()
        return [each for name, each in self.gathered((machine, value)) if name == machine]

    def _operation(self, combine: Op | None, dtype: DType) -> tuple[Any, Any]:
        """The datatype and the operation to give MPI.

        Its own maximum and minimum may lose a NaN, and it has no arithmetic on 16-bit floats, so NumPy does those.
        """
        mpi = self._mpi
        if combine in (Op.ADD, Op.MUL) and dtype.itemsize >= 4:
            return mpi.Datatype.fromcode(dtype.numpy.char), mpi.SUM if combine is Op.ADD else mpi.PROD
        as_bits = mpi.Datatype.fromcode(f"u{dtype.itemsize}")
        if combine is None:
            return as_bits, None

        def merge(first: Any, second: Any, _: object) -> None:
            into = np.frombuffer(second, dtype.numpy)
            with np.errstate(all="ignore"):
                _COMBINERS[combine](np.frombuffer(first, dtype.numpy), into, into)

        return as_bits, mpi.Op.Create(merge, commute=False)

    def extents(self, collective: Collective) -> tuple[Index, Index]:
        """The bytes of this rank's result and of its source."""
        size, bounds = collective.size, collective.bounds
        own = Split(0, bounds).sizes[self.rank] if bounds else size
        result, source = (own, size) if collective.combine else (size, own)
        return result * collective.dtype.itemsize, source * collective.dtype.itemsize

    def perform(self, collective: Collective, result: Array, source: Array, seconds: float) -> None:
        """`result` and `source` are bytes on the host."""
        self._check_in_step()
        element, operation = self._operation(collective.combine, collective.dtype)
        sent, data = [source, element], self._data
        _, bounds = collective.counts
        counts = [*map(int, Split(0, bounds).sizes)]
        if collective.combine is None:
            start = functools.partial(data.Iallgatherv, sent, [result, counts, bounds[:-1], element])
        elif counts:
            start = functools.partial(data.Ireduce_scatter, sent, [result, element], counts, operation)
        else:
            start = functools.partial(data.Iallreduce, sent, [result, element], operation)
        self._wait(start, seconds, result, source)
        # mpi4py has room for 32 operations of our own. One whose wait failed is kept, since MPI may still call it.
        if operation is not None and not operation.is_predefined:
            operation.Free()


_worlds: list[World] = []


def joined() -> World:
    if not _worlds:
        _worlds.append(World())
    return _worlds[0]


def own_rank() -> int:
    return _worlds[0].rank if _worlds else 0


def local_rank() -> int | None:
    """This process's number among the ranks of its machine. Until the ranks have met, only the launcher knows."""
    if _worlds and _worlds[0].local_rank is not None:
        return _worlds[0].local_rank
    return next((int(os.environ[name]) for name in _LOCAL_RANK_VARIABLES if name in os.environ), None)


def rank_devices() -> tuple[str, ...]:
    return _worlds[0].devices if _worlds else ()
