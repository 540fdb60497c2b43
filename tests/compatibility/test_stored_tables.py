"""The first version of a table's output and of saved tokens. The fixture is never written again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.checkpoints import write_tokenizer
from tests.support.jobs import run_batch

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def job(tmp_path, capsys):
    shutil.copytree(FIXTURES / "batch-table-v1", tmp_path, dirs_exist_ok=True)
    model = shutil.copytree(FIXTURES / "quantized" / "gptq", tmp_path / "model")
    write_tokenizer(model)

    def run(name):
        places = ["-i", tmp_path / "in.csv", "-o", tmp_path / name]
        return run_batch(capsys, model, *places, "--prompt", "SAY{text}", "--raw", "-n", "6")

    return run


@pytest.mark.parametrize("name", ["finished.jsonl", "finished.parquet"])
def test_a_finished_table_is_known_as_the_jobs_own(job, name):
    summary = job(name)
    assert (summary["saved"], summary["done_now"]) == (3, 0)


def test_an_unfinished_table_resumes_from_its_rows_and_tokens(job, tmp_path):
    summary = job("unfinished.jsonl")
    assert (summary["done_now"], summary["resumed_tokens"]) == (2, 4)
    found, expected = (
        list(map(json.loads, (tmp_path / name).read_bytes().splitlines()))
        for name in ("unfinished.jsonl", "finished.jsonl")
    )
    assert found == expected
