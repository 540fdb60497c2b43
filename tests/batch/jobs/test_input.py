"""Reading a file of requests. Stored outputs hold its digest, so that must never change."""

import codecs
import hashlib

import pytest

from layerfeed import LayerfeedError
from layerfeed.batch.jobs.input import Input

ROWS = ['{"custom_id": "café"}\n', '{"custom_id": "a\u2028b"}\n', '{"custom_id": 3}\n']
PLAIN = "".join(ROWS)
FORMS = {
    "plain": PLAIN.encode(),
    "no last line end": PLAIN.encode().rstrip(),
    "CRLF, blank lines and indents": PLAIN.replace("\n", " \r\n\r\n\t").encode(),
    "UTF-8 with a mark": PLAIN.encode("utf-8-sig"),
    "UTF-16 LE": codecs.BOM_UTF16_LE + PLAIN.encode("utf-16-le"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "joined UTF-8 files": b"".join(row.encode("utf-8-sig") for row in ROWS),
    "joined UTF-16 files": b"".join(row.encode("utf-16") for row in ROWS),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.jsonl"


def open_with(path, data):
    path.write_bytes(data)
    return Input(str(path), {})


def lines_of(requests):
    return list(requests.lines(bytearray(requests.count)))


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_saving_gives_the_same_rows_and_digest(path, form):
    requests = open_with(path, FORMS[form])
    assert [line.custom_id for line in lines_of(requests)] == ["café", "a\u2028b", 3]
    assert requests.digest == hashlib.sha256(PLAIN.encode()).digest()


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ('{"custom_id": "café"}'.encode("latin-1"), "not UTF-8"),
        ('\u00a0{"custom_id": "x"}'.encode(), "not valid JSON"),
        (b"\x1c", "not valid JSON"),
        (codecs.BOM_UTF8 + b'{"custom_id": "x"}', "not valid JSON"),
    ],
)
def test_a_bad_row_counts_in_the_digest_as_it_is(path, row, fault):
    data = row + b"\n" + PLAIN.encode()
    requests = open_with(path, codecs.BOM_UTF8 + data)
    bad, *others = lines_of(requests)
    assert fault in bad.fault
    assert [line.fault for line in others] == [None] * 3
    assert requests.digest == hashlib.sha256(data).digest()


@pytest.mark.parametrize("later", [ROWS[:2], ROWS * 2, ROWS[::-1]], ids=["less", "more", "other"])
def test_an_input_that_changes_during_the_job(path, later):
    requests = open_with(path, PLAIN.encode())
    path.write_bytes("".join(later).encode())
    with pytest.raises(LayerfeedError, match="changed while the job ran"):
        lines_of(requests)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PLAIN.replace("\n", "\r"), "CR alone"),
        ('[{"custom_id": "a"}, {"custom_id": "b"}]', "a JSON list.*jq"),
        ('[\n{"custom_id": "a"},\n{"custom_id": "b"}\n]', "a JSON list.*jq"),
        ('{\n"custom_id": "a"\n}', "Each line must be one whole request"),
    ],
)
def test_json_that_is_not_in_lines_is_refused_with_the_cause(path, data, cause):
    with pytest.raises(LayerfeedError, match=cause):
        open_with(path, data.encode())
