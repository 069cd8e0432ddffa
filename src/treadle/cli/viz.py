"""Run a script, and write a page of what the compiler did and where the time went."""

import argparse
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

from treadle import ArgumentError
from treadle.support.recorder import DEFAULT_PAGE
from treadle.support.settings import defaults_changed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", "-o", metavar="PAGE", default=DEFAULT_PAGE, help=f"default: {DEFAULT_PAGE}")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    parser.set_defaults(run=run)


def _run_script(script: str) -> object:
    """Runs `script` as Python would, and returns its exit status."""
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        return ending.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT  # As a shell reports it.
    except Exception as error:
        frames = error.__traceback__  # The traceback starts at the script, without this command's own frames.
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def run(arguments: argparse.Namespace) -> None:
    from treadle.viz.page import own_page, record  # Other commands start faster without it.

    script, page = os.path.abspath(arguments.script), Path(arguments.output).absolute()
    open(script, "rb").close()  # A script that cannot be read is refused before a page is written.
    if page.exists() and page.samefile(script):
        raise ArgumentError(f"the page would overwrite the script {arguments.script}. Give another --output.")
    sys.argv = [arguments.script, *arguments.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    with defaults_changed(VIZ=1), record(page):
        status = _run_script(script)
    print(f"treadle: wrote {own_page(page)}", file=sys.stderr)
    if status:
        raise SystemExit(status)
