"""`plan` for a batch job: its passes and bytes against real runs, and what its time depends on."""

import json
import random
from types import SimpleNamespace

import psutil
import pytest
import torch

from layerfeed import LayerfeedError, generate_batch, plan, quantize
from layerfeed.cli.main import main, make_parser
from layerfeed.planning import workload
from tests.support.checkpoints import write_llama, write_tokenizer
from tests.support.file_server import FileServer
from tests.support.sentences import write_backbone


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    monkeypatch.setattr(workload, "ENOUGH_SECONDS", 0)
    monkeypatch.setattr(workload, "_SECONDS_FOR_A_PART", 0)


@pytest.fixture(scope="module")
def models(ram):
    kinds = {
        "dense": {"intermediate_size": 1024, "dtype": torch.bfloat16},
        "large cache": {"intermediate_size": 64, "num_key_value_heads": 4},
        "mixture": {"kind": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 1},
        "recurrent": {"kind": "mamba", "state_size": 4},
    }
    folders = {}
    for name, fields in kinds.items():
        folders[name] = write_llama(ram / f"priced-{name}", **fields)
        write_tokenizer(folders[name])
    folders["int4"] = ram / "priced-int4"
    quantize(folders["dense"], folders["int4"])
    return folders


def price_and_run(stream, source, rows, prompt_tokens, new_tokens, **options):
    options = {"device": "cpu", "host_memory": "min"} | options
    planned = plan(source, rows=rows, prompt_tokens=prompt_tokens, new_tokens=new_tokens, **options)
    model = stream(source, **options)
    generator = random.Random(0)
    prompts = [[3 + n, *generator.choices(range(320), k=prompt_tokens - 1)] for n in range(rows)]
    generate_batch(model, prompts, max_new_tokens=new_tokens, eos_token_id=None)
    return planned, model.feed.stats()


@pytest.mark.parametrize("name", ["dense", "mixture", "int4", "recurrent"])
def test_passes_and_bytes_agree_with_the_run(stream, models, name):
    planned, stats = price_and_run(stream, models[name], 48, 8, 5)
    assert (planned.job_rows_at_once, planned.job_passes) == (48, stats.passes)
    # A mixture with random weights favours some experts.
    tolerance = 0.3 if name == "mixture" else 0.15
    assert planned.job_bytes_read == pytest.approx(stats.bytes_read, rel=tolerance)
    assert planned.job_tokens_per_second == pytest.approx(48 * 5 / planned.job_seconds)
    assert planned.job_network_bytes == 0


@pytest.mark.parametrize(("rows", "prompt_tokens", "new_tokens"), [(14, 40, 5), (6, 90, 2)])
def test_rows_that_do_not_fit_together_take_more_passes(
    stream, models, monkeypatch, rows, prompt_tokens, new_tokens
):
    """Nothing is taken from this figure as the model opens, so both see the same room."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1_500_000))
    planned, stats = price_and_run(stream, models["large cache"], rows, prompt_tokens, new_tokens)
    assert planned.job_rows_at_once < rows / 2
    assert stats.passes > 2 * new_tokens
    assert planned.job_passes == pytest.approx(stats.passes, rel=0.25)


def test_the_disk_cache_is_filled_once(stream, models, tmp_path):
    with FileServer(models["dense"]) as server:
        options = {"disk_cache": "1MB", "cache_dir": tmp_path}
        planned, stats = price_and_run(stream, server.url, 4, 8, 6, **options)
    assert planned.job_network_bytes == planned.job_bytes_read
    assert planned.job_network_bytes == pytest.approx(stats.bytes_read, rel=0.15)
    assert planned.job_seconds * planned.link_bytes_per_second > 0.9 * planned.job_network_bytes


def test_a_large_job_is_priced_by_its_groups_of_rows(models):
    """With every weight in memory, a million times the rows take far longer, however noisy."""
    small, large = (
        plan(models["dense"], device="cpu", rows=rows, prompt_tokens=4, new_tokens=3)
        for rows in (1024, 1024 * 10**6)
    )
    assert (large.job_rows_at_once, large.job_passes) == (1024, 3 * 10**6)
    assert large.job_bytes_read == small.job_bytes_read == pytest.approx(small.model_bytes, 0.01)
    assert large.job_bottleneck == "compute"
    assert large.job_seconds > 1000 * small.job_seconds


def test_the_command(models, capsys):
    command = ["plan", str(models["dense"]), "--device", "cpu"]
    assert main([*command, "--rows", "3", "--new-tokens", "2"]) == 0
    table = capsys.readouterr().out
    assert "3 rows, each with 100 tokens of prompt and 2 new" in table
    assert "new tokens/s, limited by" in table
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["job_seconds"] is None
    assert make_parser().parse_args([*command, "--r", "v1"]).revision == "v1"


def test_a_job_that_cannot_be_priced(models, ram_path):
    for size in (0, 1.5, True, "3"):
        with pytest.raises(LayerfeedError, match=r"rows=.* must be a whole number"):
            plan(models["dense"], rows=size)
    with pytest.raises(LayerfeedError, match="does not fit in the"):
        plan(models["dense"], device="cpu", prompt_tokens=10**11)
    with pytest.raises(LayerfeedError, match="BertModel does not generate"):
        plan(write_backbone(ram_path), device="cpu", rows=2)
