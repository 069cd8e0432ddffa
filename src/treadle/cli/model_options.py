"""Internal: the options that load a language model and sample from it, which several commands share."""

import argparse
import os
import sys

from treadle import models, nn
from treadle.models.session import DEFAULT_CONTEXT
from treadle.nn.quantized.encoding import ENCODERS


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default=models.DEFAULT_MODEL,
        metavar="NAME_OR_PATH",
        help="a hub name, a folder or a GGUF file (default: %(default)s)",
    )
    add("--file", metavar="NAME.gguf", help="a GGUF file in the hub repository or the folder that --model names")
    add("--context", type=int, metavar="N", help=f"tokens to hold (default: the model's, up to {DEFAULT_CONTEXT})")
    add("--cache-mib", type=int, metavar="N", help="MiB for cached keys and values (default: 1024, or one context)")
    rounding = parser.add_mutually_exclusive_group().add_argument
    rounding("--quantize", type=str.lower, choices=ENCODERS, help="round the weights to blocks of this format")
    rounding("--int8", action="store_true", help="round the weights to 8 bits: faster, and slightly less exact")


def load_model(arguments: argparse.Namespace, non_blocking: bool = False) -> models.LanguageModel:
    """The model that the options of `add_model_arguments` describe."""
    # The hub's client draws the download bars. It reads these when it is imported.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    cache_bytes = None if arguments.cache_mib is None else arguments.cache_mib * 2**20
    model = models.load(arguments.model, arguments.context, non_blocking, arguments.file, cache_bytes)
    if arguments.quantize:
        nn.quantize(model.session.decoder, arguments.quantize)
    if arguments.int8:
        models.to_int8(model.session.decoder)
    return model


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")


def make_sampler(arguments: argparse.Namespace) -> models.Sampler:
    return models.Sampler(arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed)
