"""Reading training data: its forms, its files and its faults."""

import csv
import gc
import gzip
import json
import re
import tempfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from layerfeed import LayerfeedError
from tests.support.chats import user, with_tool_call
from tests.support.training_data import CHATML, assistant, make_tokenizer, read, shown, write_rows

CHAT = [user("Q"), assistant("A")]
CHAT_SHOWN = "<|start|>user\nQ<|end|>\n<|start|>assistant\n«A<|end|>»\n"
GOOD = {"text": "Hi"}
MIXED = [
    {"messages": CHAT, "id": 1},
    {"messages": with_tool_call({"city": "Oslo"}), "tools": [{"name": "weather", "a": 1}]},
    {"messages": with_tool_call({"day": 3}), "tools": [{"name": "weather", "b": 2}]},
    {"messages": CHAT, "chat_template_kwargs": {"mood": "glad"}},
    {"prompt": "Q", "completion": "A"},
    {"text": 'Tromsø, "yes"\n'},
]


@pytest.fixture
def model(shared_model):
    shared_model.tokenizer = make_tokenizer("{{ mood }}" + CHATML)
    shared_model.generation_config.eos_token_id = shared_model.tokenizer.convert_tokens_to_ids(
        "<|end|>"
    )
    return shared_model


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def all_shown(data, model, **options):
    with read(data, model, **options) as dataset:
        return [shown(dataset[number], model.tokenizer) for number in range(len(dataset))]


def digest_of(data, model, **options):
    with read(data, model, **options) as dataset:
        return dataset.digest


def error_of(data, model, **options):
    with pytest.raises(LayerfeedError) as raised:
        read(data, model, **options)
    return str(raised.value).replace(f" of {data}", "")


def test_a_dataset_gives_its_rows_in_any_order_with_their_counts(model, file):
    with read(write_rows(file, MIXED), model) as dataset:
        examples = [dataset[number] for number in reversed(range(len(dataset)))][::-1]
        assert list(dataset.lengths) == [len(example.ids) for example in examples]
    assert (examples[0].ids.dtype, examples[0].is_target.dtype) == (torch.int64, torch.bool)
    assert shown(examples[0], model.tokenizer) == CHAT_SHOWN
    assert shown(examples[3], model.tokenizer) == "glad" + CHAT_SHOWN
    with pytest.raises(ValueError, match="closed file"):
        dataset[0]


@pytest.mark.parametrize(
    ("adds", "row", "expected"),
    [
        ("$A", {"text": "Hi"}, "H«i</s>»"),
        ("<s> $A", {"text": "Hi"}, "<s>«Hi</s>»"),
        ("<s> $A", {"text": "<s>Hi</s>"}, "<s>«Hi</s>»"),
        ("<s> $A </s>", {"text": "Hi</s>"}, "<s>«Hi</s>»"),
        ("<s> $A", {"prompt": "Q:", "completion": "  A "}, "<s>Q:«  A </s>»"),
        ("$A", {"prompt": "Q:  ", "completion": "A<|end|>"}, "Q:  «A<|end|>»"),
        ("$A", {"prompt": "Q: ", "completion": "yes"}, "Q:« yes</s>»"),
        ("<s> $A", {"prompt": "", "completion": "A"}, "<s>«A</s>»"),
        ("$A", {"prompt": "x", "completion": "y", "text": "z", "messages": CHAT}, CHAT_SHOWN),
        ("$A", {"prompt": "Q", "completion": "A", "text": "z", "messages": None}, "Q«A</s>»"),
        ("$A", {"instruction": "x", "output": "y", "prompt": "x", "text": "Hi"}, "H«i</s>»"),
        (
            "$A",
            {"prompt": [*CHAT, user("Q")], "completion": [assistant("A")]},
            re.sub("[«»]", "", CHAT_SHOWN) + CHAT_SHOWN,
        ),
    ],
)
def test_each_form_has_its_targets(model, file, adds, row, expected):
    model.tokenizer = make_tokenizer(adds=adds)
    assert all_shown(write_rows(file, [row]), model) == [expected]


def write_parquet(folder):
    pq.write_table(pa.Table.from_struct_array(pa.array(MIXED)), folder / "a.parquet")
    return folder / "a.parquet"


