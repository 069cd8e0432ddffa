"""The documentation's examples run, and print what it says they print.

The `python` blocks of a page run in order, in one namespace. A `text` block straight after one is its output. A block
that downloads a model needs no mark: if the hub cannot be reached, the rest of its page is skipped.
"""

import re
import runpy
from pathlib import Path

import pytest

from treadle.models import HubUnreachableError

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```$(?:\s+```text\n(?P<output>.*?)^```$)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_examples_run(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an example is indented or is not closed"
    for example in examples:
        # Blank lines in front, so that a traceback gives the page's own line numbers.
        code = "\n" * text.count("\n", 0, example.start("code")) + example["code"]
        try:
            exec(compile(code, page, "exec"), namespace)
        except HubUnreachableError as error:
            pytest.skip(str(error))
        printed = capsys.readouterr().out
        if example["output"] is not None:
            assert printed == example["output"]


def test_the_reference_is_that_of_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render"](), "the page is stale: run `make reference`"


def test_the_chart_is_that_of_the_table():
    generator = runpy.run_path(str(ROOT / "docs/make_chart.py"))
    assert generator["CHART"].read_text("utf-8") == generator["render"](), "run `python docs/make_chart.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
