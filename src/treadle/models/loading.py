"""From a hub name, a folder or a GGUF file to a model that is ready to run."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle import DType, Tensor, nn
from treadle.models.checkpoint import CONFIG, GENERATION_CONFIG, TOKENIZER, Checkpoint
from treadle.models.config import Config
from treadle.models.decoder import Decoder
from treadle.models.errors import ModelError
from treadle.models.gemma3 import Gemma3
from treadle.models.generation import LanguageModel
from treadle.models.gguf_checkpoint import GGUFCheckpoint
from treadle.models.gguf_files import is_gguf
from treadle.models.gpt2 import GPT2
from treadle.models.llama import Llama
from treadle.models.phi3 import Phi3
from treadle.models.qwen3 import Qwen3
from treadle.models.qwen3_moe import Qwen3Moe
from treadle.models.session import Session, choose_cache_bytes, choose_context
from treadle.models.text import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_NAME = "lm_head.weight"
ARCHITECTURES: dict[str, Callable[[Mapping[str, Any]], Decoder]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "phi3": Phi3,
    "gemma3_text": Gemma3,
}


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    context: int | None = None,
    non_blocking: bool = False,
    file: str | None = None,
    cache_bytes: int | None = None,
    cache_dtype: DType | str = "float32",
) -> LanguageModel:
    """A language model from a folder or a GGUF file, or else from the hub. `context` is how many tokens it can hold.

    `file` names a GGUF file in the folder or the hub repository. With `non_blocking` a model in safetensors starts
    sooner: weights are read from their files until a thread has copied them. Conversations share a cache of
    `cache_bytes`: by default up to 1 GiB, or one whole context if that is more. A `cache_dtype` of 16 bits holds
    twice the tokens and is faster at long contexts, but rounds the keys and values.
    """
    checkpoint = _checkpoint(source, file, needs=[TOKENIZER])
    decoder = _unloaded_decoder(checkpoint)
    context, tokenizer = choose_context(decoder, context), Tokenizer(checkpoint)
    cache_bytes = choose_cache_bytes(decoder, context, cache_bytes, cache_dtype)
    if isinstance(checkpoint, GGUFCheckpoint):
        generation_config, stop_tokens = {}, checkpoint.vocabulary.stop_tokens
        _load_weights(decoder, checkpoint.weights())
    else:
        # Older folders keep the generation config's entries in the model's config.
        generation_config = checkpoint.json(GENERATION_CONFIG if checkpoint.has(GENERATION_CONFIG) else CONFIG)
        stop_tokens = _stop_tokens(tokenizer, checkpoint.config, generation_config)
        _load_weights(decoder, checkpoint.weights(non_blocking))
    return LanguageModel(Session(decoder, context, cache_bytes, cache_dtype), tokenizer, stop_tokens, generation_config)


def load_decoder(source: str | os.PathLike[str] = DEFAULT_MODEL, file: str | None = None) -> Decoder:
    """The network alone, which needs no tokenizer."""
    checkpoint = _checkpoint(source, file)
    decoder = _unloaded_decoder(checkpoint)
    _load_weights(decoder, checkpoint.weights())
    return decoder


def _checkpoint(
    source: str | os.PathLike[str], file: str | None, needs: Sequence[str] = ()
) -> Checkpoint | GGUFCheckpoint:
    if file is not None or is_gguf(source):
        return GGUFCheckpoint(source, file)
    return Checkpoint(source, needs)


def _stop_tokens(tokenizer: Tokenizer, *configs: Mapping[str, Any]) -> set[int]:
    tokens = set() if tokenizer.end_token is None else {tokenizer.end_token}
    for entries in configs:
        tokens |= Config(entries).token_ids("eos_token_id")
    return tokens


def _unloaded_decoder(checkpoint: Checkpoint | GGUFCheckpoint) -> Decoder:
    entries = checkpoint.config
    kind = entries.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ModelError(
            f"{checkpoint.name} has the unsupported architecture {kind!r}: "
            f"model_type must be one of {', '.join(ARCHITECTURES)}."
        )
    if entries.get("quantization_config"):
        raise ModelError(f"{checkpoint.name} is quantised, which is not supported. Use its 16- or 32-bit weights.")
    with nn.skip_init():
        return ARCHITECTURES[kind](entries)


def _load_weights(decoder: Decoder, stored: dict[str, Tensor]) -> None:
    weights = {
        name.removeprefix(decoder.checkpoint_prefix): tensor
        for name, tensor in stored.items()
        if not name.endswith(decoder.derived_names)
    }
    for name, tensor in weights.items():
        if not tensor.is_floating_point():
            raise ModelError(f"the weight {name} is {tensor.dtype}, but only floats are supported.")
    stored.clear()  # So that a weight is freed as soon as it has been rearranged.
    decoder.arrange_weights(weights)
    if HEAD_NAME in weights and decoder.embedding_name in weights:
        # The file has a head of its own, so the two are untied whatever the config says.
        decoder.lm_head.weight = decoder.lm_head.weight.clone()
    nn.state.load_state_dict(decoder, weights)
    _keep_quantized(decoder, weights)


def _keep_quantized(decoder: Decoder, weights: Mapping[str, Tensor]) -> None:
    """Gives each layer its quantised weight itself. `load_state_dict` gives only the floats, which would be stored."""
    embedding = weights.get(decoder.embedding_name)
    if isinstance(embedding, nn.Dequantized) and HEAD_NAME not in weights:
        decoder.lm_head.weight = embedding
    for name, weight in weights.items():
        if isinstance(weight, nn.Dequantized):
            *path, attribute = name.split(".")
            layer: Any = decoder
            for step in path:
                layer = layer[int(step)] if isinstance(layer, list) else getattr(layer, step)
            setattr(layer, attribute, weight)
