"""The command line: parses arguments, runs a command, and turns its faults into one line each."""

import argparse
import os
import sys
from collections.abc import Sequence

import treadle as td
from treadle.cli import cache, chat, demo, devices, export, generate, onnx, serve, viz

INTERRUPTED, BROKEN_PIPE = 130, 141
"""What a shell reports for a process ended by SIGINT and by SIGPIPE."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="treadle", description="A tensor compiler and deep-learning framework.")
    parser.add_argument("--version", action="version", version=f"treadle {td.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (cache, chat, demo, devices, export, generate, onnx, serve, viz):
        name = command.__name__.rpartition(".")[2]
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        td.Device[td.Device.DEFAULT]  # Reads the settings, so that a bad one is refused before any download.
        arguments.run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (td.TreadleError, OSError, MemoryError) as error:
        print("treadle: error:", *(str(error) or type(error).__name__).splitlines(), file=sys.stderr)
        return 1
    return 0
