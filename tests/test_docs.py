"""Runs the code in the docstrings, the README and the manual."""

import doctest
import re

import pytest

from keras_cdm import attachment, callbacks, head, layers, logit_layer, penalties, prototype_layer
from keras_cdm.comparison import study
from tests.helpers import ROOT, only_on

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """A page's Python blocks form one program. Fences marked `py` need data from elsewhere."""
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    )


@pytest.mark.parametrize(
    "module",
    [attachment, callbacks, head, layers, logit_layer, penalties, prototype_layer, study],
    ids=lambda m: m.__name__,
)
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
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
