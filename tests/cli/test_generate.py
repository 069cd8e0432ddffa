"""`treadle generate`, as a user runs it. The models are tiny, and run on the reference device."""

import contextlib
import io
import os
import pty
import shutil
import socket
import subprocess
import sys

import pytest
import transformers
from gguf_models import converted, tiny_model, write
from tiny_models import edit_json, oracle_greedy, save_model

import treadle as td
from treadle import models
from treadle.cli.main import main


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a model, and the text with which it continues "abc"."""
    folder = tmp_path_factory.mktemp("model")
    oracle, tokenizer = save_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokens = oracle_greedy(oracle, tokenizer("abc")["input_ids"], 8)
    return folder, tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


@pytest.fixture
def generate(folder, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*arguments):
        with td.Context(DEV="REF"):
            return main(["generate", "--model", str(folder), *arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def process(tmp_path):
    """Runs the command in a new process, with an empty hub cache and a hub at a closed port of our own."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "TREADLE_DEV": "REF", "PYTHONUTF8": "1"}

        def run(model, stdout=subprocess.PIPE, stderr=subprocess.PIPE, prompt="abc", **variables):
            command = [
                sys.executable,
                "-m",
                "treadle",
                "generate",
                f"--model={model}",
                "--max-tokens=8",
                "--raw",
                prompt,
            ]
            done = subprocess.run(command, env=environment | variables, stdout=stdout, stderr=stderr, timeout=120)
            return done.returncode, (done.stdout or b"").decode(), (done.stderr or b"").decode()

        yield run


def assert_one_line(outcome, cause):
    status, output, errors = outcome
    assert (status, output) == (1, "")
    assert errors.startswith("treadle: error: ") and errors.count("\n") == 1 and cause in errors, errors


def test_new_text_goes_to_standard_output_and_speed_to_standard_error(saved, generate):
    status, output, errors = generate("--raw", "--max-tokens=8", "abc")
    assert (status, output) == (0, saved[1] + "\n")
    assert errors.startswith("4 prompt tokens") and "tokens/s" in errors and errors.count("\n") == 1


def test_seed_repeats_a_sample(generate):
    first, again, other = (generate("--temperature=1", "--max-tokens=12", f"--seed={n}", "abc")[1] for n in (1, 1, 2))
    assert first == again != other


def test_cached_model_needs_no_network(saved, tmp_path, process):
    repository = tmp_path / "hub" / "models--tiny--model"
    shutil.copytree(saved[0], repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    status, output, imports = process("tiny/model", PYTHONPROFILEIMPORTTIME="1")
    assert (status, output) == (0, saved[1] + "\n")
    assert "hf_api" not in imports and "file_download" not in imports

    (repository / "snapshots" / ("0" * 40) / "model.safetensors").unlink()
    assert_one_line(process("tiny/model"), "the hub cannot be reached")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "the hub cannot be reached"),
        ({"HF_HUB_OFFLINE": "1"}, "the hub cannot be reached"),
        ({"TREADLE_DEV": "TPU"}, "unknown device 'TPU'"),
        ({"TREADLE_THREADS": "many"}, "setting THREADS"),
    ],
)
def test_bad_environment_gives_one_line(process, variables, cause):
    assert_one_line(process("tiny/model", **variables), cause)


