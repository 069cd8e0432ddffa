"""Internal: ending a stream of text before a stop string."""

from collections.abc import Iterable

from treadle import ArgumentError


class StopStrings:
    """Passes text on, and holds back an ending that may be the start of a stop string."""

    def __init__(self, stop: str | Iterable[str] | None) -> None:
        if stop is None:
            stop = []
        elif isinstance(stop, str) or not isinstance(stop, Iterable):
            stop = [stop]
        self.strings = list(stop)
        for string in self.strings:
            if not isinstance(string, str) or not string:
                raise ArgumentError(f"stop must be a list of strings that are not empty, got {string!r:.60}.")
        self.held = ""
        """The text that has come and has not been passed on."""
        self.found = False

    def add(self, piece: str) -> str:
        """The text that is safe to show, now that `piece` has come."""
        text = self.held + piece
        if starts := [text.index(string) for string in self.strings if string in text]:
            self.held, self.found = "", True
            return text[: min(starts)]
        safe = 0
        while safe < len(text) and not any(string.startswith(text[safe:]) for string in self.strings):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
