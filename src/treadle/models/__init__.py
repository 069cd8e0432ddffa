"""Pretrained models, written on the public API: `print(*load().generate("Hello"), sep="")`."""

from treadle import MissingExtraError
from treadle.models.decoder import Decoder
from treadle.models.eight_bits import to_int8
from treadle.models.errors import HubUnreachableError, ModelError, PromptTooLongError
from treadle.models.gemma3 import Gemma3
from treadle.models.generation import Generation, LanguageModel
from treadle.models.gpt2 import GPT2
from treadle.models.llama import Llama
from treadle.models.loading import DEFAULT_MODEL, load, load_decoder
from treadle.models.phi3 import Phi3
from treadle.models.qwen3 import Qwen3
from treadle.models.qwen3_moe import Qwen3Moe
from treadle.models.resnet import ResNet, load_resnet
from treadle.models.sampling import Sampler
from treadle.models.session import Session
from treadle.models.text import Tokenizer

__all__ = [
    "DEFAULT_MODEL",
    "GPT2",
    "Decoder",
    "Gemma3",
    "Generation",
    "HubUnreachableError",
    "LanguageModel",
    "Llama",
    "MissingExtraError",
    "ModelError",
    "Phi3",
    "PromptTooLongError",
    "Qwen3",
    "Qwen3Moe",
    "ResNet",
    "Sampler",
    "Session",
    "Tokenizer",
    "load",
    "load_decoder",
    "load_resnet",
    "to_int8",
]  # fmt: skip
