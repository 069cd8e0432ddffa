"""Internal: the frequencies of rotary position embedding, and how they are scaled for a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.models.config import Config, is_positive_number
from treadle.models.errors import ModelError

Frequencies = NDArray[np.float64]

ORIGINAL, LONGEST = "original_max_position_embeddings", "max_position_embeddings"
DEFAULT_THETA = 10_000


class Waves(NamedTuple):
    """How the pairs of features of a head turn. Each pair is a wave, with a frequency of its own."""

    frequencies: Frequencies
    """The angle by which each pair of features turns from one position to the next."""
    reach: float = 0
    """How many positions the scaling provides for. `max_position_embeddings` may still give the unscaled length."""
    magnitude: float = 1.0
    """A factor of the rotated features, which sharpens attention over a longer context."""
    long_frequencies: Frequencies | None = None
    """With longrope, the frequencies for a sequence that is longer than the original context."""


def rope_settings(config: Config, section: Mapping[str, Any] | None = None) -> Config:
    """The rotary entries as one flat config, from `section` or else from wherever the file has them."""
    if section is None:
        # Older files keep the scaling apart from the base.
        section = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, Mapping) for value in section.values()):
        raise ModelError("rope_parameters for each type of layer are not supported in this architecture.")
    # Of all the settings, the original length alone is taken from outside the section first.
    original = config.entries.get(ORIGINAL) or section.get(ORIGINAL) or config.size(LONGEST)
    return Config({**config.entries, "rope_type": section.get("type"), **section, ORIGINAL: original})


def _linear(frequencies: Frequencies, settings: Config) -> Waves:
    factor = settings.number("factor")
    return Waves(frequencies / factor, reach=settings.size(LONGEST) * factor)


def _llama3(frequencies: Frequencies, settings: Config) -> Waves:
    """Slows the waves that turn seldom in the original context, keeps those that turn often, and blends between."""
    turns = frequencies * settings.size(ORIGINAL) / (2 * np.pi)
    seldom, often = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = np.interp(turns, [seldom, max(seldom, often)], [0, 1])
    return Waves(frequencies * (kept + (1 - kept) / settings.number("factor")))


def _extension(settings: Config) -> float:
    """How many times longer the context is than the original one."""
    return settings.number("factor", settings.size(LONGEST) / settings.size(ORIGINAL))


def _yarn_magnitude(settings: Config) -> float:
    growth = 0.1 * math.log(max(_extension(settings), 1))
    if settings.entries.get("mscale") and settings.entries.get("mscale_all_dim"):
        return (1 + growth * settings.number("mscale")) / (1 + growth * settings.number("mscale_all_dim"))
    return 1 + growth


def _yarn(frequencies: Frequencies, settings: Config) -> Waves:
    """As `_llama3`, but the blend is linear in the number of the pair of features."""
    pairs, original, factor = len(frequencies), settings.size(ORIGINAL), _extension(settings)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), settings.number("rope_theta", DEFAULT_THETA))

    first, last = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    # YaRN's models were trained with the last bound limited by the number of features, and not of pairs.
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    blended_pairs = (last - first) or 0.001  # Equal bounds make the blend a step.
    slowed = np.clip((np.arange(pairs) - first) / blended_pairs, 0, 1)
    magnitude = settings.number("attention_factor", _yarn_magnitude(settings))
    return Waves(frequencies * (1 - slowed + slowed / factor), original * factor, magnitude)


def _longrope(frequencies: Frequencies, settings: Config) -> Waves:
    """Each wave has a factor of its own for short sequences, and another for long ones."""

    def slowed_by(key: str) -> Frequencies:
        factors = settings.items(key, "positive numbers", is_positive_number)
        if len(factors) != len(frequencies):
            raise ModelError(f"the model's config needs {key} to list {len(frequencies)} numbers, got {len(factors)}.")
        return frequencies / np.array(factors, np.float64)

    growth = math.log(max(_extension(settings), 1), max(settings.size(ORIGINAL), 2))
    magnitude = settings.number("attention_factor", math.sqrt(1 + growth))
    short, long = slowed_by("short_factor"), slowed_by("long_factor")
    return Waves(short, magnitude=magnitude, long_frequencies=None if np.array_equal(short, long) else long)


SCALINGS: dict[str, Callable[[Frequencies, Config], Waves]] = {
    "default": lambda frequencies, _: Waves(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def waves_of(settings: Config, size: int) -> Waves:
    """The waves that rotate `size` features."""
    if size % 2 or not size:
        raise ModelError(f"rotary embedding turns the features of a head in pairs, so it cannot turn {size}.")
    frequencies = settings.number("rope_theta", DEFAULT_THETA) ** -(np.arange(0, size, 2) / size)
    return settings.choice("rope_type", SCALINGS, "default")(frequencies, settings)
