"""`plan`, the timeline and the notebook."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from layerfeed import LayerfeedError, pack, plan
from layerfeed.cli.main import main
from tests.support.checkpoints import bytes_per_pass, greedy, weight_bytes, write_llama
from tests.support.file_server import FileServer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "plain"
    write_llama(folder, num_hidden_layers=12, intermediate_size=3200, dtype=torch.bfloat16)
    pack(folder, folder.with_name("packed"))
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", {"host_memory": "8MB"}),
        ("plain", {"host_memory": "min", "exact": True}),
        ("plain", {"host_memory": "3MB", "disk_cache": "6MB"}),
        ("packed", {"host_memory": "6MB"}),
        ("packed", {"host_memory": "3MB", "disk_cache": "4MB"}),
    ],
)
def test_the_plan_agrees_with_the_run(stream, folder, tmp_path, name, options):
    options |= {"device": "cpu", "cache_dir": tmp_path / "cache"}
    with FileServer(folder.with_name(name)) as server:
        planned = plan(server.url, **options)
        assert sum(len(request.range) for request in server.requests) < weight_bytes(folder) / 2
        assert list(tmp_path.iterdir()) == []
        model = stream(server.url, **options)
        first_token_bytes = sum(file.stat().st_size for file in server.folder.iterdir())
        later_token_bytes = bytes_per_pass(model)
        requests = model.feed.stats().requests
        bytes_per_pass(model)
        per_pass = (model.feed.stats().requests - requests) / 13
    assert planned.bytes_per_token == pytest.approx(later_token_bytes, rel=0.05)
    assert planned.first_token_network_bytes == pytest.approx(first_token_bytes, rel=0.05)
    # However fast the link was found to be, each time must allow for the bytes that came over it.
    assert planned.first_token_seconds * planned.link_bytes_per_second > 0.95 * first_token_bytes
    assert planned.seconds_per_token * planned.link_bytes_per_second > 0.9 * later_token_bytes
    assert planned.requests_per_token == pytest.approx(per_pass, rel=0.1)
    assert planned.host_bytes == model.feed.stats().host_bytes
    assert planned.model_bytes == weight_bytes(folder)
    assert "charge for every byte" in str(planned)


def test_the_least_memory_works(stream, folder):
    planned = plan(folder, device="cpu")
    assert (planned.bytes_per_token, planned.bottleneck) == (0, "compute")
    assert planned.kept_on_host == weight_bytes(folder)
    assert "charge" not in str(planned)
    assert greedy(stream(folder, host_memory=planned.least_host_memory)).shape == (2, 16)
    with pytest.raises(LayerfeedError, match="too small"):
        plan(folder, device="cpu", host_memory=planned.least_host_memory - 1)


def test_the_command(folder, capsys):
    assert main(["plan", str(folder), "--host-memory", "4MB", "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["host_bytes"] <= 4_000_000
    assert main(["plan", str(folder)]) == 0
    assert "Would help most" in capsys.readouterr().out


def test_trace(tiny, tmp_path):
    pack(tiny, tmp_path / "packed")
    path = tmp_path / "trace.json"
    command = ["generate", str(tmp_path / "packed"), "hi", "-n", "3", "--host-memory", "400kB"]
    assert main([*command, "--device", "cpu", "--trace", str(path)]) == 0
    spans = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["cat"] for span in spans} >= {"read", "decode", "compute", "pass"}
    assert [span["name"] for span in spans if span["cat"] == "pass"] == [
        "pass 1",
        "pass 2",
        "pass 3",
    ]
    spans.sort(key=lambda span: (span["tid"], span["ts"]))
    for one, other in itertools.pairwise(spans):  # Perfetto drops spans that overlap on a track.
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"] + 1e-3
    assert main([*command, "--trace", str(tmp_path / "absent" / "trace.json")]) == 1


@pytest.mark.hub
def test_the_notebook(tmp_path, monkeypatch, capsys):
    cells = json.loads((Path(__file__).parents[2] / "examples" / "colab.ipynb").read_text())[
        "cells"
    ]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = {}
    for cell in code:
        if not cell.startswith("%"):
            small = cell.replace("SmolLM2-1.7B", "SmolLM2-135M").replace("epochs=10", "epochs=1")
            exec(small, names)
    assert "Paris" in capsys.readouterr().out
    assert (tmp_path / "trace.json").exists()
    assert (tmp_path / "my-adapter" / "adapter_config.json").exists()
