"""Internal: which layers attend only to a sliding window of the latest tokens."""

from collections.abc import Callable

from treadle.models.config import Config
from treadle.models.errors import ModelError

FULL, SLIDING = "full_attention", "sliding_attention"

Windows = list[int | None]
"""The size of each layer's window, or None for a layer that sees every earlier token."""


def no_windows(config: Config) -> Windows:
    return [None] * config.size("num_hidden_layers")


def sliding_layers(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer slides, as `layer_types` says. An older config has only its architecture's rule."""
    layers = config.size("num_hidden_layers")
    layer_types = config.items("layer_types", f"{FULL} or {SLIDING}", lambda name: name in (FULL, SLIDING))
    if not layer_types:
        return [by_default(layer) for layer in range(layers)]
    if len(layer_types) != layers:
        raise ModelError(f"the model's config needs layer_types to list {layers} layers, got {len(layer_types)}.")
    return [name == SLIDING for name in layer_types]


def windows_of(config: Config, slides: list[bool]) -> Windows:
    """Gives each layer that `slides` the config's `sliding_window`. A null there turns all windows off."""
    size = config.size("sliding_window") if "sliding_window" in config.entries else None
    return [size if is_sliding else None for is_sliding in slides]


def equal_windows(config: Config) -> Windows:
    """For an architecture in which every layer slides, or none."""
    slides = sliding_layers(config, lambda _: True)
    if "sliding_window" in config.entries and not all(slides):
        raise ModelError(f"this architecture's sliding_window is for all layers, so layer_types cannot list {FULL}.")
    return windows_of(config, slides)


def qwen_windows(config: Config) -> Windows:
    """With `use_sliding_window`, the layers from `max_window_layers` on have windows."""
    slides = sliding_layers(config, lambda layer: layer >= config.count("max_window_layers", 28))
    return windows_of(config, slides) if config.flag("use_sliding_window", False) else no_windows(config)
