"""A profile as the data of a page. Each plan and kernel is a part of its own, unpacked only when it is opened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from treadle.ir.index import high
from treadle.planner.plan import Call, innermost
from treadle.runtime.devices import backend_of
from treadle.runtime.kernels import Request
from treadle.runtime.timing import own_values
from treadle.support.origins import Origin
from treadle.support.recorder import Profile, Tally
from treadle.viz.folding import folds
from treadle.viz.kernels import KernelEntry
from treadle.viz.places import Json, Places
from treadle.viz.plans import PlanEntry
from treadle.viz.roofs import roofs
from treadle.viz.sizes import is_counted, iterations, size_class

MOST_ASSEMBLED = 200
"""Assembly takes a second compilation, so only this many of the slowest kernels get it."""


class Document:
    """A site is one of a plan's innermost calls, in one of the plan's uses. It is what the timeline shows.

    A plan's sites lie together, in the order of its calls, and for each call in the order of its uses.
    """

    def __init__(self, profile: Profile, title: str, is_picture: bool) -> None:
        self.parts: dict[str, Json] = {}
        self._profile, self._places = profile, Places()
        self._kernels: dict[tuple[str, Request], KernelEntry] = {}
        self._plans: list[Json] = []
        self._sites: list[Json] = []
        self._tallies: dict[int, list[Tally]] = defaultdict(list)
        """Those of each plan, with the busiest use first."""
        self._firsts: dict[int, tuple[int, int]] = {}
        """The number of each plan, and of its first site."""
        for tally in profile.tallies.values():
            self._tallies[id(tally.plan)].append(tally)
        for tallies in self._tallies.values():
            tallies.sort(key=lambda tally: -np.sum(tally.nanoseconds))
            self._add_outermost(tallies)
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
            **self._timeline(),
            **self._places.tables(),
        }

    def _add_outermost(self, tallies: Sequence[Tally]) -> None:
        plan = tallies[0].plan
        self._firsts[id(plan)] = len(self._plans), len(self._sites)
        entry = PlanEntry(plan.story, plan.calls, self._places, [tally.use for tally in tallies])
        uses = [{"place": self._places.number(Origin(each.use.callers)), "runs": each.runs} for each in tallies]
        sizes = size_class(entry.written, tallies)
        self._add_plan(
            entry, tallies, {"parent": None, "uses": uses, "scratchBytes": plan.scratch_bytes, "sizes": sizes}
        )

    def _add_plan(self, entry: PlanEntry, tallies: Sequence[Tally], summary: Json) -> int:
        number, first = len(self._plans), len(self._sites)
        self._plans.append(summary)
        described = entry.calls()
        for at, (call, facts) in enumerate(zip(entry.planned, described)):
            start = len(self._sites)
            if call.loop:
                facts["body"] = self._add_body(entry, at, facts, tallies, number)
            else:
                for inner in innermost([call]):
                    self._add_sites(entry, at, facts, tallies, number, inner)
            facts["sites"] = [start, len(self._sites)]
        for place, use in enumerate(summary["uses"]):
            use["nanoseconds"] = sum(site["nanoseconds"] for site in self._sites[first + place :: len(tallies)])
        summary["calls"] = len(described)
        looks = [(each["kind"], *(site["kernel"] for site in self._sites[slice(*each["sites"])])) for each in described]
        self.parts[f"plan-{number}"] = {**entry.details(), "calls": described, "folds": folds(looks)}
        return number

    def _next_call(self, tallies: Sequence[Tally]) -> int:
        """The place among the plan's innermost calls of the one whose sites come next."""
        return (len(self._sites) - self._firsts[id(tallies[0].plan)][1]) // len(tallies)

    def _add_body(self, entry: PlanEntry, at: int, facts: Json, tallies: Sequence[Tally], parent: int) -> int:
        """A body's runs are its iterations."""
        loop, uses = entry.planned[at].loop, []
        assert loop is not None
        for number, (tally, outer) in enumerate(zip(tallies, self._plans[parent]["uses"])):
            runs: int | None = 0
            if tally.runs:
                runs = iterations(loop, outer["runs"], np.sum([*tally.counts.values()], 0)[self._next_call(tallies) :])
            place = next(iter(entry.places.in_use(facts["places"], number)), None)
            uses.append({"place": place, "entries": outer["runs"], "runs": runs})
        summary = {"parent": parent, "call": at, "uses": uses, "trips": high(loop.trips), "isCounted": is_counted(loop)}
        return self._add_plan(entry.body(at), tallies, summary)

    def _add_sites(
        self, entry: PlanEntry, at: int, facts: Json, tallies: Sequence[Tally], plan: int, call: Call
    ) -> None:
        settings, place = tallies[0].settings, self._next_call(tallies)
        key = (facts["kind"], Request.of(call, settings))
        if key not in self._kernels:
            self._kernels[key] = KernelEntry(len(self._kernels), call.name, *key, settings)
        kernel = self._kernels[key]
        for use, tally in enumerate(tallies):
            before = kernel.count
            for values, counts in tally.counts.items():
                kernel.add_work(call.kernel, own_values(call, dict(values)), int(counts[place]))
            nanoseconds = int(tally.nanoseconds[place]) if tally.runs else 0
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
        """For each kind of device that ran something. A simulator's speed says nothing."""
        ran = [tallies[0] for tallies in self._tallies.values() if tallies[0].runs]
        used = {backend_of(call.device): (call.device, t.settings) for t in ran for call in innermost(t.plan.calls)}
        return {
            backend: found
            for backend, (device, settings) in used.items()
            if backend != "SIM" and (found := roofs(device, settings.THREADS, settings.TARGET))
        }

    def _timeline(self) -> Json:
        """Laps are a flat list of (site, start within the run, nanoseconds)."""
        profile, runs = self._profile, []
        uses = {tally: use for tallies in self._tallies.values() for use, tally in enumerate(tallies)}
        for tally, start, end, live_bytes, laps in profile.runs:
            (plan, first), count = self._firsts[id(tally.plan)], len(self._tallies[id(tally.plan)])
            own = (laps * np.array([count, 1, 1]) + np.array([first + uses[tally], -start, 0])).ravel().tolist()
            times = {"start": start - profile.start, "end": end - profile.start}
            runs.append({"plan": plan, "use": uses[tally], "bytes": live_bytes, "laps": own, **times})
        return {"runs": runs, "end": max(profile.end - profile.start, 0)}

    def _compilations(self) -> list[Json]:
        """Each has the plan that it made, if that has run."""
        stories = [(tallies[0].plan.story, self._firsts[key][0]) for key, tallies in self._tallies.items()]
        plans = {story.compilation: number for story, number in stories}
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
