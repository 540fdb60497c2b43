"""An input that is a folder, a bucket's prefix or a glob."""

import gzip
import hashlib
import os
from contextlib import closing

import pytest

from layerfeed import LayerfeedError
from layerfeed.batch.jobs import input_files
from layerfeed.batch.jobs.input import Input
from tests.support.fault_proxy import FaultProxy, error_reply


def rows(*ids):
    return "".join(f'{{"custom_id": "{each}"}}\n' for each in ids).encode()


RESULT = b'{"id": "batch_req_v1_0_0", "custom_id": "a", "response": {}, "error": null}\n'
FILES = {
    "part-2.jsonl.gz": gzip.compress(rows("d")),
    "part-0.jsonl": rows("a", "b").rstrip(),
    "part-1.jsonl": (b"\n" + rows("c")).decode().encode("utf-16"),
    "part-3.jsonl": b"",
    "part-4/more.jsonl": rows("e"),
    "_SUCCESS": b"{}",
    ".part-0.jsonl.crc": b"\xff\x00",
    "_temporary/part-9.jsonl": rows("z"),
}


@pytest.fixture(params=["local", "s3"])
def folder_of(request, tmp_path):
    """Save files by name, and return the path or the URL of their folder."""

    def save_locally(files):
        for name, data in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(data)
        return str(tmp_path / "in")

    def upload(files):
        s3 = request.getfixturevalue("s3")
        bucket = s3.new_bucket()
        s3.put(bucket, "in/", b"")  # A console makes this for a folder.
        s3.put(bucket, "input.jsonl", rows("only shares the prefix"))
        for name, data in files.items():
            s3.put(bucket, f"in/{name}", data)
        return f"s3://{bucket}/in"

    return save_locally if request.param == "local" else upload


only_local = pytest.mark.parametrize("folder_of", ["local"], indirect=True)


def read(url, output=None):
    with closing(Input(url, {}, output)) as requests:
        return requests, list(requests.lines(bytearray(requests.count)))


def ids_in(url, output=None):
    return "".join(line.custom_id for line in read(url, output)[1])


def test_the_files_are_one_job_in_order_of_name(folder_of):
    folder = folder_of(FILES)
    for ending in ("/part-*", "/**/*.jsonl*", "/"):
        requests, lines = read(folder + ending)
        assert [(line.index, line.custom_id, line.place) for line in lines] == [
            (0, "a", "line 1 of part-0.jsonl"),
            (1, "b", "line 2 of part-0.jsonl"),
            (2, "c", "line 2 of part-1.jsonl"),
            (3, "d", "line 1 of part-2.jsonl.gz"),
            (4, "e", "line 1 of part-4/more.jsonl"),
        ]
        assert requests.digest == hashlib.sha256(rows(*"abcde")).digest()
    hidden = [".part-0.jsonl.crc", "_SUCCESS", "_temporary/part-9.jsonl"]
    assert requests.files.left_out == hidden


@only_local
def test_a_glob_takes_a_share_and_a_name_is_taken_as_it_is(folder_of):
    folder = folder_of(FILES | {"x[1].jsonl": rows("x"), "x1.jsonl": rows("y")})
    assert ids_in(f"{folder}/part-[02]*") == "abd"
    assert ids_in(f"{folder}/part-?.jsonl") == "abc"
    assert ids_in(f"{folder}/_t*/*.jsonl") == ids_in(f"{folder}/_temporary") == "z"
    assert ids_in(f"{folder}/x[1].jsonl") == "x"


def test_the_working_folder_and_the_home_are_no_part_of_a_glob(tmp_path, monkeypatch):
    for folder, custom_id in (("b [1]", "a"), ("b 1", "z")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "in.jsonl").write_bytes(rows(custom_id))
    monkeypatch.chdir(tmp_path / "b [1]")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "b [1]"))
    for pattern in ("*.jsonl", "**/*.jsonl", "~/*.jsonl"):
        (line,) = read(pattern)[1]
        assert (line.custom_id, line.place) == ("a", "line 1 of in.jsonl")
    assert ids_in("../b ?/*.jsonl") == "z"
    with pytest.raises(LayerfeedError, match="does not exist"):
        read("missing.jsonl")


