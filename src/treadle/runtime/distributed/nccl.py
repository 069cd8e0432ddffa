"""Sums among the ranks' CUDA devices through NCCL, which spares them the way through the host.

MPI passes NCCL's id around. NCCL must then match the host's result for one sum on every rank, or no rank uses it.
"""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle.backends.interface import Place
from treadle.ir.dtype import DType, dtypes
from treadle.ir.ops import Op
from treadle.ir.sharding import Collective
from treadle.runtime.distributed.world import World, ending_after_timeout
from treadle.support.buffers import Buffer
from treadle.support.settings import settings

if TYPE_CHECKING:
    from treadle.backends.cuda.device import CudaDevice

Result = TypeVar("Result")
CHECKED_ELEMENTS = 1 << 16


class _Elements:
    """A device's memory, as NCCL's package takes it."""

    def __init__(self, place: Place, count: int, dtype: DType) -> None:
        data = place[0].address + place[1], False
        self.__cuda_array_interface__ = {"shape": (count,), "typestr": dtype.numpy.str, "data": data, "version": 3}


class _Unfit(Exception):
    """NCCL cannot be used. All ranks raise this together."""


def _on_all(world: World, work: Callable[[], Result]) -> Result:
    """Does `work`, and raises on every rank if it failed on any."""
    result: Any = None
    problem = None
    try:
        with ending_after_timeout():
            result = work()
    except Exception as error:  # Whatever goes wrong in the library, the host's way is still open.
        problem = f"rank {world.rank} got {error!r}"
    if problems := [each for each in world.gathered(problem) if each]:
        raise _Unfit(problems[0])
    return result  # type: ignore[no-any-return]


class Nccl:
    def __init__(self, world: World, device: CudaDevice) -> None:
        self.device = device
        self._library = library = _on_all(world, lambda: importlib.import_module("nccl.core"))
        own_id = _on_all(world, lambda: library.get_unique_id() if world.rank == 0 else None)
        shared_id = world.gathered(own_id)[0]
        self._communicator = _on_all(
            world, lambda: device.in_context(lambda: library.Communicator.init(world.size, world.rank, shared_id))
        )
        self._check(world)

    def _check(self, world: World) -> None:
        device = self.device
        values = np.random.default_rng(world.rank).integers(-99, 99, CHECKED_ELEMENTS).astype(np.float32)
        collective = Collective("", Op.ADD, len(values), None, [(values.shape, dtypes.float32, device.name)])
        expected = np.empty_like(values)
        world.perform(collective, expected.view(np.uint8), values.view(np.uint8), settings().TIMEOUT)

        def compare() -> None:
            source, to = (device.adopt(Buffer.of(values, values.dtype).memory) for _ in range(2))
            self.perform(collective, (to, 0), (source, 0))
            if not np.array_equal(to.array(values.dtype, values.shape), expected):
                raise ArithmeticError("a sum differs from the host's")

        _on_all(world, compare)

    @staticmethod
    def takes(collective: Collective) -> bool:
        """Only whole sums: NCCL's maximum and minimum may lose a NaN, and it rounds a 16-bit sum at every step."""
        return collective.combine is Op.ADD and not collective.bounds and collective.dtype.itemsize >= 4

    def perform(self, collective: Collective, to: Place, source: Place) -> None:
        """Queues the sum on the device's stream, as a kernel is queued."""
        device, count = self.device, int(collective.size)
        if not count:
            return
        sent, received = (_Elements(each, count, collective.dtype) for each in (source, to))
        stream = int(device.stream)
        with device.lock:
            device.in_context(lambda: self._communicator.allreduce(sent, received, self._library.SUM, stream=stream))


def started(world: World, device: CudaDevice) -> Nccl | None:
    """Every rank calls this. It gives None, with a warning unless no rank has the package, if NCCL cannot be used."""
    if not any(world.gathered(importlib.util.find_spec("nccl") is not None)):
        return None
    try:
        return Nccl(world, device)
    except _Unfit as problem:
        if world.rank == 0:
            warnings.warn(f"NCCL is not used, so sums between GPUs go through the host: {problem}.", stacklevel=3)
        return None
