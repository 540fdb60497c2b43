"""Imports point one way: front door, models, pipeline, storage."""

import ast
from pathlib import Path

import pytest

import layerfeed

ROOT = Path(layerfeed.__file__).parent
FOR_ALL = {"_errors", "_extras", "_sizes"}
RULES = {
    "storage": ({"storage"}, {"torch", "transformers"}),
    "pipeline": ({"storage", "pipeline"}, {"transformers"}),
    "models": ({"storage", "pipeline", "models"}, set()),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", RULES)
def test_a_package_imports_only_from_below(package):
    ours, banned = RULES[package]
    names = {
        tuple(n.split(".")) for path in (ROOT / package).rglob("*.py") for n in imports_of(path)
    }
    used = {name[1] for name in names if name[0] == "layerfeed"}
    assert package in used
    assert used <= ours | FOR_ALL
    assert not banned & {name[0] for name in names}


def test_the_public_names():
    expected = ["AutoModel", "LayerfeedError", "generate_batch", "pack", "plan", "score"]
    assert layerfeed.__all__ == expected
    assert all(callable(getattr(layerfeed, name)) for name in expected)
