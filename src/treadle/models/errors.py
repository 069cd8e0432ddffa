"""What can go wrong with a pretrained model."""

import contextlib
from collections.abc import Iterator

from treadle import ArgumentError, MissingExtraError, TreadleError


class ModelError(TreadleError, ValueError):
    """A model cannot be found, lacks a file, or needs something that is not implemented."""


class HubUnreachableError(ModelError, ConnectionError):
    """A model has to be downloaded, and the hub does not answer."""


class PromptTooLongError(ArgumentError):
    """A prompt has more tokens than the context holds."""


@contextlib.contextmanager
def models_extra() -> Iterator[None]:
    """Surrounds the import of a package that comes with the extra `models`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'pretrained models need {error.name}. In Treadle\'s source folder, run: pip install ".[models]"'
        ) from None
