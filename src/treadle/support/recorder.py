"""What the passes and the runtime report to under VIZ. When that is off, each report is one test of an attribute.

The recorder keeps what it is given without looking inside. `treadle.viz` makes a page of it afterwards.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from treadle.support.origins import Attribution, Line, Origin, users_lines, users_method
from treadle.support.platform import now

DEFAULT_PAGE = "treadle-viz.html"
MOST_LAPS = 100_000
"""The timeline ends after this many calls. Totals go on."""


class HasOrigin(Protocol):
    @property
    def origin(self) -> Origin | None: ...


Made = TypeVar("Made", bound=HasOrigin)


class Pass(NamedTuple):
    name: str
    outputs: Sequence[Any]
    """The graph after the pass."""
    rules: Counter[Callable[..., Any]]
    nanoseconds: int


@dataclass(eq=False)
class Story:
    """How one plan, or one loop's body, came to be."""

    compilation: int | None
    """The start time of the compilation that the plan is part of."""
    passes: list[Pass] = field(default_factory=list)
    rules: Counter[Callable[..., Any]] = field(default_factory=Counter)
    """The rules that have fired since the last pass ended."""
    clock: int = field(default_factory=now)
    emitter: Any = None
    tasks: Sequence[Any] = ()
    """One for each of the plan's calls."""
    bodies: dict[Any, Story | None] = field(default_factory=dict)
    """The story of the body of each task that is a loop."""


class Use(NamedTuple):
    """One place in the program that runs a plan, which others may share."""

    attribution: Attribution | None
    """None if the plan was made for this use alone."""
    callers: tuple[Line, ...]

    def origin(self, planned: Origin | None) -> Origin:
        """What the origin of one of the plan's nodes stands for here."""
        if planned and self.attribution:
            return self.attribution.origin(planned, self.callers)
        return planned or Origin()


@dataclass(eq=False)
class Tally:
    """One use of a plan, and the sums over all its runs for each of the plan's innermost calls."""

    plan: Any
    settings: Any
    use: Use
    runs: int = 0
    nanoseconds: Any = 0
    counts: dict[tuple[tuple[Any, int], ...], Any] = field(default_factory=dict)
    """How often each call ran, for each set of values of the variables, which decide how much work a call is."""


class Run(NamedTuple):
    """One run of a plan, on the timeline."""

    tally: Tally
    start: int
    end: int
    live_bytes: int
    """The tensor memory that was live, with the run's temporaries."""
    laps: Any
    """An array whose rows are (call, start, nanoseconds)."""


class Compilation(NamedTuple):
    start: int
    end: int
    reason: str
    """A clause, such as "jitted step is traced, because argument 'rate' changed from 0.1 to 0.2"."""
    lines: tuple[Line, ...]
    """The user's lines that asked for the compilation."""


@dataclass(eq=False)
class Profile:
    """All that one page shows."""

    start: int = field(default_factory=now)
    end: int = 0
    """When the last run ended."""
    tallies: dict[tuple[int, Use], Tally] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    room: int = MOST_LAPS
    """How many more calls the timeline takes."""
    peak_bytes: int = 0
    lock: Any = field(default_factory=threading.RLock)

    def tally(self, plan: Any, settings: Any, use: Use) -> Tally:
        key = id(plan), use
        return self.tallies.get(key) or self.tallies.setdefault(key, Tally(plan, settings, use))


class _Planning(threading.local):
    """What one thread is in the middle of."""

    story: Story | None = None
    blamed: Origin | None = None
    """The origin that new nodes get, while a pass works on a node."""
    reason = ""
    compilation: int | None = None


class Recorder:
    __slots__ = ("_planning", "_profile", "askers", "load_viewer")
    load_viewer: Callable[[], Any]
    """Gives the module that draws pages. That is built on the layers above this one, so the package sets this."""

    def __init__(self) -> None:
        self.askers = 0
        """How many settings in force want nodes to note their origins: VIZ, CHECK_NANS, and DEBUG from 2."""
        self._profile: Profile | None = None
        self._planning = _Planning()

    @property
    def story(self) -> Story | None:
        """The story of the plan that this thread is making."""
        return self._planning.story

    @property
    def profile(self) -> Profile:
        """The profile that `recording` has given, or else one for the whole process, whose page is written at exit."""
        if self._profile is None:
            self._profile = profile = Profile()
            path = os.path.abspath(DEFAULT_PAGE)
            atexit.register(lambda: self.load_viewer().write_at_exit(profile, path))
        return self._profile

    @contextmanager
    def recording(self, profile: Profile) -> Iterator[None]:
        before, self._profile = self._profile, profile
        try:
            yield
        finally:
            self._profile = before

    # Origins.

    def origin(self) -> Origin | None:
        """The origin for a node that is being made."""
        if not self.askers:
            return None
        if self._planning.blamed:
            return self._planning.blamed.copy()
        return Origin() if self.story else Origin(users_lines(), users_method())

    def attributed(self, nodes: Iterable[Made], is_gradient: bool = False) -> Iterable[Made]:
        """Goes through `nodes`. While a loop is at one of them, the nodes that it makes get that one's lines."""
        return self._blaming(nodes, is_gradient) if self.askers else nodes

    def _blaming(self, nodes: Iterable[Made], is_gradient: bool) -> Iterator[Made]:
        before = self._planning.blamed
        try:
            for node in nodes:
                own = node.origin
                self._planning.blamed = own.copy(is_gradient) if own else before
                yield node
        finally:
            self._planning.blamed = before

    # Passes.

    @contextmanager
    def telling(self, is_wanted: object) -> Iterator[Story | None]:
        """Passes inside the block report to a new story, if one `is_wanted`."""
        before = self.story
        askers = 1 if is_wanted else 0
        self._planning.story = Story(self._planning.compilation) if is_wanted else None
        self.askers += askers
        try:
            yield self.story
        finally:
            self.askers -= askers
            self._planning.story = before

    def passed(self, name: str, outputs: list[Made]) -> list[Made]:
        """Notes that a pass has ended with the graph of `outputs`, and gives them back."""
        if story := self.story:
            story.passes.append(Pass(name, outputs, story.rules, now() - story.clock))
            story.rules, story.clock = Counter(), now()
        return outputs

    def fired(self, rule: Callable[..., Any]) -> None:
        if self.story:
            self.story.rules[rule] += 1

    @contextmanager
    def because(self, reason: str) -> Iterator[None]:
        """Gives the compilations inside the block their reason, unless a block around it has."""
        before = self._planning.reason
        self._planning.reason = before or reason
        try:
            yield
        finally:
            self._planning.reason = before

    @contextmanager
    def compiling(self, is_wanted: object) -> Iterator[None]:
        """Times the block as one compilation, which goes on the timeline if that `is_wanted`."""
        profile = self.profile if is_wanted else None
        start = now()
        before, self._planning.compilation = self._planning.compilation, start
        try:
            yield
        finally:
            self._planning.compilation = before
        if profile:
            reason = self._planning.reason or "this graph has not been computed before"
            profile.compilations.append(Compilation(start, now(), reason, users_lines()))


recorder = Recorder()
