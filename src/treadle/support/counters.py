"""What Treadle has done so far, for tests and for the curious."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Running totals since the last `reset()`."""

    compiled: int = 0
    """Kernels built, as opposed to found in a cache."""
    planned: int = 0
    """Graphs planned, as opposed to found in a cache."""
    transfers: int = 0
    """Copies between devices."""
    peak_bytes: int = 0
    """The most tensor memory that was live at once, temporaries included."""
    live_bytes: int = 0
    """The tensor memory that is live now."""

    def reset(self) -> None:
        """Starts `compiled`, `planned` and `transfers` again from 0, and `peak_bytes` from `live_bytes`."""
        self.compiled = self.planned = self.transfers = 0
        self.peak_bytes = self.live_bytes


counters = Counters()
