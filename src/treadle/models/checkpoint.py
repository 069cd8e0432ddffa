"""Internal: a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from treadle import FileFormatError, Tensor, nn
from treadle.models import hub
from treadle.models.errors import ModelError
from treadle.models.gguf_files import gguf_files_hint

CONFIG, GENERATION_CONFIG, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
SMALL_FILES = [TOKENIZER, SHARD_INDEX, GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE]


class Checkpoint:
    """A model's files. `needs` names those that the caller requires besides the config and the weights.

    The weights are fetched last. So an unsupported model is refused before the long download, and a cached model that
    has its weights and `needs` is known to be whole without asking the hub.
    """

    def __init__(self, source: str | os.PathLike[str], needs: Sequence[str] = ()) -> None:
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(source))
        self._on_hub: set[str] = set()
        """The files that can be downloaded. The hub is asked only if the cache lacks some."""
        if self.name and os.path.isdir(self.folder):
            return
        if os.path.isfile(self.folder):
            raise ModelError(f"{self.name} is a file. Give the folder that holds {CONFIG} and the weights.")
        hub.require_hub_name(source)
        if not self._find_in_cache(needs):
            self._download_small_files()

    def _find_in_cache(self, needs: Sequence[str]) -> bool:
        if not (folder := hub.cached_folder(self.name)):
            return False
        self.folder = folder
        return all(map(self.has, [CONFIG, *needs, *self._weight_files()]))

    def _download_small_files(self) -> None:
        self._on_hub = hub.list_files(self.name)
        if CONFIG not in self._on_hub:
            self._refuse_missing(CONFIG, self._on_hub)
        self.folder = hub.download(self.name, CONFIG)
        self._download(SMALL_FILES)

    def _download(self, names: list[str]) -> None:
        """Fetches those of `names` that the hub has and the folder lacks."""
        for name in names:
            if name in self._on_hub and not self.has(name):
                hub.download(self.name, name, self.folder)

    def _refuse_missing(self, name: str, present: Iterable[str]) -> NoReturn:
        raise ModelError(f"{self.name} has no {name}.{gguf_files_hint(present)}")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def path(self, name: str) -> Path:
        if not self.has(name):
            self._refuse_missing(name, self._on_hub or os.listdir(self.folder))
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

    @property
    def config(self) -> dict[str, Any]:
        return self.json(CONFIG)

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
