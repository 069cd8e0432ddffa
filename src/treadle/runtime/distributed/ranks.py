"""Running on several ranks: collectives for the reference evaluator, and the same opts on all."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from treadle.ir.opt import Opt
from treadle.ir.shape import actual_shape
from treadle.ir.sharding import Collective
from treadle.kernel.ir.text import kernel_text
from treadle.planner.plan import Call, Plan, innermost
from treadle.runtime.distributed.world import joined
from treadle.runtime.kernels import Request
from treadle.support.memory import Array
from treadle.support.settings import Settings


def collective_on_arrays(seconds: float, collective: Collective, source: Array) -> Array:
    """A collective across ranks, for the reference evaluator."""
    given, result = np.ascontiguousarray(source), np.zeros(actual_shape(collective.types[0][0]), source.dtype)
    joined().perform(collective, result.reshape(-1).view(np.uint8), given.reshape(-1).view(np.uint8), seconds)
    return result


def with_opts_of_rank_0(plan: Plan, settings: Settings) -> Plan:
    """Searches differ by chance, and replicas stay equal only if they are computed alike. So only rank 0 searches."""
    world = joined()
    own: dict[str, tuple[Opt, ...] | None] = {}
    if world.rank == 0:
        kernels = (call for call in innermost(plan.calls) if not call.crosses_ranks)
        own = {kernel_text(call.kernel): Request.of(call, settings).opts for call in kernels}
    world.agree(0, settings.TIMEOUT)
    chosen = world.gathered(own)[0]

    def with_opts(call: Call) -> Call:
        if call.loop:
            return replace(call, loop=call.loop._replace(calls=tuple(map(with_opts, call.loop.calls))))
        return replace(call, opts=chosen.get(kernel_text(call.kernel))) if call.opts is None else call

    return replace(plan, calls=tuple(map(with_opts, plan.calls)))
