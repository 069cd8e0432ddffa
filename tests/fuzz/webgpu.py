"""Other fuzzers' cases in WGSL, on the device WEBGPU."""

import itertools
from typing import Any, NamedTuple

import treadle as td
from fuzz import chains, mixed, opts


class Case(NamedTuple):
    inner: Any

    def check(self):
        try:
            return self.inner.check()
        except td.DeviceError as error:
            if "silently stop" in str(error):
                return False
            raise

    def simpler(self):
        return map(Case, self.inner.simpler())

    def source(self):
        return self.inner.source()


def draw(seed):
    turn, own = seed % 4, seed // 4
    if turn < 2:
        return Case(opts.draw(2 * own + turn, "webgpu"))
    if turn == 2:
        return Case(chains.draw(own, "gpu")._replace(machine="webgpu"))
    # Emulated functions of float64 take many seconds to compile, and a group names its own devices.
    scripts = (mixed.draw(own + 10**6 * attempt) for attempt in itertools.count())
    script = next(each for each in scripts if not any(word in each.code() for word in ("CPU", "float64", "double")))
    return Case(script._replace(settings={**script.settings, "DEV": "WEBGPU"}))
