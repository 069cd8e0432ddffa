"""Internal: finding and fetching the files of a repository on the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from treadle.models.errors import HubUnreachableError, ModelError, models_extra

HUB_NAME = re.compile(r"(?!.*--)\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
HUB_PATIENCE = 30
"""Seconds to wait for the hub's first answer."""


def require_hub_name(source: str | os.PathLike[str]) -> None:
    """Raises unless `source`, which is known not to be a folder, could name a repository."""
    if not (isinstance(source, str) and HUB_NAME.fullmatch(source)):
        raise ModelError(f"{os.fspath(source)!r} is neither a folder nor a hub name such as 'openai-community/gpt2'.")


def cached_folder(name: str) -> Path | None:
    """The folder of the repository's latest cached commit, if there is one.

    This reads the cache's documented layout, because the hub's own lookup imports its whole HTTP client.
    """
    with models_extra():
        from huggingface_hub.constants import HF_HUB_CACHE
    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    if not os.path.isfile(main := repository / "refs" / "main"):
        return None
    return repository / "snapshots" / main.read_text("ascii", errors="replace")


def list_files(name: str) -> set[str]:
    """Call this before `download`: with no network it fails at once, where a download retries for half a minute."""
    from huggingface_hub import model_info

    with _hub_errors(name):
        return {file.rfilename for file in model_info(name, timeout=HUB_PATIENCE).siblings or ()}


def download(name: str, file: str, folder: Path | None = None) -> Path:
    """Fetches `file`, from the commit that names `folder` or else the latest. Returns that commit's folder."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(name):
        path = Path(hf_hub_download(name, file, revision=folder.name if folder else None))
    return path.parents[file.count("/")]


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"{name!r} is neither a folder nor a hub name: {error}") from None
    except errors.GatedRepoError:
        raise ModelError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"{name} is neither a folder nor a model that you can see on the hub.") from None
    except Exception as error:  # The HTTP client's errors have no common base, and differ between hub versions.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        if status is not None and status < 500:
            raise ModelError(f"{name} is not a folder, and the hub refuses it (HTTP {status}).") from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise ModelError(f"cannot download {name}: {reason}.") from error
        raise HubUnreachableError(
            f"{name} is not downloaded yet, and the hub cannot be reached ({reason}). "
            "Connect to the network, or give a folder that holds the model."
        ) from error
