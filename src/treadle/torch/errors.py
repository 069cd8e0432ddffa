"""What the back end raises and warns of."""

from treadle import OutOfRangeError, TreadleError


class UnsupportedError(TreadleError, NotImplementedError):
    """A graph needs an operator, a dtype or a layout that Treadle lacks, and `fallback` is off."""


class BadIndexError(OutOfRangeError, RuntimeError):
    """An index is out of range. PyTorch raises `IndexError` for some operators and `RuntimeError` for others."""


class FallbackWarning(UserWarning):
    """Part of a graph runs in PyTorch."""
