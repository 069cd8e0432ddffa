"""`treadle chat`, with piped lines and with keys typed into its line editor. The model is tiny."""

import io
import os
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from tiny_models import save_model, save_tokenizer

import treadle as td
from treadle import models
from treadle.cli.main import main
from treadle.cli.terminal import printable

ENTER, ALT_ENTER, LEFT, CONTROL_C, CONTROL_D = "\r", "\x1b\r", "\x1b[D", "\x03", "\x04"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, num_hidden_layers=1)
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """The contents of the messages in each conversation that the model is given."""
    prompts, generate = [], models.LanguageModel.generate

    def recording(model, messages, *options):
        generation = generate(model, messages, *options)
        prompts.append([message["content"] for message in messages])
        return generation

    monkeypatch.setattr(models.LanguageModel, "generate", recording)
    return prompts


@pytest.fixture
def script(monkeypatch):
    """Makes the model say these pieces, where None ends a reply and KeyboardInterrupt is Ctrl-C."""

    def install(*steps):
        remaining = iter(steps)

        def advance(generation):
            step = next(remaining, None)
            if step is KeyboardInterrupt:
                raise KeyboardInterrupt
            if step is None:
                raise StopIteration
            return step

        monkeypatch.setattr(models.Generation, "__next__", advance)

    return install


@pytest.fixture
def chat(folder, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*arguments, piped=b"", typed=None):
        stdin = io.TextIOWrapper(io.BytesIO(piped), "utf-8")
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", stdin)
        with td.Context(DEV="REF"), create_pipe_input() as keyboard, create_app_session(keyboard):
            keyboard.send_text(typed or "")
            return main(["chat", f"--model={folder}", *arguments]), *capsys.readouterr()

    return run


def test_piped_lines_make_one_conversation(folder, chat, on_ref):
    model, messages, expected = models.load(folder), [{"role": "system", "content": "Be brief"}], ""
    for question in ("One", "Two"):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": "".join(model.generate(messages, 6))})
        expected += printable(messages[-1]["content"]) + "\n"
    status, output, notes = chat("--system=Be brief", "--max-tokens=6", piped=b"One\n\nTwo\n")
    assert (status, output) == (0, expected) and notes.count("cut off at 6 tokens") == 2


def test_lines_can_be_edited_and_discarded(chat, script, prompts):
    script("A", None, "B", None, "C")
    keys = f"ac{LEFT}b{ENTER}mistake{CONTROL_C}two{ALT_ENTER}lines{ENTER}{CONTROL_D}"
    assert chat(typed=keys)[0] == 0
    assert prompts == [["abc"], ["abc", "A", "two\nlines"]]


def test_control_c_ends_a_reply_and_not_the_conversation(chat, script, prompts):
    script("Once ", "upon", KeyboardInterrupt, KeyboardInterrupt, "Fine")
    assert chat(typed=f"One{ENTER}Two{ENTER}Three{ENTER}{CONTROL_D}")[0] == 0
    assert prompts[-1] == ["One", "Once upon", "Three"]


def test_control_c_ends_a_piped_conversation(chat, script):
    script("Once", KeyboardInterrupt)
    assert chat(piped=b"One\nTwo\n")[:2] == (130, "Once\n")


def test_a_reply_cannot_drive_the_terminal(chat, script, prompts):
    script("\x1b", "[2J\r\x9b\x07\té\n", None)
    assert chat(piped=b"One\nTwo\n")[1] == "\\x1b[2J\\x0d\\x9b\\x07\té\n\n\n"
    assert prompts[1][1] == "\x1b[2J\r\x9b\x07\té\n"


def test_a_typed_special_token_is_text(folder, chat, script, prompts, on_ref):
    script("Yes")
    chat(piped=b"</s>\n")
    tokenizer = models.load(folder).tokenizer
    assert tokenizer.decode(tokenizer.encode(prompts[0][0])) == "</s>"  # Decoding skips special tokens.


def test_a_full_context_forgets_the_oldest_exchanges_and_keeps_the_system_message(chat, script, prompts):
    script(*["Yes", None] * 8)
    status, _, notes = chat("--system=S", "--context=200", piped=b"".join(b"Question %d\n" % n for n in range(6)))
    assert [len(prompt) for prompt in prompts] == [2, 4, 6, 8, 4, 6]
    assert prompts[4] == ["S", "Question 3", "Yes", "Question 4"]
    assert status == 0 and notes.count("the oldest 6 messages are forgotten") == 1


def test_a_message_that_cannot_fit_is_refused_and_nothing_is_forgotten(chat, script, prompts):
    script("Yes", None)
    status, _, notes = chat("--context=100", typed=f"One{ENTER}{'a' * 100}{ENTER}Two{ENTER}{CONTROL_D}")
    assert status == 0 and "more than the context of 100" in notes and prompts[-1] == ["One", "Yes", "Two"]


@pytest.mark.parametrize(
    ("piped", "cause"),
    [(b"a" * 400, "more than the context"), (b"<s>\xff", "the user message is not valid Unicode at character 3.")],
)
def test_a_bad_piped_line_is_an_error(chat, piped, cause):
    status, output, errors = chat(piped=piped + b"\nTwo\n")
    assert (status, output) == (1, "") and cause in errors and errors.count("\n") == 1


def test_a_model_with_no_chat_template_is_refused(chat, folder, tmp_path):
    save_tokenizer(tmp_path, chat_template=None)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(folder / name)
    status, _, errors = chat(f"--model={tmp_path}", piped=b"One\n")
    assert status == 1 and "has no chat template" in errors


def test_a_cache_too_small_for_the_context_is_refused(chat):
    status, _, errors = chat("--cache-mib=0", piped=b"One\n")
    assert status == 1 and "a context of 300 tokens" in errors and "--cache-mib 1 " in errors


def test_a_missing_extra_gives_the_install_command(chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "prompt_toolkit", None)
    status, _, errors = chat(typed="")
    assert status == 1 and 'pip install ".[models]"' in errors
