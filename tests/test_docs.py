"""Runs the code in the docstrings, the README and the manual."""

import doctest
import importlib
import re

import pytest

from tests.helpers import ROOT, only_on

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """A page's Python blocks form one program. Fences marked `py` need data from elsewhere."""
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    )


def modules_with_examples():
    paths = sorted((ROOT / "keras_cdm").rglob("*.py"))
    paths = [path for path in paths if ">>> " in path.read_text(encoding="utf-8")]
    return [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]


@pytest.mark.parametrize("module", modules_with_examples())
def test_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


@only_on("tensorflow")
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = tmp_path / "page.py"  # TensorFlow's tracing reads functions' source
    program.write_text(code_of(page), encoding="utf-8")
    exec(compile(code_of(page), program, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
