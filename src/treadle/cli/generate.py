"""Stream text from a language model."""

import argparse
import contextlib
import io
import itertools
import statistics
import sys

import treadle as td
from treadle import models
from treadle.cli.model_options import add_model_arguments, load_model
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
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--raw", action="store_true", help="skip the chat template")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    sampler = models.Sampler(arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed)
    prompt = _read_prompt() if arguments.prompt == "-" else arguments.prompt
    _check_prompt(prompt)
    is_watched = sys.stderr.isatty()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

    with collector_paused():
        model = load_model(arguments, non_blocking=True)
        generation = model.generate(prompt, arguments.max_tokens, sampler, arguments.raw)
        opening = _opening_with_progress(generation) if is_watched else itertools.islice(generation, 1)
        print(*opening, sep="", end="", flush=True)
    try:
        for piece in generation:
            print(piece, end="", flush=True)
    finally:
        if generation.tokens:
            with contextlib.suppress(BrokenPipeError):
                print(flush=True)
    if generation.tokens:
        print(_speed(generation), file=sys.stderr)


def _read_prompt() -> str:
    """Standard input, less the line ending that `echo` and editors add. `_check_prompt` reports undecodable bytes."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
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


class _Progress:
    """The text beside the spinner, which Rich draws again several times a second."""

    def __init__(self) -> None:
        self._before = td.counters.compiled

    @property
    def compiled(self) -> int:
        return td.counters.compiled - self._before

    def __rich__(self) -> str:
        return f"Compiling for this machine: {self.compiled} kernels" if self.compiled else "Reading the prompt"


def _opening_with_progress(generation: models.Generation) -> list[str]:
    """The first text, computed under a spinner."""
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    progress = _Progress()
    with Live(Spinner("dots", progress), console=Console(stderr=True), transient=True, redirect_stdout=False):
        opening = list(itertools.islice(generation, 1))
        if progress.compiled:  # Then the second token will need compiling too, and text would tear the spinner.
            opening += itertools.islice(generation, 1)
    return opening


def _speed(generation: models.Generation) -> str:
    first, *later = generation.seconds
    line = f"{len(generation.prompt)} prompt tokens in {first:.2f} s; {len(generation.tokens)} new"
    if later:
        line += f" at {1 / statistics.median(later):.1f} tokens/s"  # The median leaves out compilation.
    return line + ("" if generation.ending == "stop token" else f" (stopped: {generation.ending})")
