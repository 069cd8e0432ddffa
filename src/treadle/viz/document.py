"""A profile as the data of a page. Each plan and kernel is a part of its own, unpacked only when it is opened."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from treadle.ir.index import high
from treadle.planner.plan import Call, innermost
from treadle.runtime.devices import backend_of
from treadle.runtime.kernels import Request
from treadle.runtime.timing import own_values
from treadle.support.origins import Origin
from treadle.support.recorder import Profile, Run, Tally
from treadle.viz.folding import folds
from treadle.viz.kernels import KernelEntry
from treadle.viz.places import Json, Places
from treadle.viz.plans import PlanEntry
from treadle.viz.roofs import roofs
from treadle.viz.sizes import is_counted, iterations, size_class

MOST_ASSEMBLED = 200
"""Assembly takes a second compilation, so only this many of the slowest kernels get it."""


class _Outermost(NamedTuple):
    """A plan that is no loop's body."""

    number: int
    first_site: int
    tallies: list[Tally]
    """One for each use, with the busiest first."""


class Document:
    """The `parts` of a page. A site is one of a plan's innermost calls in one of the plan's uses.

    A plan's sites lie together, in the order of its calls, and for each call in the order of its uses.
    """

    def __init__(self, profile: Profile, title: str, is_picture: bool) -> None:
        self.parts: dict[str, Json] = {}
        self._profile, self._places = profile, Places()
        self._kernels: dict[tuple[str, Request], KernelEntry] = {}
        self._plans: list[Json] = []
        self._sites: list[Json] = []
        self._outermost: dict[int, _Outermost] = {}
        """By the `id` of the plan."""
        by_plan: dict[int, list[Tally]] = defaultdict(list)
        for tally in profile.tallies.values():
            by_plan[id(tally.plan)].append(tally)
        for tallies in by_plan.values():
            self._add_outermost(sorted(tallies, key=lambda tally: -np.sum(tally.nanoseconds)))
        for rank, kernel in enumerate(sorted(self._kernels.values(), key=lambda each: -each.nanoseconds)):
            self.parts[f"kernel-{kernel.number}"] = kernel.details(rank < MOST_ASSEMBLED and not is_picture)
        self.parts["index"] = {
            "title": title,
            "isPicture": is_picture,
            "kernels": [kernel.summary() for kernel in self._kernels.values()],
            "plans": self._plans,
            "sites": self._sites,
            "roofs": self._roofs(),
            "peakBytes": profile.peak_bytes,
            "compilations": self._compilations(),
            "runs": [self._run(run) for run in profile.runs],
            "end": max(profile.end - profile.start, 0),
            **self._places.tables(),
        }

    def _add_outermost(self, tallies: list[Tally]) -> None:
        plan = tallies[0].plan
        outermost = self._outermost[id(plan)] = _Outermost(len(self._plans), len(self._sites), tallies)
        entry = PlanEntry(plan.story, plan.calls, self._places, [tally.use for tally in tallies])
        uses = [{"place": self._places.number(Origin(each.use.callers)), "runs": each.runs} for each in tallies]
        sizes = size_class(entry.written, tallies)
        summary = {"parent": None, "uses": uses, "scratchBytes": plan.scratch_bytes, "sizes": sizes}
        self._add_plan(entry, outermost, summary)

    def _add_plan(self, entry: PlanEntry, outermost: _Outermost, summary: Json) -> int:
        """Adds `outermost` itself or one of the bodies in it, and gives the number that it gets."""
        number, first_site = len(self._plans), len(self._sites)
        self._plans.append(summary)
        described, signatures = entry.calls(), []
        for at, (call, facts) in enumerate(zip(entry.planned, described)):
            start = len(self._sites)
            if call.loop:
                facts["body"] = self._add_body(entry, at, facts, outermost, number)
            else:
                for inner in innermost([call]):
                    self._add_sites(entry, at, facts, outermost, number, inner)
            facts["sites"] = [start, len(self._sites)]
            signatures.append((facts["kind"], *(site["kernel"] for site in self._sites[start:])))
        sites = self._sites[first_site:]
        for use, totals in enumerate(summary["uses"]):
            totals["nanoseconds"] = sum(site["nanoseconds"] for site in sites[use :: len(outermost.tallies)])
        summary["calls"] = len(described)
        self.parts[f"plan-{number}"] = {**entry.details(), "calls": described, "folds": folds(signatures)}
        return number

    def _next_call(self, outermost: _Outermost) -> int:
        """The number, among the plan's innermost calls, of the one whose sites come next."""
        return (len(self._sites) - outermost.first_site) // len(outermost.tallies)

    def _add_body(self, entry: PlanEntry, at: int, facts: Json, outermost: _Outermost, parent: int) -> int:
        """Adds the body of call `at`. A body's runs are its iterations."""
        loop, uses = entry.planned[at].loop, []
        assert loop is not None
        for number, (tally, outer) in enumerate(zip(outermost.tallies, self._plans[parent]["uses"])):
            runs: int | None = 0
            if tally.runs:
                counts = np.sum([*tally.counts.values()], 0)
                runs = iterations(loop, outer["runs"], counts[self._next_call(outermost) :])
            place = next(iter(entry.places.in_use(facts["places"], number)), None)
            uses.append({"place": place, "entries": outer["runs"], "runs": runs})
        summary = {"parent": parent, "call": at, "uses": uses, "trips": high(loop.trips), "isCounted": is_counted(loop)}
        return self._add_plan(entry.body(at), outermost, summary)

    def _add_sites(self, entry: PlanEntry, at: int, facts: Json, outermost: _Outermost, plan: int, call: Call) -> None:
        """Adds a site for each use of `call`, which is call `at` of the plan or one of its steps."""
        tallies, number = outermost.tallies, self._next_call(outermost)
        settings = tallies[0].settings
        key = (facts["kind"], Request.of(call, settings))
        if key not in self._kernels:
            self._kernels[key] = KernelEntry(len(self._kernels), call.name, *key, settings)
        kernel = self._kernels[key]
        for use, tally in enumerate(tallies):
            before = kernel.count
            for values, counts in tally.counts.items():
                kernel.add_work(call.kernel, own_values(call, dict(values)), int(counts[number]))
            nanoseconds = int(tally.nanoseconds[number]) if tally.runs else 0
            kernel.add_site(entry, at, use, nanoseconds)
            self._sites.append({
                "kernel": kernel.number,
                "plan": plan,
                "call": at,
                "use": use,
                "device": call.device,
                "count": kernel.count - before,
                "nanoseconds": nanoseconds,
                "places": entry.places.in_use(facts["places"], use),
            })  # fmt: skip

    def _roofs(self) -> Json:
        """The roofs of each kind of device that ran something. A simulator's speed says nothing."""
        used = {}
        for outermost in self._outermost.values():
            busiest = outermost.tallies[0]
            if busiest.runs:
                for call in innermost(busiest.plan.calls):
                    used[backend_of(call.device)] = call.device, busiest.settings
        return {
            backend: found
            for backend, (device, settings) in used.items()
            if backend != "SIM" and (found := roofs(device, settings.THREADS, settings.TARGET))
        }

    def _run(self, run: Run) -> Json:
        """One run on the timeline. Its laps are a flat list of (site, start within the run, nanoseconds)."""
        number, first_site, tallies = self._outermost[id(run.tally.plan)]
        use = tallies.index(run.tally)
        calls, starts, nanoseconds = run.laps.T
        laps = np.column_stack([first_site + calls * len(tallies) + use, starts - run.start, nanoseconds])
        return {
            "plan": number,
            "use": use,
            "bytes": run.live_bytes,
            "laps": laps.ravel().tolist(),
            "start": run.start - self._profile.start,
            "end": run.end - self._profile.start,
        }

    def _compilations(self) -> list[Json]:
        """Each compilation, with the plan that it made if that has run."""
        plans = {each.tallies[0].plan.story.compilation: each.number for each in self._outermost.values()}
        return [
            {
                "start": each.start - self._profile.start,
                "end": each.end - self._profile.start,
                "reason": each.reason,
                "place": self._places.number(Origin(each.lines)),
                "plan": plans.get(each.start),
            }
            for each in self._profile.compilations
        ]