def write_csv(folder):
    """Only its chats are kept, since an empty cell is no null."""
    with (folder / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, ["id", "messages", "tools", "chat_template_kwargs"])
        writer.writeheader()
        writer.writerows({key: json.dumps(cell) for key, cell in row.items()} for row in MIXED[:4])
    write_rows(folder / "b.jsonl", MIXED[4:])
    return folder


def write_shards(folder):
    write_rows(folder / "1.jsonl", MIXED[:2])
    rest = write_rows(folder / "rest", ["", *MIXED[2:]]).read_bytes()
    (folder / "2.jsonl.gz").write_bytes(gzip.compress(rest))
    return folder / "*.jsonl*"


@pytest.mark.parametrize("write", [write_parquet, write_csv, write_shards])
def test_the_same_rows_have_the_same_digest_in_any_file(model, file, tmp_path, write):
    (tmp_path / "other").mkdir()
    other = write(tmp_path / "other")
    assert all_shown(other, model) == all_shown(write_rows(file, MIXED), model)
    assert digest_of(other, model) == digest_of(file, model)


def test_a_parquet_map_is_an_object(model, tmp_path):
    variables = pa.array([[("mood", "glad")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(
        pa.table({"messages": [CHAT], "chat_template_kwargs": variables}), tmp_path / "a"
    )
    assert all_shown(tmp_path / "a", model) == ["glad" + CHAT_SHOWN]


def test_data_is_read_from_a_bucket(model, s3, s3_server, tmp_path):
    path = write_parquet(tmp_path)
    s3_server.client.create_bucket(Bucket="training-data")
    s3_server.put("training-data", "a.parquet", path.read_bytes())
    options = {"endpoint_url": s3.url}
    found = digest_of("s3://training-data/a.parquet", model, storage_options=options, token="hf_x")
    assert found == digest_of(path, model)


def test_white_space_after_the_end_token_brings_no_second_one(model, file):
    rows = [{"prompt": "Q", "completion": end} for end in ("A<|end|>\n", "A\n")]
    assert all_shown(write_rows(file, rows), model) == ["Q«A<|end|>»", "Q«A\n</s>»"]


def test_a_csv_may_mix_completions_and_text(model, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,text\nQ,A,\n,,Hi\n")
    assert all_shown(tmp_path / "a.csv", model) == ["Q«A</s>»", "H«i</s>»"]


def test_an_empty_list_of_messages_counts_as_absent(model, file):
    assert all_shown(write_rows(file, [{"messages": [], "text": "Hi"}]), model) == ["H«i</s>»"]


def test_no_row_is_blamed_if_the_adapter_fills_the_memory(model, file):
    message = error_of(write_rows(file, [GOOD]), model, longest_that_fits=0)
    assert re.match("No row fits.*lower rank.*smaller host_memory", message)


def test_the_digest_tells_order_targets_and_the_ends_of_rows(model, file):
    one, other = ({"prompt": "ab"[:cut], "completion": "ab"[cut:] + "c"} for cut in (1, 2))
    joined = {"prompt": "a", "completion": "bc</s>abc"}
    datasets = ([one], [other], [one, other], [other, one], [one, one], [joined])
    assert len({digest_of(write_rows(file, rows), model) for rows in datasets}) == len(datasets)


IMAGE = [{"type": "image_url", "image_url": {"url": "a.png"}}]


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ('{"text": "Hi"', "not valid JSON"),
        ("[1]", "JSON list"),
        ('{"text": "a\\ud800"}', "surrogate"),
        ({"question": "Q"}, "It has 'question'. Give it \"messages\""),
        ({"conversations": [{"from": "human", "value": "Q"}]}, "ShareGPT"),
        ({"messages": [{"from": "human", "value": "Q"}]}, "ShareGPT"),
        ({"instruction": "Q", "output": "A"}, "Alpaca"),
        ({"text": " \n"}, '"text" is empty'),
        ({"text": 3}, "must be a string"),
        ({"text": "</s>"}, "no token to train on"),
        ({"text": "Hi", "tools": [{}]}, 'Only a chat template takes "tools"'),
        ({"prompt": "Q", "completion": ""}, '"completion" is empty'),
        ({"prompt": "Q", "completion": [assistant("A")]}, "both be strings"),
        ({"prompt": CHAT, "completion": [user("Q")]}, '"completion" has no message of the'),
        ({"messages": "Hello"}, "not JSON"),
        ({"messages": user("Q")}, "must be a list"),
        ({"messages": []}, "no message of the"),
        ({"messages": [user("Q"), assistant("A", weight=0)]}, "no message of the"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "must be 0 or 1"),
        ({"messages": [user("Q"), assistant(" ")]}, "Message 2: The assistant says nothing"),
        ({"messages": [user("Q"), assistant("A", function_call={})]}, '"tool_calls"'),
        ({"messages": [{"role": "human", "content": "Q"}]}, "Message 1: The role 'human'"),
        ({"messages": [user(None), assistant("A")]}, 'Message 1: It has no "content"'),
        ({"messages": [user(IMAGE), assistant("A")]}, "Images and audio"),
        ({"messages": CHAT, "tools": [3]}, "list of objects"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "must be an object"),
        ({"messages": CHAT, "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_a_bad_row_is_named(model, file, row, fault):
    count, line = error_of(write_rows(file, [GOOD, "", row, GOOD]), model).splitlines()
    assert count == "1 of 3 rows cannot be trained on."
    assert line.startswith("Line 3: ")
    assert fault in line


def test_a_token_that_the_model_lacks_is_named(model, file):
    model.tokenizer.add_tokens([f"<new{number}>" for number in range(99)])
    error = error_of(write_rows(file, [{"text": "a<new98>"}]), model)
    assert re.search(r"'<new98>', whose id \d+ is beyond the model's 320 embeddings", error)


def test_the_first_bad_rows_come_in_order_with_the_count_of_all(model, file):
    rows = [{"text": "long"}, {"text": ""}, "{", "{"] * 100 + [GOOD]
    lines = error_of(write_rows(file, rows), model, max_length=3).splitlines()
    assert lines[0] == "400 of 401 rows cannot be trained on."
    assert [line.partition(":")[0] for line in lines[1:11]] == [f"Line {n}" for n in range(1, 11)]
    assert lines[4] == "Line 4: The same."
    assert lines[11] == "390 more are not shown."


def test_a_bad_row_of_a_folder_is_named_with_its_file(model, tmp_path):
    write_rows(tmp_path / "a.jsonl", [GOOD])
    pq.write_table(pa.table({"text": ["Hi", None]}), tmp_path / "b.parquet")
    assert f"Row 2 of b.parquet in {tmp_path}: It has no values" in error_of(tmp_path, model)


@pytest.mark.parametrize(
    ("limits", "context", "cure"),
    [
        ({"max_length": 5}, 99, "raise --max-length"),
        ({"longest_that_fits": 5}, 99, "more memory"),
        ({"longest_that_fits": 5, "max_length": 5}, 99, "more memory"),
        ({"longest_that_fits": 5, "max_length": 5}, 5, "a longer context"),
    ],
)
def test_an_overlong_row_gets_a_cure_that_works(model, file, monkeypatch, limits, context, cure):
    monkeypatch.setattr(model.config, "max_position_embeddings", context)
    write_rows(file, [{"text": "four"}, {"text": "seventy"}, {"text": "fives"}])
    count, first, _, advice = error_of(file, model, **limits).splitlines()
    assert count.startswith("2 of 3 rows")
    assert first.startswith("Line 2: It has 8 tokens")
    assert "has 8 tokens" in advice
    assert cure in advice


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", "\n \n", "has no rows"),
        ("a.csv", "instruction,output\nQ,A\n", "Alpaca"),
        ("a.parquet", "PAR1", "damaged"),
    ],
)
def test_a_file_that_has_no_training_data_is_an_error(model, tmp_path, name, content, fault):
    (tmp_path / name).write_text(content)
    assert fault in error_of(tmp_path / name, model)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs Linux's full device.")
def test_a_full_disk_is_explained(model, file, monkeypatch):
    with Path("/dev/full").open("r+b") as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: full)
        assert "set TMPDIR" in error_of(write_rows(file, [GOOD]), model)


def test_the_tokens_are_not_kept_in_memory(model, file):
    write_rows(file, [{"text": "word " * 200}] * 100)
    digest_of(file, model)  # What is made on first use does not count.
    tracemalloc.start()
    try:
        with read(file, model) as dataset:
            gc.collect()
            kept, _ = tracemalloc.get_traced_memory()
            assert kept < sum(dataset.lengths)
    finally:
        tracemalloc.stop()
