"""Internal: choosing a kernel's opts by timing candidates, which is what BEAM turns on."""

from __future__ import annotations

import sys
import threading

from treadle.ir.opt import Opt
from treadle.kernel.ir.stages import Kernel
from treadle.runtime.search import saved
from treadle.runtime.search.beam import Search
from treadle.runtime.search.bench import bench_for
from treadle.runtime.search.scratch import Scratch
from treadle.runtime.terminal import progress_bar
from treadle.support.caching import made_once
from treadle.support.settings import Settings
from treadle.targets.target import Target

_timing = threading.RLock()
"""Searches take turns, since two at once would spoil each other's times."""


@made_once(4096)
def searched(kernel: Kernel, target: Target, chosen: Settings) -> tuple[Opt, ...] | None:
    """The fastest opts that are known for `kernel`, or None if it cannot be timed here."""
    earlier = saved.read(kernel, target)
    if earlier and earlier.width >= chosen.BEAM and earlier.budget >= chosen.BEAM_SECONDS:
        return earlier.opts
    bench, scratch = bench_for(target), Scratch.of(kernel)
    if bench is None or scratch is None:
        return earlier.opts if earlier else None
    with _timing, progress_bar(f"Tuning {kernel.name}") as show:
        search = Search(kernel, target, bench, scratch, chosen.BEAM, chosen.BEAM_SECONDS)
        try:
            search.explore([earlier.opts] if earlier else [], show)
        except KeyboardInterrupt:
            if search.trials:
                saved.write(kernel, target, search.conclude())
            raise
        result = search.conclude()
    saved.write(kernel, target, result)
    if chosen.DEBUG >= 1:
        print(
            f"treadle: timed {len(search.trials)} schedules of {kernel.name}: "
            f"{result.default_seconds * 1e6:.1f} us -> {result.seconds * 1e6:.1f} us",
            file=sys.stderr,
        )
    return result.opts
