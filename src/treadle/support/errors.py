"""Treadle's errors. Each subclasses the built-in error that PyTorch raises for the same fault."""


class TreadleError(Exception):
    """A fault in what Treadle was asked to do. The message names the cause."""


class ShapeError(TreadleError, RuntimeError, ValueError):
    """Shapes do not fit the operation."""


class DTypeError(TreadleError, RuntimeError, TypeError):
    """A dtype is unknown or does not fit the operation."""


class DeviceError(TreadleError, RuntimeError, ValueError):
    """A device is unknown, or operands are on different devices."""


class ArgumentError(TreadleError, RuntimeError, ValueError):
    """An argument has a value that the operation does not accept."""


class OutOfRangeError(TreadleError, IndexError):
    """An index or an axis is out of range."""


class WriteError(TreadleError, RuntimeError):
    """A tensor cannot be written."""


class SettingError(TreadleError, ValueError):
    """A setting is unknown or has a bad value."""


class TraceError(TreadleError, RuntimeError):
    """A traced function did something that cannot be replayed."""


class GradientError(TreadleError, RuntimeError):
    """A gradient cannot be taken."""


class LinAlgError(TreadleError, RuntimeError):
    """A matrix is singular, or is not positive definite."""


class NanError(TreadleError, FloatingPointError):
    """Under `CHECK_NANS`, an operation made a NaN that reached a result."""


class KernelOptError(TreadleError, RuntimeError):
    """An opt cannot be applied to a kernel."""


class KernelError(TreadleError, RuntimeError, ValueError):
    """A custom kernel cannot be right as it is written."""


class FileFormatError(TreadleError, RuntimeError, ValueError):
    """A file is damaged or is not of the expected kind."""


class MissingExtraError(TreadleError, ImportError):
    """An optional package is not installed."""


class DistributedError(TreadleError, RuntimeError):
    """The ranks of a job are out of step, or one has gone."""


class VerificationError(AssertionError):
    """A form broke one of its invariants. This is a fault in Treadle, not in the user's program."""


def verify(condition: object, message: str) -> None:
    if not condition:
        raise VerificationError(message)


def index_out_of_range(index: object, size: object) -> OutOfRangeError:
    return OutOfRangeError(f"index {index} is out of range for an axis of size {size}.")
