"""What can go wrong with an ONNX model, besides a damaged file and a bad input."""

from treadle import TreadleError


class UnsupportedError(TreadleError, NotImplementedError):
    """A model needs an operator, an attribute or a type that Treadle lacks."""
