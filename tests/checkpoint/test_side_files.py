"""The small files reach transformers as UTF-8, whichever tool saved them."""

import codecs
import json
from contextlib import ExitStack

import pytest

from layerfeed import LayerfeedError
from layerfeed.checkpoint.source import open_source
from layerfeed.storage.location import Location
from tests.support.fault_proxy import FaultProxy

POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def side_files(tmp_path):
    with ExitStack() as cleanup:
        _, side_files = open_source(Location(tmp_path), cleanup)
        yield side_files


@pytest.fixture
def fetch(side_files, tmp_path):
    """Saves a file in the checkpoint, and returns the bytes of its copy."""

    def save_and_fetch(name, data):
        (tmp_path / name).write_bytes(data)
        side_files.fetch([name])
        return (side_files.folder / name).read_bytes()

    return save_and_fetch


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["vocab.txt", "chat_template.jinja"])
def test_text(fetch, name, encoding):
    text = "\0\r\né\r\n模\r\n"
    assert fetch(name, text.encode(encoding)) == text.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json(fetch, encoding):
    copy = fetch("tokenizer.json", '{\r\n  "é": 1.10\r\n}'.encode(encoding))
    assert json.loads(copy.decode("utf-8")) == {"é": 1.1}


def test_a_tokenizer_loads_beside_damaged_text_and_with_a_key_twice(stream, copy):
    expected = stream(copy).tokenizer("hello").input_ids
    path = copy / "tokenizer.json"
    twice = path.read_text().replace('"special": true', '"special": true, "special": true')
    assert twice != path.read_text()
    path.write_text(twice)
    (copy / "vocab.txt").write_bytes("unused".encode("utf-16")[:-1])
    assert stream(copy).tokenizer("hello").input_ids == expected


def test_a_lone_surrogate_in_json_is_escaped(fetch):
    copy = fetch("vocab.json", '{"\ud800": 1}'.encode("utf-8", "surrogatepass"))
    assert json.loads(copy.decode("utf-8")) == {"\ud800": 1}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("vocab.txt", "café".encode("latin-1")),
        ("merges.txt", b""),
        ("tokenizer.model", codecs.BOM_UTF16_LE + b"\x00\xd8\x01"),
    ],
)
def test_other_bytes_are_left_as_they_are(fetch, name, data):
    assert fetch(name, data) == data


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.json", b'{"version": ', "is not valid JSON: Expecting value"),
        ("tokenizer.json", b"[]", "is not valid JSON: it is not an object"),
        ("tokenizer.json", '{"é": 1}'.encode("latin-1"), "is not valid JSON: 'utf-8' codec"),
        ("tokenizer.json", b"", "is empty"),
        ("tokenizer.json", POINTER.encode("utf-8-sig"), "is a Git LFS pointer"),
        ("tokenizer.json", "<html>".encode("utf-16"), "is an HTML or XML page"),
    ],
)
def test_a_damaged_file_is_named(fetch, name, data, message):
    with pytest.raises(LayerfeedError, match=f"{name} {message}"):
        fetch(name, data)


def test_a_model_at_a_buckets_root_does_not_list_all_its_keys(stream, tiny, s3, monkeypatch):
    bucket = s3.new_bucket()
    for path in tiny.iterdir():
        s3.put(bucket, path.name, path.read_bytes())
    s3.put(bucket, "additional_chat_templates/tool_use.jinja", b"Tools")
    targets = []
    with FaultProxy(s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        model = stream(f"s3://{bucket}")
        proxy.script = lambda request: targets.append(request.target)
        assert model.tokenizer.chat_template["tool_use"] == "Tools"
    listings = [target for target in targets if "list-type" in target]
    assert listings
    assert all("delimiter=" in target for target in listings)


def test_the_tokenizer_of_a_replaced_checkpoint_is_not_fetched(stream, copy):
    model = stream(copy)
    index = copy / "model.safetensors.index.json"
    for path in (index, *copy.glob("*.safetensors")):
        path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(LayerfeedError, match="changed after the model was opened"):
        _ = model.tokenizer
