"""Internal: OpenAI's HTTP API for a language model, which `treadle serve` runs. It needs the extra `serve`."""

import importlib.util

from treadle import MissingExtraError

for _package in ("starlette", "uvicorn"):
    if importlib.util.find_spec(_package) is None:
        raise MissingExtraError(
            f'serving a model needs {_package}. In Treadle\'s source folder, run: pip install ".[serve]"'
        )
