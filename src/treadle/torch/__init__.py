"""The back end of `torch.compile(model, backend="treadle")`. It needs the extra `torch`."""

import importlib.util

from treadle import MissingExtraError

if importlib.util.find_spec("torch") is None:
    raise MissingExtraError(
        'The PyTorch back end needs torch. In Treadle\'s source folder, run: pip install ".[torch]"'
    )

from treadle.torch.compiling import backend
from treadle.torch.errors import BadIndexError, FallbackWarning, UnsupportedError

__all__ = ["BadIndexError", "FallbackWarning", "UnsupportedError", "backend"]
