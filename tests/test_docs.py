"""The manual's examples run, its links lead somewhere, and its generated pages are current.

A page's `python` blocks run in order, in one namespace. Those marked `python gpu` need a GPU, and
`py` marks a fragment of te_rtc's own source. A `text output` block has lines that the page prints.
The tutorial's blocks are files, or additions to them.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from te_rtc.runtime.compiler import SOURCE_ROOT
from tests import backends

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PATHS = {"README.md": ROOT / "README.md"} | {
    str(path.relative_to(DOCS)): path for path in sorted(DOCS.rglob("*.md"))
}
PAGES = {page: path.read_text("utf-8") for page, path in PATHS.items()}
TUTORIAL = "adding-a-kernel.md"
WORDS_IN_TEN_MINUTES = 2000


def blocks(page, *tags):
    found = re.findall(r"(?ms)^```([^\n]*)\n(.*?)^```$", PAGES[page])
    return [code for tag, code in found if tag in tags]


def run(page, codes):
    namespace = {"__name__": __name__}
    for number, code in enumerate(codes, 1):
        exec(compile(code, f"{page}, example {number}", "exec"), namespace)
    return namespace


@pytest.fixture
def own_process(page, monkeypatch):
    """Stands in for torchrun where a page needs it, and undoes `transformer_engine.install`."""
    if any("WORLD_SIZE" in code for code in blocks(page, "python")):
        variables = {"WORLD_SIZE": 1, "RANK": 0, "MASTER_ADDR": "localhost", "MASTER_PORT": 0}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformer_engine"]:
        del sys.modules[name]


@pytest.mark.usefixtures("own_process")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p != TUTORIAL])
def test_examples_run(page, capsys):
    namespace = run(page, blocks(page, "python"))
    for name, test in namespace.items():
        if name.startswith("test_"):
            test(backends.REFERENCES[0])
    printed = capsys.readouterr().out.splitlines()
    shown = "".join(blocks(page, "text output")).splitlines()
    assert [line for line in shown if line not in printed] == []


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python gpu")])
def test_examples_run_on_the_gpu(page):
    pytest.importorskip("cupy")
    run(page, blocks(page, "python", "python gpu"))


def test_following_the_tutorial_adds_an_operator_that_passes_its_tests(tmp_path):
    ignore = shutil.ignore_patterns("data", "__pycache__")  # other workers write to the second
    for folder in "te_rtc", "cuda_src", "tests", "scripts":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignore)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for block in blocks(TUTORIAL, "cpp", "python"):
        title, _, code = block.partition("\n")
        file = tmp_path / title.split()[1]
        file.parent.mkdir(exist_ok=True)
        before = file.read_text() if file.exists() else ""
        file.write_text(before.replace("__all__ = [", '__all__ = ["multiply",') + code)
    command = [sys.executable, "-m", "pytest", "-q", "tests/ops/test_multiply.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?ms)^```.*?^```$", "", text))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    here = PATHS[page]
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        path = here.parent / target if target else here
        assert path.exists(), target
        assert not anchor or anchor in anchors(path.read_text("utf-8")), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w/-]+\.md)\)", PAGES["README.md"])
    assert {"README.md", *listed} == PAGES.keys()


@pytest.mark.parametrize("guide", [page for page in PAGES if page.startswith("guides/")])
def test_a_guide_and_the_readme_read_in_ten_minutes(guide):
    assert len(f"{PAGES['README.md']} {PAGES[guide]}".split()) <= WORDS_IN_TEN_MINUTES


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for file in (SOURCE_ROOT.parent / "te_rtc").rglob("*.py"))
    table = PAGES["troubleshooting.md"].partition("## Setting up")[2].partition("## Speed")[0]
    quotes = re.findall(r"`([^`]+)`", " ".join(re.findall(r"(?m)^\| ([^|]+)", table)))
    assert len(quotes) > 8
    assert [quote for quote in quotes if quote not in source] == []


def test_the_api_reference_is_current():
    from scripts import api_reference

    assert api_reference.generated() == PAGES["api.md"], "run python -m scripts.api_reference"
