"""The manual's examples run, its links resolve, and its recipes give transformers' results.

The blocks of a page run in order, in one namespace, in a folder of their own. A tiny checkpoint
stands in for each model that they name, so nothing is downloaded.

A Python block is left out only under a comment `<!-- not run: REASON -->`. In a shell block the
`layerfeed` commands always run, and any other command needs that comment. A server runs
until the end of its page, on a free port that stands in for the usual one.
"""

import ast
import contextlib
import dataclasses
import gc
import inspect
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import layerfeed
from benchmarks import chart
from layerfeed.cli.main import main
from tests.support.chats import HERMES, tool_template
from tests.support.checkpoints import reference
from tests.support.hub_server import HubServer
from tests.support.markdown import Page
from tests.support.s3_server import KEY, SECRET
from tests.support.serving import running

ROOT = Path(__file__).parents[1]
PAGES = {path.name: Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
TAKES_TOOLS = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS += [TAKES_TOOLS, "sentence-transformers/all-MiniLM-L6-v2"]
ADAPTERS = ("french-lora", "legal-lora")
USUAL_SERVER = re.compile(r"http://(127\.0\.0\.1|localhost):8000")
DATA_LANGUAGES = ("", "text", "json", "jsonl", "toml")


class SmolHub(HubServer):
    """Serves its one repository under the examples' names."""

    def respond(self, request):
        path = request.path
        for name in MODELS:
            path = path.replace(name, "org/model")
        return super().respond(dataclasses.replace(request, path=path))


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(ADAPTERS):
        torch.manual_seed(seed)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
        )
        peft.get_peft_model(reference(target), config).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def bucket(s3_server, target):
    s3_server.client.create_bucket(Bucket="my-bucket")
    for path in target.iterdir():
        s3_server.put("my-bucket", f"my-model/{path.name}", path.read_bytes())


