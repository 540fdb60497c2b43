"""Saving results, and finding them again."""

import codecs
import errno
import json
from contextlib import closing

import pytest

from layerfeed import LayerfeedError
from layerfeed.batch.jobs.output import open_output

JOB = "0123456789abcdef"


def opened(place):
    return closing(open_output(str(place), {}, JOB, total=3))


def row(index, error=None):
    return json.dumps({"id": f"batch_req_v1_{JOB}_{index}", "error": error}).encode() + b"\n"


def test_a_second_job_is_kept_out_until_the_first_closes(tmp_path):
    pytest.importorskip("fcntl")
    path = tmp_path / "out.jsonl"
    with opened(path) as first:
        first.save([row(0)])
        with pytest.raises(LayerfeedError, match="Another process is writing"):
            opened(path)
    with opened(path) as second:
        assert second.count == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_drive_without_locks_gives_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with opened(tmp_path / "out.jsonl") as output:
        output.save([row(0)])
    assert (tmp_path / "out.jsonl").read_bytes() == row(0)
    assert "Cannot lock" in caplog.text


def test_an_output_that_an_editor_saved_again_resumes(tmp_path):
    path = tmp_path / "out.jsonl"
    edited = codecs.BOM_UTF8 + row(0).replace(b"\n", b"\r\n\r\n") + row(2, "bad").rstrip()
    path.write_bytes(edited)
    with opened(path) as output:
        assert (list(output.saved), output.failures) == ([1, 0, 1], 1)
        output.save([row(1)])
    assert path.read_bytes() == edited + b"\n" + row(1)


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_an_output_in_another_encoding_is_left_alone(tmp_path, encoding):
    path = tmp_path / "out.jsonl"
    data = (row(0, "e") + row(1)).decode().replace('"e"', '"é"').encode(encoding)
    path.write_bytes(data)
    with pytest.raises(LayerfeedError, match="left as it is"):
        opened(path)
    assert path.read_bytes() == data


def test_the_parts_of_two_workers_are_joined_with_each_row_once(s3):
    bucket = s3.new_bucket()
    s3.put(bucket, f"out.jsonl.parts/v1_{JOB}_0a.jsonl", codecs.BOM_UTF8 + row(0) + row(1))
    s3.put(bucket, f"out.jsonl.parts/v1_{JOB}_0b.jsonl", row(1))
    with opened(f"s3://{bucket}/out.jsonl") as output:
        output.save([row(2)])
        output.finish()
    (joined,) = s3.client.list_objects_v2(Bucket=bucket)["Contents"]
    data = s3.client.get_object(Bucket=bucket, Key=joined["Key"])["Body"].read()
    assert sorted(data.splitlines(keepends=True)) == [row(0), row(1), row(2)]
