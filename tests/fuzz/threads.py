"""Python threads that share tensors get what docs/guarantees.md promises, however they interleave.

A seed fixes what each thread does, but not when, so a failure may need several runs to show again.
"""

import contextvars
import faulthandler
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fuzz.shrinking import call_of, without_each
from fuzz.thread_scenes import SCENES, SHARDED
from treadle import Context

HANG_SECONDS = 120
"""After this, the process prints where each thread stands, and exits."""
SWITCH_SECONDS = (1e-6, 1e-5, 1e-4)


class Case(NamedTuple):
    seed: int
    scenes: tuple[str, ...]
    device: str | tuple[str, ...]
    size: int
    threads: int
    steps: int

    def _act(self, thread, scenes, start):
        """Takes steps from a random part of the actions, so that in some cases the same few meet again and again."""
        draw = random.Random(f"{self.seed} {thread}")
        actions = [action for scene in scenes for action in scene.actions()]
        favourites = draw.choices(actions, k=draw.choice([2, 4, 30]))
        with Context(THREADS=draw.choice([1, 2, 2, 3])):
            start.wait()
            for _ in range(self.steps):
                draw.choice(favourites)(draw)

    def _run(self):
        draw, start = random.Random(self.seed), threading.Barrier(self.threads)
        scenes = [SCENES[name](draw, self.device, self.size) for name in self.scenes]
        sys.setswitchinterval(draw.choice(SWITCH_SECONDS))
        with ThreadPoolExecutor(self.threads) as executor:
            # A copy of the context gives each thread the worker's settings.
            futures = [
                executor.submit(contextvars.copy_context().run, self._act, thread, scenes, start)
                for thread in range(self.threads)
            ]
        for future in futures:
            future.result()
        for scene in scenes:
            scene.finish()

    def check(self):
        interval = sys.getswitchinterval()
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            self._run()
        finally:
            faulthandler.cancel_dump_traceback_later()
            sys.setswitchinterval(interval)

    def simpler(self):
        if len(self.scenes) > 1:
            yield from (self._replace(scenes=scenes) for scenes in without_each(self.scenes))
        if self.threads > 1:
            yield self._replace(threads=self.threads - 1)
        if self.device != "CPU":
            yield self._replace(device="CPU")

    source = call_of


def draw(seed):
    """Consecutive seeds go through all the scenes."""
    choose, names = random.Random(seed), list(SCENES)
    scenes = dict.fromkeys([names[seed % len(names)], *choose.sample(names, choose.choice([0, 0, 1, 2]))])
    device = choose.choice(["CPU"] * 6 + ["SIM", "REF", SHARDED, SHARDED])
    # The largest size has threaded kernels, which run long enough for other threads to do much meanwhile.
    size = choose.choice([16, 1024, 1 << 17]) if device in ("CPU", SHARDED) else 16
    return Case(seed, tuple(scenes), device, size, choose.randint(2, 6), 15 if device == "SIM" else 40)