@pytest.fixture
def workplace(target, adapters, tmp_path, monkeypatch):
    """A working folder with the examples' files. transformers too finds the models there."""
    for name in MODELS:
        shutil.copytree(target, tmp_path / name)
    (tmp_path / TAKES_TOOLS / "chat_template.jinja").write_text(tool_template(HERMES))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(adapters, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def services(target, bucket, s3, hub_cache, monkeypatch):
    """Loopback servers for the examples' `hf://` and `s3://` sources."""
    monkeypatch.setenv("MY_S3_URL", s3.url)
    monkeypatch.setenv("MY_S3_KEY", KEY)
    monkeypatch.setenv("MY_S3_SECRET", SECRET)
    with SmolHub(target) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        yield


@pytest.fixture
def namespace():
    with contextlib.ExitStack() as servers:
        names = {"_servers": servers}
        yield names
    names.clear()
    gc.collect()  # This closes the models that the examples left open.


def runnable_commands(block):
    return [words[1:] for words in block.commands() if words[0] == "layerfeed"]


def is_run(block):
    if block.language == "sh":
        return bool(runnable_commands(block))
    return block.language == "python" and not block.reason_not_run


def run(page, block, names):
    if block.language == "python":
        padding = "\n" * (block.first_line - 1)  # A traceback then shows the page's own lines.
        source = block.code
        if is_run(block):
            source = USUAL_SERVER.sub(lambda _: names["_served"].url, source)
        code = compile(padding + source, page.path, "exec")
        if is_run(block):
            exec(code, names)
    elif block.language == "sh":
        for arguments in runnable_commands(block):
            if arguments[0] == "serve":
                names["_served"] = names["_servers"].enter_context(running(arguments))
            else:
                assert main(arguments) == 0, f"{page.path}:{block.first_line}"
    elif block.language == "jsonl":
        Path("requests.jsonl").write_text(block.code)


@pytest.mark.usefixtures("workplace", "services")
@pytest.mark.parametrize("name", PAGES)
def test_the_examples_run(name, namespace, capsys, monkeypatch):
    # Elsewhere a chat ends at once, since a tiny model's reply would run to the default limit.
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nWhy?\n" if name == "chat.md" else ""))
    page = PAGES[name]
    opening, *others = page.blocks
    run(page, opening, namespace)
    assert capsys.readouterr().out.strip(), "The opening example shows nothing."
    for block in others:
        run(page, block, namespace)


@pytest.mark.parametrize("name", PAGES)
def test_each_page_opens_with_an_example_that_runs(name):
    page = PAGES[name]
    lines_before = page.text.splitlines()[: page.blocks[0].first_line]
    assert is_run(page.blocks[0])
    assert len(lines_before) <= 12
    assert not any(line.startswith("## ") for line in lines_before)


def test_few_blocks_are_left_out_and_each_says_why():
    marked = []
    for name, page in PAGES.items():
        for block in page.blocks:
            where = f"{name}:{block.first_line}"
            assert block.language in ("python", "sh", *DATA_LANGUAGES), where
            if block.reason_not_run:
                marked.append(where)
            elif block.language == "sh":
                assert len(runnable_commands(block)) == len(block.commands()), where
    assert len(marked) <= 5, marked


@pytest.mark.parametrize(
    "page", [*PAGES.values(), Page(ROOT / "CONTRIBUTING.md")], ids=[*PAGES, "CONTRIBUTING.md"]
)
def test_links_resolve(page):
    for link in page.links():
        path, _, anchor = link.partition("#")
        target = page.path.parent / path if path else page.path
        assert target.exists(), link
        if anchor:
            assert anchor in Page(target).anchors(), link


def test_the_readme_lists_every_page():
    pages = {f"docs/{name}" for name in PAGES if name != "README.md"}
    assert pages <= set(PAGES["README.md"].links())


def test_ci_runs_the_readmes_test_command():
    (block,) = [block for block in PAGES["README.md"].blocks if "pytest" in block.code]
    assert block.code.strip() in (ROOT / ".ci" / "run").read_text()


def test_the_readmes_figures_are_the_benchmarks():
    figures = chart.read_figures()
    assert chart.draw(figures) == (ROOT / "docs" / "figures.svg").read_text("utf-8")
    recorded = re.findall(r"\d+\.\d+", PAGES["benchmarks.md"].prose)
    for figure in figures:
        assert {figure.seconds, figure.baseline_seconds} <= set(recorded), figure
        ratio = float(figure.baseline_seconds) / float(figure.seconds)
        assert figure.ratio == pytest.approx(ratio, rel=0.02), figure


def test_every_argument_and_field_is_documented():
    arguments = inspect.signature(layerfeed.AutoModel.from_pretrained).parameters.keys()
    expected = [("usage.md", name) for name in arguments - {"options"}]
    arguments = inspect.signature(layerfeed.finetune).parameters.values()
    expected += [
        ("finetuning.md", each.name) for each in arguments if each.kind is each.KEYWORD_ONLY
    ]
    for page, result in [
        ("statistics.md", layerfeed.Stats),
        ("planning.md", layerfeed.Plan),
        ("batch.md", layerfeed.Completion),
        ("batch.md", layerfeed.Score),
    ]:
        expected += [(page, field.name) for field in dataclasses.fields(result)]
    assert [(page, name) for page, name in expected if f"`{name}`" not in PAGES[page].prose] == []


def test_troubleshooting_quotes_real_messages():
    strings = []
    for path in ROOT.glob("src/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        strings += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    cells = re.findall(r"^\| (.+?) \|", PAGES["troubleshooting.md"].prose, re.MULTILINE)
    quotes = set(cells) - {"The message says", "---"}
    assert quotes
    assert [quote for quote in quotes if not any(quote in text for text in strings)] == []


def test_the_example_store_passes_the_conformance_suite(tmp_path):
    blocks = PAGES["writing-a-store.md"].blocks
    code = [block.code for block in blocks if block.language == "python"]
    (tmp_path / "test_store.py").write_text("\n".join(code))
    environment = os.environ | {
        "PYTHONPATH": str(ROOT / "src"),
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
def streamed(stream, target):
    model = stream(target)
    assert model.feed.stats().streamed_bytes > 0
    return model


@pytest.fixture
def loaded(target):
    model = reference(target)
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    return model


def follow_recipe(heading, model):
    """Run one section of the recipes on `model`, and return the names that it set."""
    page = PAGES["recipes.md"]
    names = {"model": model, "torch": torch, "transformers": transformers}
    (block,) = page.section(heading)
    run(page, block, names)
    return names


def test_the_chat_recipe(streamed, loaded):
    lengths = []
    streamed.get_input_embeddings().register_forward_hook(
        lambda module, args, output: lengths.append(output.shape[1])
    )
    found = follow_recipe("A chat that keeps its cache", streamed)
    assert found["chat"] == follow_recipe("A chat that keeps its cache", loaded)["chat"]

    _, second_prefill = [length for length in lengths if length > 1]
    reused = len(found["prompt_ids"]) - second_prefill
    assert reused > len(found["chat"][0]["content"])  # This tokenizer has a token for each byte.
    without_cache = loaded.generate(**found["inputs"], max_new_tokens=12)
    assert torch.equal(found["output"], without_cache[0])


def test_the_hooks_recipe(streamed, loaded):
    found = follow_recipe("Hooks and hidden states", streamed)
    expected = follow_recipe("Hooks and hidden states", loaded)
    for name in ("activations", "hidden_states", "guesses", "ablated_logits"):
        torch.testing.assert_close(found[name], expected[name])
    assert not torch.allclose(found["ablated_logits"], streamed(**found["inputs"]).logits)


def test_the_pipeline_recipe(streamed, loaded):
    found = follow_recipe("Pipelines with `batch_size`", streamed)
    assert found["results"] == follow_recipe("Pipelines with `batch_size`", loaded)["results"]
    assert streamed.feed.stats().passes == 5


@pytest.mark.usefixtures("workplace")
def test_the_adapters_recipe(streamed, loaded):
    found = follow_recipe("Several adapters", streamed)
    assert torch.equal(found["mixed"], follow_recipe("Several adapters", loaded)["mixed"])
    assert torch.equal(found["mixed"][1], found["legal"][0])
    assert len(found["mixed"].unique(dim=0)) == 3
    assert streamed.feed.stats().passes == 8


def test_the_architecture_names_files_that_exist():
    source = ROOT / "src" / "layerfeed"
    names = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].text)
    assert len(names) > 40
    assert [name for name in names if not any(source.glob(f"**/{name}"))] == []
