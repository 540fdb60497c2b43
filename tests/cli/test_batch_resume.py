"""A job that stops goes on from the tokens that it had, and can run its failed rows again."""

import json
import shutil

import pytest

from layerfeed import embed
from tests.cli.test_batch import choices, jsonl, parse, text
from tests.support.checkpoints import edit_json
from tests.support.jobs import (
    at_each_call,
    failing_on,
    interrupted,
    run_batch,
    wait_until,
)
from tests.support.sentences import write_backbone, write_old_files

ROWS = [
    text("greedy", prompt=[5, 6], max_tokens=12),
    text("short", prompt=[5, 7], max_tokens=2),
    text("drawn", prompt=[8, 9], max_tokens=12, temperature=2, seed=1, n=2),
    text("scored", prompt=[8, 6], max_tokens=12, logprobs=2),
]


@pytest.fixture(scope="module")
def endless(tiny, ram):
    """A model whose replies all run to their limit."""
    folder = shutil.copytree(tiny, ram / "endless-for-jobs")
    edit_json(folder / "generation_config.json", suppress_tokens=[2])
    return folder


@pytest.fixture
def job(endless, tmp_path, capsys):
    def run(out, *options, rows=ROWS, source=endless, status=0):
        (tmp_path / "in.jsonl").write_bytes(jsonl(rows))
        places = ["-i", tmp_path / "in.jsonl", "-o", out]
        return run_batch(capsys, source, *places, *options, status=status)

    return run


def replies(data):
    """Each choice's text, and its log-probabilities in a form that allows for rounding."""
    found = {}
    for row in parse(data):
        for choice in row["response"]["body"]["choices"]:
            scores = (choice["logprobs"] or {}).get("token_logprobs", [])
            found[row["custom_id"], choice["index"]] = choice["text"], scores
    return found


@pytest.fixture
def expected(job, tmp_path):
    job(tmp_path / "whole.jsonl")
    found = replies((tmp_path / "whole.jsonl").read_bytes())
    assert len(found) == 5
    return {key: (text, pytest.approx(scores, abs=1e-4)) for key, (text, scores) in found.items()}


def test_the_summary_counts_as_the_rows_do(job, local, endless):
    summary = job(local.url("out.jsonl"), "--host-memory", "min")
    usages = [row["response"]["body"]["usage"] for row in parse(local.read("out.jsonl"))]
    assert summary["prompt_tokens"] == sum(usage["prompt_tokens"] for usage in usages) == 8
    assert summary["new_tokens"] == sum(usage["completion_tokens"] for usage in usages) == 50
    assert summary["tokens_per_second"] == pytest.approx(58 / summary["seconds"])
    assert (summary["rows"], summary["saved"], summary["failed"]) == (4, 4, 0)
    assert summary["passes"] == 12
    assert summary["bytes_read"] > 100_000 * 12
    assert "8 prompt tokens and 50 new ones, at " in summary["errors"]


def test_after_ctrl_c_no_token_is_made_again(job, place, expected):
    out = place.url("out.jsonl")
    made = 0
    for call in (5, 3):
        with interrupted(call, place):
            stopped = job(out, status=130)
        assert not stopped["complete"]
        made += stopped["new_tokens"]
        assert len(place.files_of_tokens()) == 1

    summary = job(out)
    assert made + summary["new_tokens"] == 50
    assert summary["resumed_tokens"] == made - 2  # The short row has been saved.
    assert summary["passes"] <= 12 - 4 - 2
    assert replies(place.read("out.jsonl")) == expected
    assert place.names() == ["out.jsonl"]


def test_tokens_are_saved_without_a_signal(job, local, expected):
    def crash(number, _):
        if number == 7:
            wait_until(local.files_of_tokens)
            raise RuntimeError("CUDA error: the device has gone")

    with at_each_call(crash):
        job(local.url("out.jsonl"), status=1)
    assert job(local.url("out.jsonl"))["resumed_tokens"] > 0
    assert replies(local.read("out.jsonl")) == expected


