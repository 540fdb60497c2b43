"""Saving results, and finding them again."""

import codecs
import errno
import json
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from layerfeed import LayerfeedError
from layerfeed.batch.jobs.output import open_output
from layerfeed.storage import destination
from layerfeed.storage.mounts import Partition
from tests.support.fault_proxy import FaultProxy, error_reply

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


def test_where_a_lock_would_keep_readers_out_it_is_on_another_file(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr("layerfeed.batch.jobs.saving.locked_file._LOCKS_KEEP_READERS_OUT", True)
    path = tmp_path / "out.jsonl"
    with opened(path) as first, path.open("rb") as reader:
        first.save([row(0)])
        fcntl.flock(reader, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(LayerfeedError, match="Another process is writing"):
            opened(path)
    with opened(path) as second:
        assert second.count == 1


def test_an_output_on_mountpoint_is_refused_before_it_is_made(tmp_path, monkeypatch):
    table = [Partition("mountpoint-s3", str(tmp_path), "fuse", "rw")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: table)
    with pytest.raises(LayerfeedError, match=r"cannot append.*s3://"):
        opened(tmp_path / "out.jsonl")
    assert not list(tmp_path.iterdir())
    table[0] = table[0]._replace(device="drive")
    with opened(tmp_path / "out.jsonl") as output:
        output.save([row(0)])


@pytest.fixture
def shared(s3):
    """An output in a bucket, which `open_slow` reaches through a proxy."""
    bucket = s3.new_bucket()
    url = f"s3://{bucket}/out.jsonl"

    def stored():
        keys = [item["Key"] for item in s3.client.list_objects_v2(Bucket=bucket)["Contents"]]
        return {key: s3.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def open_slow():
        return closing(open_output(url, {"endpoint_url": proxy.url}, JOB, total=3))

    with FaultProxy(s3.port) as proxy:
        yield SimpleNamespace(
            url=url, bucket=bucket, proxy=proxy, stored=stored, open_slow=open_slow
        )


def once_before(proxy, matches, event):
    """Run `event` before the first request that matches. Returns that request, in a list."""
    hit = []

    def script(request):
        if not hit and matches(request):
            hit.append(request)
            event()

    proxy.script = script
    return hit


MOMENTS = {
    "it reads a part": lambda request: request.method == "GET" and ".parts/v1" in request.target,
    "it writes a part": lambda request: request.method == "PUT",
    "it writes the output": lambda request: (
        request.method == "PUT" and ".parts" not in request.target
    ),
    "it removes a part": lambda request: request.method == "DELETE",
}


@pytest.mark.parametrize(
    ("stage", "moment"),
    [("starting", "it reads a part"), *(("ending", moment) for moment in MOMENTS)],
)
def test_a_worker_succeeds_whenever_a_faster_one_finishes(shared, stage, moment):
    with opened(shared.url) as fast:
        fast.save([row(0)])

        def finish():
            fast.save([row(1), row(2, "bad")])
            fast.finish()

        if stage == "starting":
            hit = once_before(shared.proxy, MOMENTS[moment], finish)
        with shared.open_slow() as slow:
            if stage == "ending":
                hit = once_before(shared.proxy, MOMENTS[moment], finish)
            missing = [index for index in (2, 1) if not slow.saved[index]]
            slow.save([row(index, "bad" if index == 2 else None) for index in missing])
            slow.finish()
            assert (slow.count, slow.failures) == (3, 1)
    assert hit
    (joined,) = shared.stored().items()
    assert joined[0] == "out.jsonl"
    assert sorted(joined[1].splitlines(keepends=True)) == [row(0), row(1), row(2, "bad")]


def test_a_worker_that_starts_does_not_upset_one_that_finishes(shared, s3):
    blank = f"out.jsonl.parts/v1_{JOB}_0a.jsonl"
    with shared.open_slow() as output:
        output.save([row(0), row(1), row(2)])
        s3.put(shared.bucket, blank, b"\n")
        hit = once_before(
            shared.proxy,
            lambda request: request.method == "HEAD",
            lambda: s3.client.delete_object(Bucket=shared.bucket, Key=blank),
        )
        output.finish()
    assert hit
    assert shared.stored() == {"out.jsonl": row(0) + row(1) + row(2)}


def test_an_output_that_is_joined_again_while_it_is_read(shared, s3, monkeypatch):
    monkeypatch.setattr(destination, "_READ_BYTES", len(row(0)) + 10)
    s3.put(shared.bucket, "out.jsonl", row(0) + row(1, "bad") + row(2))
    hit = once_before(
        shared.proxy,
        lambda request: request.header("range") and "=0-" not in request.header("range"),
        lambda: s3.put(shared.bucket, "out.jsonl", row(1, "bad") + row(2) + row(0)),
    )
    with shared.open_slow() as output:
        assert (output.count, output.failures) == (3, 1)
    assert hit


def test_parts_that_were_lost_are_never_joined(shared, s3):
    with opened(shared.url) as output:
        output.save([row(0)])
        (lost,) = shared.stored()
        output.save([row(1), row(2)])
        s3.client.delete_object(Bucket=shared.bucket, Key=lost)
        with pytest.raises(LayerfeedError, match="have gone"):
            output.finish()
    assert list(shared.stored().values()) == [row(1) + row(2)]


@pytest.mark.parametrize(
    ("right", "needs_it"),
    [
        ("s3:ListBucket", lambda request: "list-type" in request.target),
        ("s3:PutObject", MOMENTS["it writes a part"]),
        ("s3:GetObject", MOMENTS["it reads a part"]),
    ],
)
def test_a_missing_right_is_named_at_the_start(shared, right, needs_it):
    shared.proxy.script = lambda request: needs_it(request) and error_reply(403, "AccessDenied")
    with pytest.raises(LayerfeedError, match=right):
        shared.open_slow()


def test_a_job_that_may_not_delete_says_so_at_its_start_and_finishes(shared, caplog):
    denial = error_reply(403, "AccessDenied")
    shared.proxy.script = lambda request: request.method == "DELETE" and denial
    with shared.open_slow() as output:
        assert "s3:DeleteObject" in caplog.text
        output.save([row(0), row(1), row(2)])
        output.finish()
    assert len(caplog.records) == 1
    assert shared.stored()["out.jsonl"] == row(0) + row(1) + row(2)
    with opened(shared.url) as rerun:
        rerun.finish()
    assert list(shared.stored()) == ["out.jsonl"]


def test_a_retry_keeps_the_lock_and_leaves_each_row_once(tmp_path):
    pytest.importorskip("fcntl")
    path = tmp_path / "out.jsonl"
    path.write_bytes(row(0, "bad") + row(1) + row(2, "bad"))
    with opened(path) as output:
        output.retry_failed()
        assert list(output.saved) == [0, 1, 0]
        with pytest.raises(LayerfeedError, match="Another process is writing"):
            opened(path)
        output.save([row(2), row(0, "worse")])
    assert path.read_bytes() == row(1) + row(2) + row(0, "worse")
    assert list(tmp_path.iterdir()) == [path]


def test_two_workers_retry_the_same_rows(shared, s3):
    s3.put(shared.bucket, "out.jsonl", row(0, "bad") + row(1, "bad") + row(2, "bad"))
    with opened(shared.url) as one, opened(shared.url) as other:
        one.retry_failed()
        other.retry_failed()
        one.save([row(0), row(1, "worse"), row(2, "worse")])
        other.save([row(0, "worse")])
        one.finish()
        other.save([row(1), row(2, "worse")])
        other.finish()
    (joined,) = shared.stored().values()
    assert sorted(joined.splitlines(keepends=True)) == [row(0), row(1), row(2, "worse")]


def test_new_results_are_kept_if_the_output_cannot_be_replaced(shared, s3):
    s3.put(shared.bucket, "out.jsonl", row(0) + row(1) + row(2, "bad"))
    denial = error_reply(403, "AccessDenied")
    shared.proxy.script = lambda request: MOMENTS["it writes the output"](request) and denial
    with shared.open_slow() as output:
        output.retry_failed()
        output.save([row(2)])
        with pytest.raises(LayerfeedError, match="s3:PutObject"):
            output.finish()
    with opened(shared.url) as rerun:
        rerun.finish()
    (joined,) = shared.stored().values()
    assert sorted(joined.splitlines(keepends=True)) == [row(0), row(1), row(2)]
