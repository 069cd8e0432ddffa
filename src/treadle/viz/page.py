"""Putting a profile and the viewer's own files into one page."""

from __future__ import annotations

import base64
import gzip
import html
import json
import os
import string
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.planner.plan import Plan
from treadle.runtime.distributed.world import own_rank
from treadle.support.recorder import DEFAULT_PAGE, Profile, Use, recorder
from treadle.support.settings import Context, Settings
from treadle.viz.document import Document

STATIC = Path(__file__).with_name("static")
SCRIPTS = (
    "dom", "routes", "names", "graph", "roofline", "timeline", "trace", "time", "compiling", "inspector", "plans",
    "kernels", "search", "main",
)  # fmt: skip
"""In the order in which they depend on each other."""
PICTURE_PIXELS = 520


def _static(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _packed(name: str, part: object) -> str:
    """Base 64 has no character that HTML gives a meaning to, so nothing that a user wrote can become markup."""
    compact = json.dumps(part, separators=(",", ":")).encode()
    text = base64.b64encode(gzip.compress(compact, compresslevel=6)).decode()
    return f'<script type="application/gzip" id="data-{name}">{text}</script>'


def render(profile: Profile, title: str, is_picture: bool = False) -> str:
    with profile.lock, Context(VIZ=0, DEBUG=0):
        parts = Document(profile, title, is_picture).parts
    return string.Template(_static("page.html")).substitute(
        style=_static("style.css"),
        data="\n".join(_packed(name, part) for name, part in parts.items()),
        licence=_static("vendor/dagre.min.js.LEGAL.txt"),
        dagre=_static("vendor/dagre.min.js").partition("//# sourceMappingURL")[0],
        script="\n".join(_static(f"{name}.js") for name in SCRIPTS),
    )


def _program_name() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-c", "-") else "Python"


def _check_writable(path: Path) -> None:
    """Raises now, and not after the work, if `path` cannot be written. A page that is there already stays as it is."""
    existed = os.path.lexists(path)
    path.open("a").close()
    if not existed:
        path.unlink(missing_ok=True)


def own_page(path: Path) -> Path:
    """Each rank of a job runs its own plans, so each but the first adds its number to the name."""
    return path.with_stem(f"{path.stem}-rank{rank}") if (rank := own_rank()) else path


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:  # The error for a full disk names no file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def record(path: str | os.PathLike[str] = DEFAULT_PAGE, title: str | None = None) -> Iterator[None]:
    """Turns `VIZ` on inside a `with` block, and writes the page to `path` when the block ends, even by an error."""
    path = Path(path).absolute()
    _check_writable(path)
    profile, title = Profile(), title or _program_name()
    try:
        with recorder.recording(profile), Context(VIZ=1):
            yield
    finally:
        _write(own_page(path), render(profile, title))


def write_at_exit(profile: Profile, path: str) -> None:
    page = own_page(Path(path))
    try:
        _write(page, render(profile, _program_name()))
    except OSError as error:
        print(f"treadle: cannot write the page for VIZ: {error}", file=sys.stderr)
    else:
        print(f"treadle: wrote {page}", file=sys.stderr)


def picture(plan: Plan, settings: Settings) -> str:
    """One plan, for a notebook. The frame keeps the page's styles and scripts apart from the notebook's."""
    profile = Profile()
    profile.tally(plan, settings, Use(None, ()))
    page = html.escape(render(profile, "Plan", is_picture=True))
    style = f"width: 100%; height: {PICTURE_PIXELS}px; border: 1px solid #8884; border-radius: 8px"
    return f'<iframe title="Plan" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
