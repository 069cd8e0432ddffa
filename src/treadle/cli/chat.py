"""Hold a conversation with a language model."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Callable

import treadle as td
from treadle import models
from treadle.cli.conversation import Conversation
from treadle.cli.model_options import add_model_arguments, add_sampling_arguments, load_model, make_sampler
from treadle.cli.terminal import opening_with_progress, printable, tolerate_any_output, tolerate_bad_input
from treadle.models.errors import models_extra
from treadle.support.collector import collector_paused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add("--system", metavar="TEXT", help="a system message, which opens the conversation")
    add("--max-tokens", type=int, default=1024, metavar="N", help="for each reply (default: %(default)s)")
    add_sampling_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    sampler = make_sampler(arguments)
    if arguments.max_tokens < 1:
        raise td.ArgumentError(f"--max-tokens must be at least 1, got {arguments.max_tokens}.")
    tolerate_any_output()
    read_question = _line_editor() if sys.stdin.isatty() else None

    with collector_paused():
        model = load_model(arguments)
    if model.tokenizer.chat_template is None:
        raise models.ModelError(f"{arguments.model} has no chat template. `treadle generate` continues plain text.")
    chat = Chat(model, arguments.system, arguments.max_tokens, sampler)
    if read_question is None:
        _answer_piped_lines(chat)
    else:
        _converse(chat, read_question)


class Chat:
    """Answers questions on standard output, and remembers both."""

    def __init__(self, model: models.LanguageModel, system: str | None, max_tokens: int, sampler: models.Sampler):
        self._model, self._max_tokens, self._sampler = model, max_tokens, sampler
        self._conversation = Conversation(model, system, max_tokens)

    def answer(self, question: str) -> None:
        if not question.strip():
            return
        if forgotten := self._conversation.make_room(question):
            _note(f"The context is nearly full, so the oldest {2 * forgotten} messages are forgotten.")
        generation = self._model.generate(self._conversation.messages(question), self._max_tokens, self._sampler)
        answer = ""
        try:
            opening = opening_with_progress(generation) if sys.stderr.isatty() else []
            for piece in itertools.chain(opening, generation):
                answer += piece
                print(printable(piece), end="", flush=True)
        finally:
            generation.close()
            if answer:  # An interrupted answer stays, as far as it went, since the next question may be about it.
                self._conversation.add(question, answer)
            print(flush=True)
        if generation.ending == "max tokens":
            _note(f"The reply was cut off at {self._max_tokens} tokens. --max-tokens allows more.")
        elif generation.ending == "context full":
            _note(f"The reply was cut off, because the context of {self._model.session.context} tokens is full.")


def _answer_piped_lines(chat: Chat) -> None:
    """With no one there to rephrase a question, an error or Ctrl-C ends the command."""
    tolerate_bad_input()
    for line in sys.stdin:
        chat.answer(line.rstrip("\r\n"))


def _converse(chat: Chat, read_question: Callable[[], str]) -> None:
    _note("Enter sends, Alt-Enter starts a new line, Ctrl-C ends a reply, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            try:
                chat.answer(read_question())
            except KeyboardInterrupt:
                continue
            except (td.ArgumentError, models.ModelError) as error:
                _note(f"Not answered: {error} The up arrow brings your message back.")


def _line_editor() -> Callable[[], str]:
    with models_extra():
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # If standard output is a file, it gets only the replies.
    return PromptSession[str]("> ", key_bindings=keys, output=create_output(always_prefer_tty=True)).prompt


def _note(text: str) -> None:
    print(f"[{printable(text)}]", file=sys.stderr)
