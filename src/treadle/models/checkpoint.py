"""Internal: a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle import FileFormatError, Tensor, nn
from treadle.models.errors import HubUnreachableError, ModelError, models_extra

CONFIG, GENERATION_CONFIG, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = [
    TOKENIZER, SHARD_INDEX, GENERATION_CONFIG, "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja",
]  # fmt: skip
HUB_NAME = re.compile(r"(?!.*--)\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
HUB_PATIENCE = 30
"""Seconds to wait for the hub's first answer."""


class Checkpoint:
    """A model's files. The weights are fetched last, so that a model is refused before the long download, and so that
    a cached model with weights, and the files that its user `needs`, is known to be whole without asking the hub."""

    def __init__(self, source: str | os.PathLike[str], needs: Sequence[str] = ()) -> None:
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(source))
        self._on_hub: set[str] = set()
        """The files that can be downloaded. The hub is asked only if the cache lacks some."""
        if self.name and os.path.isdir(self.folder):
            return
        if os.path.isfile(self.folder):
            raise ModelError(f"{self.name} is a file. Give the folder that holds {CONFIG} and the weights.")
        if not (isinstance(source, str) and HUB_NAME.fullmatch(source)):
            raise ModelError(f"{self.name!r} is neither a folder nor a hub name such as 'openai-community/gpt2'.")
        if not self._find_in_cache(needs):
            self._download_small_files()

    def _find_in_cache(self, needs: Sequence[str]) -> bool:
        """Reads the cache's documented layout, because the hub's own lookup imports its whole HTTP client."""
        with models_extra():
            from huggingface_hub.constants import HF_HUB_CACHE
        repository = Path(HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))
        if not os.path.isfile(main := repository / "refs" / "main"):
            return False
        self.folder = repository / "snapshots" / main.read_text("ascii", errors="replace")
        return all(map(self.has, [CONFIG, *needs, *self._weight_files()]))

    def _download_small_files(self) -> None:
        from huggingface_hub import hf_hub_download, model_info

        with self._hub_errors():
            # The list comes first: it fails at once with no network, where a download would retry for half a minute.
            self._on_hub = {file.rfilename for file in model_info(self.name, timeout=HUB_PATIENCE).siblings or ()}
        if CONFIG not in self._on_hub:
            raise ModelError(f"{self.name} has no {CONFIG}.")
        with self._hub_errors():
            self.folder = Path(hf_hub_download(self.name, CONFIG)).parent
        self._download(SMALL_FILES)

    def _download(self, names: list[str]) -> None:
        """Fetches those of `names` that the hub has and the folder lacks, from the commit that names the folder."""
        for name in names:
            if name in self._on_hub and not self.has(name):
                from huggingface_hub import hf_hub_download

                with self._hub_errors():
                    hf_hub_download(self.name, name, revision=self.folder.name)

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError as error:
            raise ModelError(f"{self.name!r} is neither a folder nor a hub name: {error}") from None
        except errors.GatedRepoError:
            raise ModelError(f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`.") from None
        except errors.RepositoryNotFoundError:
            raise ModelError(f"{self.name} is neither a folder nor a model that you can see on the hub.") from None
        except Exception as error:  # The HTTP client's errors have no common base, and differ between hub versions.
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            reason = str(cause).strip().partition("\n")[0].rstrip(".")
            if status is not None and status < 500:
                raise ModelError(f"{self.name} is not a folder, and the hub refuses it (HTTP {status}).") from error
            if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
                raise ModelError(f"cannot download {self.name}: {reason}.") from error
            raise HubUnreachableError(
                f"{self.name} is not downloaded yet, and the hub cannot be reached ({reason}). "
                "Connect to the network, or give a folder that holds the model."
            ) from error

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def path(self, name: str) -> Path:
        if not self.has(name):
            raise ModelError(f"{self.name} has no {name}.")
        return self.folder / name

    def text(self, name: str) -> str:
        path = self.path(name)
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise FileFormatError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None

    def json(self, name: str, is_optional: bool = False) -> dict[str, Any]:
        if is_optional and not self.has(name):
            return {}
        path = self.path(name)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FileFormatError(f"{path} is not valid JSON ({error}).") from None
        if not isinstance(content, dict):
            raise FileFormatError(f"{path} must hold a JSON object.")
        return content

    def _weight_files(self) -> list[str]:
        if self.has(WEIGHTS) or not self.has(SHARD_INDEX):
            return [WEIGHTS]
        places = self.json(SHARD_INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(Path(str(name)).name == name for name in places.values()):
            raise FileFormatError(f"{self.folder / SHARD_INDEX} needs a weight_map that names files in its own folder.")
        return sorted(set(places.values()))

    def weights(self, non_blocking: bool = False) -> dict[str, Tensor]:
        """Every stored tensor, from one file or from its shards."""
        names = self._weight_files()
        self._download(names)
        paths = [self.path(name) for name in names]
        return {name: tensor for path in paths for name, tensor in nn.state.safe_load(path, non_blocking).items()}