def test_an_output_beside_the_requests_is_never_input(folder_of):
    folder = folder_of({"out.jsonl": RESULT, "requests.jsonl": rows("a")})
    assert ids_in(folder, f"{folder}/out.jsonl") == "a"
    with pytest.raises(LayerfeedError, match=r"No line of out.jsonl in .*results of a job.*glob"):
        read(folder, f"{folder}/other.jsonl")


def test_the_parts_of_an_unfinished_output_are_never_input(s3):
    bucket = s3.new_bucket()
    s3.put(bucket, "out.jsonl.parts/v1_0_0.jsonl", RESULT)
    s3.put(bucket, "requests.jsonl", rows("a"))
    assert ids_in(f"s3://{bucket}", f"s3a://{bucket}/out.jsonl") == "a"


def test_a_prefix_with_nothing_but_its_marker(s3):
    bucket = s3.new_bucket()
    s3.put(bucket, "in/", b"")
    with pytest.raises(LayerfeedError, match="has no rows"):
        read(f"s3://{bucket}/in/")


@only_local
def test_an_id_may_not_repeat_in_another_file(folder_of):
    _, lines = read(folder_of({"0.jsonl": rows("a"), "1.jsonl": rows("b", "a")}))
    assert [line.custom_id for line in lines] == ["a", "b", None]
    assert (lines[2].place, lines[2].fault[:15]) == ("line 2 of 1.jsonl", "An earlier line")


@only_local
def test_what_holds_no_requests_is_refused(folder_of):
    cut = gzip.compress(rows(*range(99)))[:-20]
    folder = folder_of(
        {"a/blank": b" \n", "b/_a.jsonl": rows("a"), "c/README.md": b"# Notes", "d/a.gz": cut}
    )
    for ending, message in [
        ("/a", "has no rows"),
        ("/a/blank", "has no rows"),
        ("/*.jsonl", "has no rows"),
        ("/b", "has no rows.*Hidden files, such as _a.jsonl"),
        ("/c", "No line of README.md in .*Line 1: It is not valid JSON"),
        ("/d", "a.gz in .* is damaged"),
        ("/c/READ", r"does not exist.*end it with \*"),
    ]:
        with pytest.raises(LayerfeedError, match=message):
            read(folder + ending)


def test_a_bucket_that_fails_for_a_while_is_read_whole(s3, monkeypatch):
    bucket, spoiled = s3.new_bucket(), []
    s3.put(bucket, "in/a.jsonl", rows(*range(10_000)))
    monkeypatch.setattr(input_files, "_BLOCK", 1 << 16)

    def time_out_each_range_once(request):
        wanted = request.header("range")
        if wanted and wanted not in spoiled:
            spoiled.append(wanted)
            return error_reply(408, "Impatient")  # Neither botocore nor s3fs tries this again.
        return None

    with FaultProxy(s3.port) as proxy:
        proxy.script = time_out_each_range_once
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        assert ids_in(f"s3://{bucket}/in") == "".join(map(str, range(10_000)))
    assert len(spoiled) > 1


@pytest.mark.skipif(os.name == "nt", reason="It makes links and a pipe")
def test_links_are_followed_and_nothing_is_passed_over(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "a.jsonl").write_bytes(rows("a"))
    (tmp_path / "b.jsonl").write_bytes(rows("b"))
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "0").symlink_to(tmp_path / "elsewhere")
    (folder / "1").symlink_to(tmp_path / "b.jsonl")
    assert ids_in(str(folder)) == "ab"
    os.mkfifo(folder / "pipe")
    with pytest.raises(LayerfeedError, match="pipe' is not a file"):
        read(str(folder))
    (tmp_path / "b.jsonl").unlink()
    with pytest.raises(LayerfeedError, match="1 does not exist"):
        read(str(folder))
