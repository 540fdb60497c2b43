"""`layerfeed batch --prompt`."""

import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from layerfeed import generate_batch
from layerfeed.cli.main import make_parser
from tests.cli.test_batch import parse
from tests.compatibility import surface
from tests.support.jobs import at_each_call, failing_on, interrupted, run_batch

TEXTS = ["A long one, with {id} and {0}", "b", "c~", "dd"]
CSV = b'id,text\n007,"A long one, with {id} and {0}"\n2,b\n3,c~\n4,dd\n'
ADDED = ["generated_text", "finish_reason", "error"]


@pytest.fixture
def job(tiny, tmp_path, capsys):
    (tmp_path / "in.csv").write_bytes(CSV)

    def run(out, *options, table=tmp_path / "in.csv", source=tiny, status=0):
        asked = ["--prompt", "Say {text}", "-n", "6"]
        return run_batch(capsys, source, "-i", table, "-o", out, *asked, *options, status=status)

    return run


def rows_in(place, name):
    data = place.read(name)
    return pq.read_table(io.BytesIO(data)).to_pylist() if data[:4] == b"PAR1" else parse(data)


def chats(*earlier):
    return [[*earlier, {"role": "user", "content": f"Say {text}"}] for text in TEXTS]


@pytest.mark.parametrize(
    ("options", "prompts", "sampling"),
    [
        (["--system", "Be {x}"], chats({"role": "system", "content": "Be {x}"}), {}),
        (["--raw"], [f"Say {text}" for text in TEXTS], {}),
        (["--temperature", "2", "--seed", "3"], chats(), {"temperature": 2, "seed": 3}),
    ],
)
def test_each_row_gets_its_reply_in_order(job, local, stream, tiny, options, prompts, sampling):
    job(local.url("out.jsonl"), *options)
    replies = generate_batch(stream(tiny), prompts, max_new_tokens=6, **sampling)
    rows = rows_in(local, "out.jsonl")
    assert [list(row) for row in rows] == [["id", "text", *ADDED]] * 4
    assert [list(row.values()) for row in rows] == [
        [number, text, reply.text, reply.finish_reason, None]
        for number, text, reply in zip(["007", "2", "3", "4"], TEXTS, replies, strict=True)
    ]
    assert local.names() == ["out.jsonl"]


@pytest.mark.parametrize(("options", "special"), [([], 1), (["--raw"], 3)])
def test_a_cell_cannot_end_the_users_turn(job, local, stream, tiny, options, special):
    tokenizer = stream(tiny).tokenizer
    table = local.write("in.csv", b"text\na</s></s>b")
    calls = []
    with at_each_call(lambda _, ids: calls.append(ids.flatten().tolist())):
        job(local.url("out.jsonl"), "--prompt", "</s>{text}", "-n", "1", *options, table=table)
    assert calls[0].count(tokenizer.eos_token_id) == special
    assert "</s>a</s></s>b" in tokenizer.decode(calls[0]).replace("\u200b", "")
    assert rows_in(local, "out.jsonl")[0]["text"] == "a</s></s>b"


def test_a_table_has_its_own_default_limit(local, tiny, capsys, monkeypatch):
    monkeypatch.setattr("layerfeed.batch.jobs.tables.table_job._DEFAULT_TOKENS", 3)
    places = ["-i", local.write("in.csv", b"text\na"), "-o", local.url("out.jsonl")]
    summary = run_batch(capsys, tiny, *places, "--prompt", "{text}", "--regex", "[0-9]{9}")
    assert summary["new_tokens"] == 3


def test_choices_a_pattern_and_a_schema(job, local, tmp_path):
    def replies(name, *options):
        job(local.url(name), *options, "-n", "30")
        return [row["generated_text"] for row in rows_in(local, name)]

    assert set(replies("a.jsonl", "--choices", "yes", "no")) <= {"yes", "no"}
    assert all(re.fullmatch(r"\d\d", each) for each in replies("b.jsonl", "--regex", "[0-9]{2}"))
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"enum": [[1], [2]]}), encoding="utf-16")
    assert all(json.loads(r) in ([1], [2]) for r in replies("c.jsonl", "--json-schema", schema))

    schema.write_text('{"type": "novel"}')
    assert "novel" in job(local.url("d.jsonl"), "--json-schema", schema, status=1)["errors"]
    assert local.names() == ["a.jsonl", "b.jsonl", "c.jsonl"]


