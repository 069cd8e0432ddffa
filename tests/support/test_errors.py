"""Errors can be caught as PyTorch's are."""

import pytest
import torch

from treadle.support import errors


@pytest.mark.parametrize(
    ("ours", "fault"),
    [
        (errors.ShapeError, lambda: torch.ones(2) + torch.ones(3)),
        (errors.DTypeError, lambda: torch.ones(2, dtype=torch.int32).mean()),
        (errors.DTypeError, lambda: torch.ones(2, dtype="float8")),
        (errors.DeviceError, lambda: torch.device("nowhere")),
        (errors.ArgumentError, lambda: torch.arange(0, 4, 0)),
        (errors.OutOfRangeError, lambda: torch.ones(2)[2]),
        (errors.OutOfRangeError, lambda: torch.ones(2).sum(1)),
        (errors.WriteError, lambda: torch.ones(1).expand(3).add_(1)),
    ],
)
def test_each_error_subclasses_what_pytorch_raises(ours, fault):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as raised:
        fault()
    assert issubclass(ours, raised.type) and issubclass(ours, errors.TreadleError)


def test_a_failed_verification_is_not_blamed_on_the_user():
    errors.verify(True, "unused")
    with pytest.raises(errors.VerificationError, match="broken") as raised:
        errors.verify([], "broken")
    assert not isinstance(raised.value, errors.TreadleError)
