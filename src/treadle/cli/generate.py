"""Stream text from a language model."""

import argparse
import contextlib
import itertools
import statistics
import sys

import treadle as td
from treadle import models
from treadle.cli.model_options import add_model_arguments, add_sampling_arguments, load_model, make_sampler
from treadle.cli.terminal import opening_with_progress, printable, tolerate_any_output, tolerate_bad_input
from treadle.models.generation import DEFAULT_MAX_TOKENS
from treadle.support.collector import collector_paused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "prompt",
        metavar="PROMPT",
        help="a message to the model or, with --raw, text to continue; - reads standard input",
    )
    add_model_arguments(parser)
    add("--max-tokens", type=int, default=DEFAULT_MAX_TOKENS, metavar="N", help="default: %(default)s")
    add_sampling_arguments(parser)
    add("--raw", action="store_true", help="skip the chat template")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    sampler = make_sampler(arguments)
    prompt = _read_prompt() if arguments.prompt == "-" else arguments.prompt
    _check_prompt(prompt)
    tolerate_any_output()

    with collector_paused():
        model = load_model(arguments, non_blocking=True)
        generation = model.generate(prompt, arguments.max_tokens, sampler, arguments.raw)
        opening = opening_with_progress(generation) if sys.stderr.isatty() else itertools.islice(generation, 1)
        _show("".join(opening))
    try:
        for piece in generation:
            _show(piece)
    finally:
        if generation.tokens:
            with contextlib.suppress(BrokenPipeError):
                print(flush=True)
    if generation.tokens:
        print(_speed(generation), file=sys.stderr)


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _read_prompt() -> str:
    """Standard input, less the line ending that `echo` and editors add. `_check_prompt` reports undecodable bytes."""
    tolerate_bad_input()
    return sys.stdin.read().removesuffix("\n")


def _check_prompt(prompt: str) -> None:
    """Refuses a prompt before the model loads. Python gives a byte that the locale cannot decode as a surrogate."""
    if not prompt:
        raise td.ArgumentError("the prompt is empty.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise td.ArgumentError(
            f"the prompt is not valid Unicode: character {error.start} is not in the locale's encoding, "
            f"{sys.getfilesystemencoding()}. Give the prompt in UTF-8, with a UTF-8 locale or PYTHONUTF8=1."
        ) from None


def _speed(generation: models.Generation) -> str:
    first, *later = generation.seconds
    line = f"{len(generation.prompt)} prompt tokens in {first:.2f} s; {len(generation.tokens)} new"
    if later:
        line += f" at {1 / statistics.median(later):.1f} tokens/s"  # The median leaves out compilation.
    if generation.ending != "stop token":
        line += f" (stopped: {generation.ending})"
    return line
