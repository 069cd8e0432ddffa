"""One script on several processes or machines, started by `mpiexec`."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from treadle.ir import sharding
from treadle.runtime.devices import backend_for, backend_of, default_device, has_cuda, own_device
from treadle.runtime.distributed import nccl
from treadle.runtime.distributed.world import World, joined
from treadle.support.cpus import usable_cpus
from treadle.support.errors import DeviceError, DistributedError
from treadle.support.platform import allowed_cores
from treadle.support.settings import limit_threads, parse_device, settings
from treadle.tensor.device import Device
from treadle.tensor.methods import random
from treadle.tensor.tensor import Tensor

if TYPE_CHECKING:
    from treadle.backends.cuda.device import CudaDevice

__all__ = ["init", "is_distributed", "run_once"]

rank = 0
"""This process's number, once `init` has been called."""
size = 1
"""How many ranks there are."""


def _share_machine(world: World) -> None:
    """Divides the cores among the ranks that may run on them, and numbers the ranks of this machine."""
    cores = allowed_cores()
    neighbours = dict(world.neighbours((world.rank, cores)))
    sharers = [other for other in neighbours.values() if not cores.isdisjoint(other)]
    limit_threads(max(usable_cpus() // len(sharers), 1))
    if world.size > 1:
        world.local_rank = list(neighbours).index(world.rank)
        default_device.cache_clear()  # The default GPU depends on the local rank.


def _open_devices(named: str | None, world: World) -> list[str]:
    """Opens this rank's device, and gives every rank's. If one fails, all raise: none falls back to the CPU alone."""
    has_gpus = any(world.gathered(not named and has_cuda()))
    if not named:
        named = "CUDA" if has_gpus else "CPU"
    backend = backend_of(named)
    own, problem = backend, None
    try:
        own = own_device(backend)
        backend_for(own)
    except (DeviceError, MemoryError) as error:
        problem = f"rank {world.rank} cannot use {own}: {error}"
    if problems := [each for each in world.gathered(problem) if each]:
        raise DeviceError(f'{problems[0]} To run on the CPU, set DEV=CPU or call init("CPU").')
    return world.gathered(own)


def init(device: str | None = None) -> tuple[str, ...]:
    """Joins the job, and gives the devices of all ranks, for `shard`. Without `mpiexec` there is one rank.

    `device` is the kind to use, by default that of `Device.DEFAULT`. The ranks of one machine share its cores and take
    its GPUs in turn. If a rank cannot use its GPU, all raise `DeviceError`. All ranks get the random state of rank 0.
    It sets `rank`, this process's number, and `size`, the number of ranks.
    """
    global rank, size
    named = parse_device(device) if device else settings().DEV
    world = joined()
    if world.devices:
        return world.devices
    rank, size = world.rank, world.size
    world.agree(0, settings().TIMEOUT)
    _share_machine(world)
    if size == 1 and not named:
        named = Device.DEFAULT
    devices = _open_devices(named, world)
    random_states = world.gathered(random.seed_and_draws.tolist())
    random.set_state(*random_states[0])
    if size > 1 and backend_of(devices[rank]) == "CUDA":
        world.nccl = nccl.started(world, cast("CudaDevice", backend_for(devices[rank])))
    world.devices = tuple(f"{own}@{number}" for number, own in enumerate(devices))
    return world.devices


def is_distributed(tensor: Tensor) -> bool:
    """Whether `tensor` lies on the devices that `init` gave, so that all ranks must compute and read it together."""
    return sharding.is_distributed(str(tensor.device))


def run_once(work: Callable[[], object], tag: int = 0) -> None:
    """Every rank calls this with the same `tag`. Rank 0 alone calls `work`, and all return once that has ended.

    If `work` raises, so does every rank: an `OSError` as it is, and any other error as a `DistributedError`.
    """
    world, seconds, mark = joined(), settings().TIMEOUT, hash(operator.index(tag))
    world.agree(mark, seconds)
    failure: Exception | None = None
    if world.rank == 0:
        try:
            work()
        except OSError as error:
            failure = error
        except Exception as error:  # An arbitrary error may not survive being pickled for the other ranks.
            failure = DistributedError(f"rank 0 failed with {error!r}.")
            failure.__cause__ = error
    world.agree(mark, seconds)
    # Every rank raises, so that they stay in step if the program handles the error.
    if sent := world.gathered(failure)[0]:
        raise failure or sent
