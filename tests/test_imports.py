"""The rules of the source tree: which way imports point, and what is private."""

import ast
import importlib
from pathlib import Path

import pytest

import layerfeed

ROOT = Path(layerfeed.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
# Each imports only from those before it.
ORDER = [
    *("common", "storage", "checkpoint", "pipeline", "weights", "models"),
    *("batch", "serving", "training", "quantizing", "planning", "api", "cli", "ray"),
]
FIRST_TO_IMPORT = {"torch": "pipeline", "transformers": "models"}
# The documented methods of named tuples, despite their underscore.
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
MAY_USE_PRIVATE_NAMES = {
    "cli/stop_signals.py": "os, whose `_exit` is public",
    "storage/writing/gcs.py": "gcsfs",
    "weights/compat.py": "torch",
    "models/compat/": "transformers",
    "storage/backends/clouds/s3_api.py": "s3fs and botocore",
    "storage/backends/clouds/gcs.py": "gcsfs",
    "storage/network/connections.py": "http.client",
}


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def imports_of(path):
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_order_names_every_package():
    found = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in FILES}
    assert found == {*ORDER, "__init__", "__main__"}
    assert not set(ORDER) & set(layerfeed.__all__)  # Importing one would hide a function.


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_from_those_before_it(package):
    position = ORDER.index(package)
    files = [path for path in FILES if name_of(path).startswith((f"{package}/", f"{package}.py"))]
    assert files
    for path in files:
        for first, *rest in imports_of(path):
            if first == "layerfeed" and rest != ["__version__"]:
                assert rest[0] in ORDER[: position + 1], name_of(path)
            elif first in FIRST_TO_IMPORT:
                assert position >= ORDER.index(FIRST_TO_IMPORT[first]), name_of(path)


def foreign_private_names(path):
    """The underscore names that a file takes from another, apart from its own base classes'."""
    nodes = nodes_of(path)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {
        node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")
    }
    used = {node.attr for node in attributes}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            used |= {arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)}
    imported = {part for name in imports_of(path) for part in name}
    return set(filter(is_private, (used - own - NAMED_TUPLE) | imported))


def test_no_file_touches_the_underscore_names_of_another():
    found = {name_of(path): names for path in FILES if (names := foreign_private_names(path))}
    allowed = tuple(MAY_USE_PRIVATE_NAMES)
    assert {name: found[name] for name in found if not name.startswith(allowed)} == {}


def test_that_check_finds_each_way_of_touching_one(tmp_path):
    (path := tmp_path / "example.py").write_text(
        "from a._b import _c\nmodel.feed._d\ngetattr(model, '_e')\nself._own\nother._own\n"
    )
    assert foreign_private_names(path) == {"_b", "_c", "_d", "_e"}


def test_modules_have_plain_names():
    assert [name_of(path) for path in FILES if is_private(path.stem)] == []


def test_each_package_says_where_to_start():
    for path in ROOT.glob("*/**/__init__.py"):
        summary = ast.get_docstring(ast.parse(path.read_text("utf-8")))
        first = summary.partition("Start with `")[2].partition("`")[0]
        assert (path.parent / first).is_file(), name_of(path)


@pytest.mark.parametrize("name", ["", ".storage", ".storage.testing", ".ray"])
def test_each_public_name_can_be_imported(name):
    module = importlib.import_module(f"layerfeed{name}")
    assert module.__all__
    assert all(callable(getattr(module, public)) for public in module.__all__)


def test_the_public_names():
    kinds = ["CausalLM", "ImageTextToText", "MaskedLM", "MultimodalLM", "QuestionAnswering"]
    kinds += ["Seq2SeqLM", "SequenceClassification", "SpeechSeq2Seq", "TokenClassification"]
    assert sorted(layerfeed.__all__) == [
        *("AutoModel", *(f"AutoModelFor{kind}" for kind in kinds)),
        *("Completion", "Feed", "LayerfeedError", "Plan", "Score", "Stats"),
        *("embed", "finetune", "generate_batch", "pack", "plan", "quantize", "score"),
    ]
