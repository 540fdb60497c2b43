"""Reading tables as people save them, and writing them again."""

import codecs
import datetime
import decimal
import gzip
import json
import random
import tracemalloc
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from layerfeed import LayerfeedError
from layerfeed.batch.jobs.output import open_output
from layerfeed.batch.jobs.tables.forms import saved_line
from layerfeed.batch.jobs.tables.table import Table
from layerfeed.batch.jobs.tables.table_job import form_for
from layerfeed.batch.jobs.tables.template import Template

PLAIN = 'id,text\n007,"Café, ""good"""\n2,"a;b\t{id}"\n'
PROMPTS = ['007: Café, "good"', "2: a;b\t{id}"]
FORMS = {
    "plain.csv": PLAIN,
    "CAPITALS.CSV": PLAIN.replace("id,text", "ID ,Text "),
    "crlf.csv": PLAIN.replace("\n", "\r\n"),
    "cr.csv": PLAIN.replace("\n", "\r"),
    "blank-rows.csv": PLAIN.replace("\n", "\n\n  \n,\n"),
    "last-separator.csv": PLAIN.replace("\n", ",\n"),
    "spaces.csv": 'id, text\n007, "Café, ""good"""\n2, "a;b\t{id}"\n',
    "semicolons.csv": 'sep=;\nid;text\n007;"Café, ""good"""\n2;"a;b\t{id}"',
    "title.csv": f"Reviews,\n,\n{PLAIN}",
    "fenced.csv": f"```csv\n{PLAIN}```\n",
    "pandas.csv": ',id,text\n0,007,"Café, ""good"""\n1,2,"a;b\t{id}"\n',
    "marked.csv": PLAIN.encode("utf-8-sig"),
    "excel.txt": 'id\ttext\r\n007\t"Café, ""good"""\r\n2\t"a;b\t{id}"\r\n'.encode("utf-16"),
    "packed.csv.gz": gzip.compress(PLAIN.encode()),
    "lines.jsonl": codecs.BOM_UTF8
    + '{"id": "007", "text": "Café, \\"good\\""}\r\n\r\n{"text": "a;b\\t{id}", "id": 2}'.encode(),
}


def opened(path, prompt="{id}: {text}", output=None):
    return closing(Table(str(path), {}, output and str(output), Template(prompt)))