def test_accented_prompt_in_an_ascii_locale_names_the_locale(folder, process):
    outcome = process(folder, prompt="café".encode(), LC_ALL="C", PYTHONUTF8="0")
    assert_one_line(outcome, "character 3 is not in the locale's encoding, ascii")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        (["\udcff"], "not valid Unicode"),
        (["--raw", "x" * 300], "301 tokens, more than the context of 300"),
        (["--context=301", "x"], "context of 1 to 300"),
        (["--max-tokens=-1", "x"], "max_tokens"),
        (["--temperature=nan", "x"], "temperature"),
        (["--top-p=0", "x"], "top_p"),
        (["--model=./no/such/folder", "x"], "neither a folder nor a hub name"),
        (["--model=a--b", "x"], "neither a folder nor a hub name"),
        (["--model=a..b", "x"], "neither a folder nor a hub name"),
        (["--model=", "x"], "neither a folder nor a hub name"),
        ([f"--model={__file__}", "x"], "is a file"),
    ],
)
def test_bad_argument_gives_one_line(generate, arguments, cause):
    assert_one_line(generate(*arguments), cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_or_missing_file_gives_one_line(folder, generate, name):
    for size in ((folder / name).stat().st_size - 10, 20, 0):
        os.truncate(folder / name, size)
        assert_one_line(generate("abc"), f"{name} is ")
    (folder / name).unlink()
    assert_one_line(generate("abc"), f"has no {name}")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert"}, "unsupported architecture 'bert'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "unsupported rope_type 'dynamic'"),
        ({"hidden_act": "mish"}, "unsupported hidden_act 'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_size": None}, "hidden_size to be a positive integer, but it is missing"),
        ({"num_key_value_heads": 3}, "cannot share 3 key heads"),
        ({"num_hidden_layers": 3}, "missing: layers.2."),
        ({"intermediate_size": 41}, "wrong shape: layers.0.mlp.gate_proj.weight"),
    ],
)
def test_unsupported_or_wrong_config_gives_one_line(folder, generate, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_one_line(generate("abc"), cause)


@pytest.mark.parametrize(("shard", "cause"), [("gone.safetensors", "has no gone"), ("../x", "in its own folder")])
def test_bad_shard_index_gives_one_line(folder, generate, shard, cause):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        f'{{"weight_map": {{"a": "first.safetensors", "b": "{shard}"}}}}'
    )
    assert_one_line(generate("abc"), cause)


def test_missing_extra_gives_the_install_command(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert_one_line(generate("abc"), 'pip install ".[models]"')


def test_interrupt_ends_quietly(generate, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(models.Llama, "hidden", interrupt)
    assert generate("abc") == (130, "", "")


def test_closed_pipe_ends_quietly(folder, process):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert process(folder, stdout=pipe) == (141, "", "")


def test_terminal_shows_progress_and_output_stays_clean(saved, process):
    screen, terminal = pty.openpty()
    assert process(saved[0], stderr=terminal, TERM="xterm")[:2] == (0, saved[1] + "\n")
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while more := file.read(4096):
            shown += more
    assert b"Reading the prompt" in shown and b"tokens/s" in shown


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"treadle {td.__version__}\n"


def test_importing_loads_no_optional_package():
    code = "import sys, treadle.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"rich", "huggingface_hub", "tokenizers", "jinja2", "safetensors", "torch"} & set(loaded)


def test_a_dash_reads_the_prompt_from_standard_input(saved, generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"abc\n"), "utf-8"))
    assert generate("--raw", "--max-tokens=8", "-")[:2] == (0, saved[1] + "\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\xff"), "utf-8"))
    assert_one_line(generate("-"), "not valid Unicode: character 1")


def test_a_gguf_file_is_given_by_its_path_or_in_a_folder_and_can_be_quantised(tmp_path, generate, monkeypatch):
    path = write(tmp_path / "model.gguf", *converted(tiny_model(tmp_path, "llama3", intermediate_size=32)))
    arguments, decoders = ["--max-tokens=2", "abc"], []
    expected = generate(f"--model={tmp_path}", *arguments)[:2]
    assert expected[0] == 0 and generate(f"--model={path}", *arguments)[:2] == expected
    monkeypatch.setattr(td.nn, "quantize", lambda decoder, format: decoders.append((type(decoder), format)))
    assert generate(f"--model={tmp_path}", "--file=model.gguf", "--quantize=Q8_0", *arguments)[:2] == expected
    assert decoders == [(models.Llama, "q8_0")]