def test_a_damaged_or_foreign_file_of_tokens_is_not_used(job, local, expected):
    name = "out.jsonl.layerfeed-tokens"
    with interrupted(5, local):
        job(local.url("out.jsonl"), status=130)
    sound = local.read(name)
    fields = json.loads(sound)
    fields["rows"][0]["token_ids"][0] += 1
    of_another_job = sound.replace(fields["job"].encode(), b"0" * 16)
    for data in (sound[:-9], json.dumps(fields).encode(), of_another_job, b"[]"):
        local.write("out.jsonl", b"")
        local.write(name, data)
        summary = job(local.url("out.jsonl"))
        assert summary["resumed_tokens"] == 0
        assert "is damaged, or is of another job" in summary["errors"]
        assert replies(local.read("out.jsonl")) == expected
        assert local.names() == ["out.jsonl"]


def test_failed_rows_run_again_and_a_stop_meanwhile_loses_nothing(job, place):
    rows = [
        text("good", prompt=[5, 6], max_tokens=2),
        text("first", prompt=[5, 99], max_tokens=1),
        text("second", prompt=[99, 7], max_tokens=8, n=2),
        text("never", max_tokens=0),
    ]
    out = place.url("out.jsonl")
    with failing_on(99):
        assert job(out, rows=rows)["failed"] == 3
    (good,) = [line for line in place.read("out.jsonl").splitlines() if b'"good"' in line]
    assert job(out, rows=rows)["done_now"] == 0

    with interrupted(4, place):
        job(out, "--retry-failed", rows=rows, status=130)
    assert good in place.read("out.jsonl").splitlines()
    job(out, rows=rows)
    assert "first" in choices(row for row in parse(place.read("out.jsonl")) if not row["error"])

    summary = job(out, "--retry-failed", rows=rows)
    assert (summary["saved"], summary["failed"]) == (4, 1)
    saved = parse(place.read("out.jsonl"))
    assert sorted(row["custom_id"] for row in saved) == ["first", "good", "never", "second"]
    assert [row["custom_id"] for row in saved if row["error"]] == ["never"]
    assert good in place.read("out.jsonl").splitlines()
    assert place.names() == ["out.jsonl"]


def embedding(name, given):
    return {"custom_id": name, "url": "/v1/embeddings", "body": {"input": given}}


def vectors_of(row):
    return [each["embedding"] for each in row["response"]["body"]["data"]]


def test_rows_for_embeddings_run_beside_the_others(job, local, stream, endless):
    rows = [embedding("two", ["a", "bc"]), ROWS[1], {"custom_id": "bare", "body": {"input": "a"}}]
    summary = job(local.url("out.jsonl"), rows=rows)
    saved = {row["custom_id"]: row for row in parse(local.read("out.jsonl"))}
    expected = embed(stream(endless), ["a", "bc", "a"])
    found = vectors_of(saved["two"]) + vectors_of(saved["bare"])
    assert found == [pytest.approx(vector, abs=1e-5) for vector in expected.tolist()]
    used = sum(row["response"]["body"]["usage"]["total_tokens"] for row in saved.values())
    assert (summary["failed"], summary["tokens"], summary["new_tokens"]) == (0, used, 2)


def test_a_model_that_only_embeds(job, local, ram_path):
    encoder = write_old_files(write_backbone(ram_path / "encoder"))
    refused = job(local.url("out.jsonl"), source=encoder, status=1)
    assert "does not generate text" in refused["errors"]
    assert local.names() == []

    job(local.url("out.jsonl"), source=encoder, rows=[ROWS[0], embedding("one", "a")])
    error, answer = parse(local.read("out.jsonl"))
    assert "does not generate text" in error["error"]["message"]
    assert len(vectors_of(answer)) == 1

    edit_json(encoder / "1_Pooling/config.json", pooling_mode="cls")
    rows = [ROWS[0], embedding("one", "a")]
    assert "another" in job(local.url("out.jsonl"), source=encoder, rows=rows, status=1)["errors"]
