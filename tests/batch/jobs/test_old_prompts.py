"""Jobs that commit ae5d6c3 left half finished."""

import json
from pathlib import Path

import pytest

from layerfeed.cli.main import main
from tests.support.old_jobs import write_job

OUTPUTS = Path(__file__).parents[2] / "fixtures" / "batch-v1-chats"


def half_finished(folder, name):
    saved = (OUTPUTS / f"{name}.jsonl").read_bytes()
    (folder / "out.jsonl").write_bytes(saved)
    return write_job(folder, name), saved


def rows_in(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "arguments-as-object",
        "adapter-with-the-same-tokenizer",
        "texts-with-an-adapters-template",
    ],
)
def test_one_whose_prompts_were_right_resumes(tmp_path, name):
    command, saved = half_finished(tmp_path, name)
    assert main(command) == 0
    assert (tmp_path / "out.jsonl").read_bytes().startswith(saved)
    _, old, new = rows_in(tmp_path)  # The last two requests are the same.
    assert new["id"] == old["id"].removesuffix("1") + "2"
    for field in ("choices", "usage"):
        assert new["response"]["body"][field] == old["response"]["body"][field]


@pytest.mark.parametrize(
    "name", ["template-of-parts", "arguments-as-json", "adapters-template", "processors-template"]
)
def test_one_whose_prompts_were_wrong_is_refused(tmp_path, name, capsys):
    command, saved = half_finished(tmp_path, name)
    assert main(command) == 1
    assert "built the prompt of input line 2 wrongly" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == saved

    # The cure works, and the output that it gives is not taken for an old one.
    (tmp_path / "out.jsonl").unlink()
    assert main(command) == main(command) == 0
    assert [row["error"] for row in rows_in(tmp_path)] == [None] * 3


def test_the_old_output_of_another_job_is_refused_as_that(tmp_path, capsys):
    command, _ = half_finished(tmp_path, "template-of-parts")
    assert main([*command, "--dtype", "bfloat16"]) == 1
    assert "another input, model, adapter or dtype" in capsys.readouterr().err