def written(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def prompts_in(path, prompt="{id}: {text}"):
    with opened(path, prompt) as table:
        return [line.fault or line.fields["prompt"] for line in table.lines(bytearray(table.count))]


def through(path, out, prompt="{text}"):
    """Save each row's prompt as its reply, in a random order, and finish the output."""
    with opened(path, prompt, out) as table:
        form = form_for(str(out))(table, str(out))
        with closing(open_output(str(out), {}, "ab", table.count, form)) as output:
            lines = list(table.lines(output.saved))
            random.Random(0).shuffle(lines)
            results = {line.index: [line.fields["prompt"], "stop", None] for line in lines}
            output.save([saved_line(output.row_id(index), results[index]) for index in results])
            output.finish()
    return out


@pytest.mark.parametrize("name", FORMS)
def test_each_way_of_saving_gives_the_same_prompts(tmp_path, name):
    assert prompts_in(written(tmp_path, name, FORMS[name])) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("unquoted.tsv", 'text\tn\n"Good" film\t1\n5" disk\t2\n', ['"Good" film', '5" disk']),
        ("stray.tsv", 'n\ttext\n1\t"Good\n2\tb\n3\tdisk 5"\n', ['"Good', "b", 'disk 5"']),
        ("quoted.tsv", 'n\ttext\n1\t"a\tb\nc"\n', ["a\tb\nc"]),
        ("german.csv", 'text\r\nGut, aber teuer\r\n"a;b"\r\n', ["Gut, aber teuer", "a;b"]),
        ("one.csv", 'text\n a;b \n\n""\n"two\nlines"\n', [" a;b ", "", "two\nlines"]),
        ("long.csv", "text\n" + "a" * 200_000, ["a" * 200_000]),
        ("kinds.jsonl", '{"text": [1, "é"]}\n{"text": true}', ['[1, "é"]', "true"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_cell_goes_into_the_prompt_as_it_is(tmp_path, name, content, expected):
    assert prompts_in(written(tmp_path, name, content), "{text}") == expected


def test_braces_and_missing_values(tmp_path):
    path = written(tmp_path, "in.jsonl", '{"a.b": "{c}", "c": 1}\n{"c": "\\\\1"}\n{"c": null}')
    *filled, fault = prompts_in(path, '{{"x": {a.b}}} {c} {')
    assert filled == ['{"x": {c}} 1 {', '{"x": } \\1 {']
    assert "no value for 'a.b' or 'c'" in fault


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "id,text\n1,a\n2,b, c\n", "Line 3 .* has 3 cells"),
        ("in.csv", 'id,text\n1,"a\n2,b\n', "Line 2 .* does not end"),
        ("in.csv", "id,text\n1,é".encode("cp1252"), "Line 2 .* not UTF-8"),
        ("in.csv", "id,text\n1,a".encode("utf-16-le"), "Line 1 .* not UTF-8"),
        ("in.csv", "id,text,text\n1,a,b", "two columns named 'text'"),
        ("in.csv", "id,text,error\n1,a,b", "column named 'error'"),
        ("in.csv", "number,review\nid,text\n1,a", "columns are 'number', 'review'"),
        ("in.csv", "id,text\n", "has no rows"),
        ("in.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("in.parquet", b"PAR1 and no more", "not Parquet"),
        ("in.json", '[{"id": 1, "text": "a"}]', "JSON list"),
        ("in.jsonl", '{"id": 1, "text": "a"}\n{"id"', "Line 2 .* not valid JSON"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(LayerfeedError, match=message):
        opened(written(tmp_path, name, content))


def test_a_table_that_changes_during_the_job(tmp_path):
    path = written(tmp_path, "in.csv", PLAIN)
    with opened(path) as table:
        path.write_text(PLAIN.replace("007", "008"), encoding="utf-8")
        with pytest.raises(LayerfeedError, match="changed while the job ran"):
            list(table.chunks())


TYPED = {
    "text": pa.array(["a", "b"]).dictionary_encode(),
    "small": pa.array([1, None], pa.int8()),
    "price": pa.array([decimal.Decimal("1.50"), None]),
    "day": pa.array([datetime.date(2024, 1, 31), None]),
    "moment": pa.array([1, None], pa.timestamp("ns")),
    "nested": pa.array([{"scores": [float("nan"), 1.0]}, None]),
    "image": pa.array([b"\xff", None]),
}


def test_parquet_keeps_its_types_or_becomes_strict_json(tmp_path):
    source = tmp_path / "in.parquet"
    pq.write_table(pa.table(TYPED), source, row_group_size=1)
    found = pq.read_table(through(source, tmp_path / "out.parquet"))
    assert found.schema.types[:-3] == pq.read_schema(source).types
    assert found.column("moment").equals(pq.read_table(source).column("moment"))
    assert found.column("generated_text").to_pylist() == ["a", "b"]

    first, _ = through(source, tmp_path / "out.jsonl").read_text().splitlines()
    assert list(json.loads(first).values())[:-3] == [
        *("a", 1, "1.50", "2024-01-31", "1970-01-01 00:00:00.000000001"),
        *({"scores": [None, 1.0]}, "/w=="),
    ]


def test_nested_times_need_no_pandas_and_decimals_have_no_exponent(tmp_path):
    nanoseconds = pa.timestamp("ns")
    columns = {
        "a": pa.array([{"at": [1]}], pa.struct({"at": pa.list_(nanoseconds)})),
        "b": pa.array([[("at", 1)]], pa.map_(pa.string(), nanoseconds)),
        "c": pa.array([[2**58]], pa.large_list(pa.timestamp("us"))),
        "d": pa.array([decimal.Decimal(0)], pa.decimal128(10, 8)),
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    (prompt,) = prompts_in(tmp_path / "in.parquet", "{a}|{b}|{c}|{d}")
    moment = '"1970-01-01 00:00:00.000000001"'
    far = '["11103-08-29 17:22:31.711744"]'
    assert prompt.split("|") == [f'{{"at": [{moment}]}}', f'[["at", {moment}]]', far, "0.00000000"]


def test_true_among_fractions_does_not_become_a_number(tmp_path):
    source = written(tmp_path, "in.jsonl", '{"text": 1.5}\n{"text": true}')
    found = pq.read_table(through(source, tmp_path / "out.parquet"))
    assert found.column("text").to_pylist() == ["1.5", "true"]


def test_json_gets_types_that_hold_every_row(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("layerfeed.batch.jobs.tables.parquet_form._GROUP_BYTES", 1)
    rows = [{"text": str(n), "number": n, "mixed": n, "huge": 2**60 + 1} for n in range(600)]
    rows[-1] = {"text": "last", "number": 0.5, "mixed": "x", "huge": 0.5, "empty": {}, "late": [1]}
    source = written(tmp_path, "in.jsonl", "\n".join(map(json.dumps, rows)))
    found = pq.read_table(through(source, tmp_path / "out.parquet")).to_pydict()
    assert found["generated_text"] == found["text"] == [row["text"] for row in rows]
    ends = {name: found[name][-2:] for name in ("number", "mixed", "huge", "empty", "late")}
    assert ends == {
        "number": [598, 0.5],
        "mixed": ["598", "x"],
        "huge": [str(2**60 + 1), "0.5"],
        "empty": [None, "{}"],
        "late": [None, [1]],
    }
    assert caplog.text.count("is saved as text") == 3


def test_a_folder_of_parquet_files_with_the_output_inside(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "n": pa.array([1], pa.int8())}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"n": [300], "text": ["b"], "more": [True]}), tmp_path / "1.parquet")
    out = tmp_path / "out.parquet"
    written(tmp_path, "out.parquet.layerfeed-tokens", "{}")
    for _ in range(2):
        found = pq.read_table(through(tmp_path, out)).to_pydict()
        assert (found["n"], found["more"]) == ([1, 300], [None, True])

    pq.write_table(pa.table({"text": ["c"], "n": ["many"]}), tmp_path / "2.parquet")
    with pytest.raises(LayerfeedError, match="differ in the type"):
        through(tmp_path, out)


def test_parquet_is_read_a_little_at_a_time(tmp_path):
    """All its rows are in one group, as pandas writes up to a million."""
    texts = [f"{number:08}" * 250 for number in range(20_000)]
    path = tmp_path / "in.parquet"
    pq.write_table(pa.table({"text": texts}), path, compression="none")
    with opened(path, "{text}") as table:
        before = pa.total_allocated_bytes()
        tracemalloc.start()  # What pyarrow reads from a file of Python's is not in its own count.
        try:
            in_arrow = max(pa.total_allocated_bytes() for _ in table.chunks()) - before
            _, in_python = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert max(in_arrow, in_python) < path.stat().st_size / 2


def test_a_row_that_fails_again_gets_its_new_error(tmp_path):
    out = tmp_path / "out.jsonl"
    with opened(written(tmp_path, "in.csv", "text\na"), "{text}") as table:
        form = form_for(str(out))(table, str(out))
        for error in ("old", "new"):
            with closing(open_output(str(out), {}, "ab", 1, form)) as output:
                output.retry_failed()
                output.save([saved_line(output.row_id(0), [None, None, error])])
                output.finish()
            assert json.loads(out.read_bytes())["error"] == error


def test_a_second_job_is_kept_out_and_a_cut_row_is_dropped(tmp_path):
    pytest.importorskip("fcntl")
    source = written(tmp_path, "in.csv", PLAIN)
    out = tmp_path / "out.jsonl"
    with opened(source) as table:
        form = form_for(str(out))(table, str(out))
        with closing(open_output(str(out), {}, "ab", 2, form)) as output:
            output.save([saved_line(output.row_id(1), ["kept", "stop", None])])
            with pytest.raises(LayerfeedError, match="Another process is writing"):
                through(source, out)
    with (tmp_path / "out.jsonl.layerfeed-rows").open("ab") as journal:
        journal.write(b'{"id": "batch_req_v1_ab_0", "gen')
    rows = map(json.loads, through(source, out, "{id}").read_text().splitlines())
    assert [row["generated_text"] for row in rows] == ["007", "kept"]
