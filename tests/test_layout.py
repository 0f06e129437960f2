"""The package's parts import one way, and use Keras's public API alone."""

import ast

from tests.helpers import ROOT

PARTS = ["_backend", "_checks", "penalties", "layers", "attachment"]
PARTS += ["callbacks", "plots", "comparison", "images"]
PACKAGE = ROOT / "keras_cdm"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_each_part_imports_only_from_those_before_it():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *modules in imports_of(path):
            assert modules[:1] != ["src"], path
            if package == "keras_cdm" and modules:
                assert modules[0] in PARTS[: PARTS.index(part) + 1], path
