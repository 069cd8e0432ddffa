"""A profile as the data of a page. Each plan and kernel is a part of its own, unpacked only when it is opened."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.ir.index import high
from treadle.planner.plan import Call, Region, innermost
from treadle.runtime.devices import backend_of
from treadle.runtime.kernels import Request
from treadle.runtime.timing import own_values
from treadle.support.origins import Origin
from treadle.support.recorder import Profile, Story, Tally
from treadle.viz.folding import folds
from treadle.viz.kernels import KernelEntry
from treadle.viz.places import Json, Places
from treadle.viz.plans import PlanEntry
from treadle.viz.roofs import roofs

MOST_ASSEMBLED = 200
"""Assembly takes a second compilation, so only this many of the slowest kernels get it."""


class Document:
    """A site is one of a plan's innermost calls: a place where a kernel is launched, and what the timeline shows."""

    def __init__(self, profile: Profile, title: str, is_picture: bool) -> None:
        self.parts: dict[str, Json] = {}
        self._profile, self._places = profile, Places()
        self._kernels: dict[tuple[str, Request], KernelEntry] = {}
        self._plans: list[Json] = []
        self._sites: list[Json] = []
        self._firsts: dict[Tally, tuple[int, int]] = {}
        """The number of each plan, and of its first site."""
        for tally in profile.tallies.values():
            self._firsts[tally] = len(self._plans), len(self._sites)
            self._add_plan(tally, tally.plan.story, tally.plan.calls)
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
            **self._timeline(),
            **self._places.tables(),
        }

    def _add_plan(
        self, tally: Tally, story: Story, calls: Sequence[Call], parent: int | None = None, homes: Sequence[Region] = ()
    ) -> int:
        entry, number, first = PlanEntry(story, calls, self._places, homes), len(self._plans), len(self._sites)
        self._plans.append(summary := {"parent": parent, "place": self._places.number(Origin(tally.use.callers))})
        described = entry.calls()
        for at, (call, facts) in enumerate(zip(calls, described)):
            start = len(self._sites)
            if call.loop:
                body = story.bodies[story.tasks[at]]
                assert body is not None
                facts["trips"] = trips = high(call.loop.trips)
                facts["body"] = self._add_plan(tally, body, call.loop.calls, number, call.regions)
                self._plans[facts["body"]] |= {"trips": trips, "place": next(iter(facts["places"]), None)}
            else:
                for inner in innermost([call]):
                    self._add_site(tally, inner, facts, number, at)
            facts["sites"] = [start, len(self._sites)]
        summary |= {
            "calls": len(calls),
            "runs": tally.runs,
            "nanoseconds": sum(site["nanoseconds"] for site in self._sites[first:]),
            "scratchBytes": tally.plan.scratch_bytes if parent is None else None,
        }
        looks = [(each["kind"], *(site["kernel"] for site in self._sites[slice(*each["sites"])])) for each in described]
        self.parts[f"plan-{number}"] = {**entry.details(), "calls": described, "folds": folds(looks)}
        return number

    def _add_site(self, tally: Tally, call: Call, facts: Json, plan: int, at: int) -> None:
        key = (facts["kind"], Request.of(call, tally.settings))
        if key not in self._kernels:
            self._kernels[key] = KernelEntry(len(self._kernels), call.name, *key)
        kernel = self._kernels[key]
        place, before = len(self._sites) - self._firsts[tally][1], kernel.count
        for values, counts in tally.counts.items():
            kernel.add_work(call.kernel, own_values(call, dict(values)), int(counts[place]))
        nanoseconds = int(tally.nanoseconds[place]) if tally.runs else 0
        kernel.nanoseconds += nanoseconds
        self._sites.append({
            "kernel": kernel.number,
            "plan": plan,
            "call": at,
            "device": call.device,
            "count": kernel.count - before,
            "nanoseconds": nanoseconds,
            "places": facts["places"],
        })  # fmt: skip

    def _roofs(self) -> Json:
        """For each kind of device that ran something. A simulator's speed says nothing."""
        ran = [tally for tally in self._firsts if tally.runs]
        used = {backend_of(call.device): (call.device, t.settings) for t in ran for call in innermost(t.plan.calls)}
        return {
            backend: found
            for backend, (device, settings) in used.items()
            if backend != "SIM" and (found := roofs(device, settings.THREADS, settings.TARGET))
        }

    def _timeline(self) -> Json:
        """Laps are a flat list of (site, start within the run, nanoseconds)."""
        profile, runs = self._profile, []
        for tally, start, end, live_bytes, laps in profile.runs:
            plan, first = self._firsts[tally]
            own = (laps + np.array([first, -start, 0])).ravel().tolist()
            times = {"start": start - profile.start, "end": end - profile.start}
            runs.append({"plan": plan, "bytes": live_bytes, "laps": own, **times})
        compilations = [[time - profile.start for time in each[:2]] for each in profile.compilations]
        return {"runs": runs, "compilations": compilations}
