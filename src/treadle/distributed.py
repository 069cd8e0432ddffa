"""One script on several processes or machines, started by `mpiexec`."""

import os

from treadle.runtime.devices import backend_of, device_count, is_on_host
from treadle.runtime.world import joined
from treadle.support.settings import limit_threads, parse_device, settings, usable_cpus
from treadle.tensor import random
from treadle.tensor.device import Device

__all__ = ["init"]

rank = 0
"""This process's number, once `init` has been called."""
size = 1
"""How many ranks there are."""


def init(device: str | None = None) -> tuple[str, ...]:
    """Joins the job, and gives the devices of all ranks, for `shard`. Without `mpiexec` there is one rank.

    `device` is the kind to use, by default that of `Device.DEFAULT`. The ranks of one machine share its cores and take
    its GPUs in turn. All ranks get the random state of rank 0. It sets `rank`, this process's number, and `size`, the
    number of ranks.
    """
    global rank, size
    backend, world = backend_of(parse_device(device or Device.DEFAULT)), joined()
    if not world.devices:
        rank, size = world.rank, world.size
        world.agree(0, settings().TIMEOUT)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(usable_cpus()))
        neighbours = dict(world.neighbours((rank, cores)))
        limit_threads(max(usable_cpus() // sum(not cores.isdisjoint(other) for other in neighbours.values()), 1))
        number = 0 if is_on_host(backend) else list(neighbours).index(rank) % device_count(backend)
        random.set_state(*world.gathered(random.seed_and_draws.tolist())[0])
        world.devices = tuple(world.gathered(f"{parse_device(f'{backend}:{number}')}@{rank}"))
    return world.devices