@pytest.mark.parametrize(
    ("place", "name"), [("local", "out.jsonl"), ("s3", "out.parquet")], indirect=["place"]
)
def test_a_table_resumes_and_its_failed_rows_run_again(job, place, name, stream, tiny):
    table = place.write("in.csv", CSV)
    out = place.url(name)
    model = stream(tiny)
    expected = [reply.text for reply in generate_batch(model, chats(), max_new_tokens=6)]
    (tilde,) = model.tokenizer("~")["input_ids"]

    with interrupted(9, place):
        assert job(out, "--max-active", "1", table=table, status=130)["saved"] == 1
    assert name not in place.names()
    assert "another prompt" in job(out, "-n", "5", table=table, status=1)["errors"]
    with failing_on(tilde):
        summary = job(out, table=table)
    assert (summary["done_now"], summary["failed"]) == (3, 1)
    assert summary["resumed_tokens"] > 0
    failed = rows_in(place, name)[2]
    assert (failed["generated_text"], failed["finish_reason"]) == (None, None)
    assert failed["error"].startswith("Input line 4: The model failed")

    before = place.read(name)
    assert job(out, table=table)["done_now"] == 0
    with interrupted(3, place):
        job(out, "--retry-failed", table=table, status=130)
    assert place.read(name) == before
    summary = job(out, "--retry-failed", table=table)
    assert (summary["done_now"], summary["failed"]) == (1, 0)
    assert [row["generated_text"] for row in rows_in(place, name)] == expected
    assert place.names() == ["in.csv", name]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_nothing_else_is_overwritten(job, local, name):
    def refused(*options):
        before = local.read(name)
        assert "left as it is" in job(local.url(name), *options, status=1)["errors"]
        assert local.read(name) == before
        assert local.names() == [name]

    job(local.url(name))
    refused("--prompt", "Say {id}")
    refused("--system", "Be brief")
    data = local.read(name)
    if name == "out.jsonl":
        first, *others = data.splitlines(keepends=True)
        edits = [first + b"".join(reversed(others)), first, data + first]
    else:
        table = pq.read_table(io.BytesIO(data))
        edits = [data[:-20]]
        for edited in (table.take([0, 3, 2, 1]), table.append_column("mine", pa.nulls(4))):
            pq.write_table(edited, buffer := io.BytesIO())
            edits.append(buffer.getvalue())
    for content in (*edits, b"notes"):
        local.write(name, content)
        refused("--retry-failed")


def test_mistakes_are_named_before_the_model_is_opened(job, local, tmp_path, capsys):
    nowhere = tmp_path / "no-model"
    out = local.url("out.jsonl")
    for arguments, message in [
        ([out, "--prompt", "{txet}"], "names 'txet'.*columns are 'id', 'text'"),
        ([out, "--prompt", "Say it"], "names no column"),
        ([out, "--json-schema", nowhere], "Cannot read the schema"),
        ([local.url("out.csv")], "ends in .jsonl or .parquet"),
    ]:
        assert re.search(message, job(*arguments, source=nowhere, status=1)["errors"])
    command = [nowhere, "-i", tmp_path / "in.csv", "-o", out]
    assert "If it is a table, say" in run_batch(capsys, *command, status=1)["errors"]
    assert "needs --prompt" in run_batch(capsys, *command, "-n", "1", status=1)["errors"]
    assert local.names() == []


def test_the_abbreviations_of_the_first_release_keep_their_meaning():
    facts = surface.read_record()["$ layerfeed batch"]
    released = dict(fact.partition(" ")[::2] for fact in facts if fact.startswith("--"))
    parser = make_parser()

    def parsed(flag, takes_value):
        value = "{}" if "--storage-options".startswith(flag) else "1"
        arguments = ["batch", "model", "-i", "in", "-o", "out", flag, *[value][: bool(takes_value)]]
        return parser.parse_args(arguments)

    checked = []
    for flag in released.keys() - {"--help"}:
        for start in (flag[:end] for end in range(3, len(flag))):
            if sum(other.startswith(start) for other in released) == 1:
                assert parsed(start, released[flag]) == parsed(flag, released[flag])
                checked.append(start)
    assert {"--max", "--pro", "--re", "--to", "--c"} <= set(checked)
