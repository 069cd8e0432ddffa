"""The viewer and profiler: one self-contained HTML page of what the compiler did, and where the time went."""

from treadle.viz.page import record

__all__ = ["record"]
