"""`layerfeed batch`."""

import codecs
import contextlib
import gzip
import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers import LlamaForCausalLM

from layerfeed import generate_batch, pack
from layerfeed.cli.main import main
from tests.support.checkpoints import (
    edit_json,
    edit_tensors,
    greedy,
    reference,
    write_llama,
    write_tokenizer,
)
from tests.support.file_server import FileServer


def chat(number, **body):
    messages = [{"role": "user", "content": f"question {number} " * (1 + number % 3)}]
    body = {"model": "tiny", "messages": messages, "max_tokens": 3 + number % 4} | body
    return {
        "custom_id": f"r{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }


def text(name, **body):
    return {"custom_id": name, "url": "/v1/completions", "body": {"prompt": "Once"} | body}


def jsonl(rows):
    return b"".join((r if isinstance(r, bytes) else json.dumps(r).encode()) + b"\n" for r in rows)


def parse(data):
    return [json.loads(line) for line in data.splitlines()]


def choices(rows):
    return {row["custom_id"]: row["response"]["body"]["choices"][0] for row in rows}


@pytest.fixture
def batch(tiny, tmp_path):
    def run(rows, *options, source=tiny, out=tmp_path / "out.jsonl", status=0):
        (tmp_path / "in.jsonl").write_bytes(rows if isinstance(rows, bytes) else jsonl(rows))
        arguments = ["batch", source, "-i", tmp_path / "in.jsonl", "-o", out, "--device", "cpu"]
        assert main([*map(str, arguments), *options]) == status
        return parse(out.read_bytes()) if not (status or isinstance(out, str)) else None

    return run


def test_both_routes(batch, stream, tiny, capsys):
    rows = batch([*map(chat, range(96)), text("plain")], "--host-memory", "min", "--exact")
    assert (
        "97 of 97 rows are saved, 0 as errors. 97 were done now, in 16 passes"
        in capsys.readouterr().err
    )
    by_id, tokenizer, loaded = (
        {r["custom_id"]: r for r in rows},
        stream(tiny).tokenizer,
        reference(tiny),
    )
    assert len(by_id) == len(rows) == len({row["id"] for row in rows})
    for number in range(0, 96, 7):
        asked, row = chat(number)["body"], by_id[f"r{number}"]
        ids = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True)[
            "input_ids"
        ]
        new = greedy(loaded, torch.tensor([ids]), asked["max_tokens"], min_new_tokens=0)[
            0, len(ids) :
        ]
        body = row["response"]["body"]
        assert (row["error"], row["response"]["status_code"]) == (None, 200)
        assert (body["object"], body["model"]) == ("chat.completion", "tiny")
        content = tokenizer.decode(new, skip_special_tokens=True)
        assert body["choices"][0]["message"] == {"role": "assistant", "content": content}
        counts = [len(ids), len(new), len(ids) + len(new)]
        assert list(body["usage"].values()) == counts
    plain = by_id["plain"]["response"]["body"]
    assert (plain["object"], plain["usage"]["completion_tokens"]) == ("text_completion", 16)


def test_each_row_has_its_own_settings(batch, stream, tiny):
    model = stream(tiny)
    (usual,) = generate_batch(model, ["Once"], max_new_tokens=16)
    (drawn,) = generate_batch(model, ["Once"], max_new_tokens=16, temperature=2, top_p=0.8, seed=4)
    stop = next(letter for letter in usual.text[3:] if letter.isascii())
    found = choices(
        batch(
            [
                text("greedy", temperature=0, n=1, stream=False, logprobs=None),
                text("drawn", temperature=2, top_p=0.8, seed=4),
                text("other seed", temperature=2, top_p=0.8, seed=5),
                text("narrow", temperature=2, top_p=0),
                text("stopped", stop=stop),
            ]
        )
    )
    assert found["greedy"]["text"] == found["narrow"]["text"] == usual.text
    assert found["drawn"]["text"] == drawn.text != found["other seed"]["text"]
    assert found["stopped"]["text"] == usual.text.partition(stop)[0]
    assert found["stopped"]["finish_reason"] == "stop"


BAD_ROWS = [
    (b'{"custom_id": "cut", ', None, "not valid JSON"),
    (b"[1]", None, "one JSON object"),
    (b'{"custom_id": "\xff"}', None, "not UTF-8"),
    (b"[" * 100_000, None, "not valid JSON"),
    (chat(0), None, "earlier line has the custom_id 'r0'"),
    (chat(2) | {"url": "/v1/moderations"}, "r2", '"url" must be'),
    (chat(3) | {"method": "GET"}, "r3", "POST"),
    (chat(4) | {"body": None}, "r4", '"body" must be'),
    (chat(5, best_of=2), "r5", "'best_of' is not supported"),
    (chat(6, tools=[{}]), "r6", 'tools[0] needs a "name"'),
    (chat(7, max_tokens=0), "r7", "max_tokens"),
    (chat(8, max_tokens=10**9), "r8", "context of 2048"),
    (chat(9, temperature="hot"), "r9", "temperature"),
    (chat(10, messages=[]), "r10", '"messages" must be'),
    (chat(11, messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "r11", "Images"),
    (text("many", prompt=["a", "b"]), "many", '"prompt" must be one'),
    (text("half", prompt="\ud83d"), "half", "surrogate"),
    (text("logprobs", logprobs=-1), "logprobs", "logprobs is '-1'"),
    (text("huge", temperature=10**400), "huge", "temperature"),
    (text("stop", stop=[1]), "stop", "stop must be"),
]


def test_a_bad_row_is_an_error_row_and_the_rest_go_on(batch):
    rows = batch([chat(0), b"", *(row for row, _, _ in BAD_ROWS), chat(1)])
    assert choices(row for row in rows if not row["error"]).keys() == {"r0", "r1"}
    errors = {row["error"]["line"]: row for row in rows if row["error"]}
    assert len(errors) == len(BAD_ROWS)
    for line, (_, name, message) in enumerate(BAD_ROWS, 3):
        assert (errors[line]["custom_id"], errors[line]["response"]["status_code"]) == (name, 400)
        assert errors[line]["error"]["message"].startswith(f"Input line {line}: ")
        assert message in errors[line]["error"]["message"]


def test_the_same_rows_saved_in_other_ways_are_the_same_job(batch, tmp_path, tiny, capsys):
    data = jsonl(map(chat, range(4)))
    first = batch(data)
    windows = data.replace(b"\n", b"\r\n\r\n")
    for other in (codecs.BOM_UTF8 + windows, windows.decode().encode("utf-16"), data.strip()):
        assert batch(other) == first
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(data))
    pack(tiny, tmp_path / "packed")
    with FileServer(tmp_path) as server:
        places = ["-i", f"{server.url}/in.jsonl.gz", "-o", str(tmp_path / "out.jsonl")]
        assert main(["batch", str(tmp_path / "packed"), *places, "--host-memory", "min"]) == 0
    assert "0 were done now, in 0 passes" in capsys.readouterr().err.splitlines()[-1]


def test_a_kill_can_cut_the_output_anywhere(batch, tmp_path):
    rows, out = [*map(chat, range(3)), b"bad"], tmp_path / "out.jsonl"
    expected = choices(row for row in batch(rows) if not row["error"])
    whole = out.read_bytes()
    line = whole.index(b"\n") + 1
    for end in (0, 3, 40, line - 1, line, line + 25, len(whole) - 1):
        out.write_bytes(whole[:end] + b"\0" * (end == 40))
        again = batch(rows)
        assert len(again) == 4
        assert choices(row for row in again if not row["error"]) == expected
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, end + 1) + 1])


@pytest.mark.parametrize("place", ["local", "s3"])
def test_other_files_and_other_jobs_are_refused(batch, tiny, tmp_path, s3, place, capsys):
    bucket, path = s3.new_bucket(), tmp_path / "out.jsonl"
    out = path if place == "local" else f"s3://{bucket}/out.jsonl"

    def content():
        if place == "local":
            return path.read_bytes()
        return s3.client.get_object(Bucket=bucket, Key="out.jsonl")["Body"].read()

    def refused(rows, *options, why, **more):
        before = content()
        batch(rows, *options, out=out, status=1, **more)
        assert why in capsys.readouterr().err
        assert content() == before

    batch([chat(0)], out=out)
    tuned = write_llama(tmp_path / "tuned", shard_size="200KB", seed=1)
    write_tokenizer(tuned)
    refused([chat(0), chat(1)], why="another input")
    refused([chat(0)], source=tuned, why="another input, model")
    (retold := shutil.copytree(tiny, tmp_path / "retold")).joinpath(
        "chat_template.jinja"
    ).write_text("x")
    refused([chat(0)], source=retold, why="another input, model")
    refused([chat(0)], "--dtype", "bfloat16", why="or dtype")
    newer = content().replace(b"_v1_", b"_v2_")
    with_notes = content().replace(b"\n", b"\rmy notes")
    for data, why in [
        (with_notes, "other than"),
        (b"notes", "other than"),
        (b'{"id": 1}\n', "other than"),
        (newer, "Upgrade"),
    ]:
        path.write_bytes(data)
        s3.put(bucket, "out.jsonl", data)
        refused([chat(0)], why=why)


def test_places_that_cannot_work(batch, tmp_path, tiny, s3, capsys):
    for out, why in [
        (tmp_path / "in.jsonl", "other than"),
        (tmp_path, "not a file"),
        (tmp_path / "out.jsonl.gz", "plain file"),
        (f"{tmp_path}/folder/", "plain file"),
        ("s3://no-such-bucket/out.jsonl", "Cannot write"),
        ("https://127.0.0.1:9/out.jsonl", "Cannot write"),
    ]:
        batch([chat(0)], out=out, status=1)
        assert why in capsys.readouterr().err
    assert (tmp_path / "in.jsonl").read_bytes() == jsonl([chat(0)])
    assert main(["batch", str(tiny), "-i", str(tmp_path / "none"), "-o", str(tmp_path / "o")]) == 1
    assert "does not exist" in capsys.readouterr().err
    batch(json.dumps([chat(0)], indent=1).encode(), status=1)
    assert "No line of" in capsys.readouterr().err
    batch([], out=tmp_path / "unborn.jsonl", status=1)
    assert "has no rows" in capsys.readouterr().err
    assert not (tmp_path / "unborn.jsonl").exists()


@pytest.fixture
def after_each():
    """Call `event(*inputs)` whenever a module of this class has run, in any model."""
    with contextlib.ExitStack() as hooks:

        def register(kind, event):
            def hook(module, inputs, _):
                if isinstance(module, kind):
                    event(*inputs)

            hooks.enter_context(register_module_forward_hook(hook))

        yield register


def test_a_lack_of_memory_is_not_saved_as_the_fault_of_a_row(batch, tmp_path, after_each, capsys):
    after_each(LlamaForCausalLM, lambda: torch.empty(1 << 55))
    batch([chat(0), chat(1)], status=1)
    assert "even for one prompt" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == b""


def test_an_output_that_is_replaced_during_the_job(batch, tmp_path, s3, after_each):
    bucket, path = s3.new_bucket(), tmp_path / "out.jsonl"

    def replace():
        path.unlink(missing_ok=True)
        path.write_text("precious\n")
        s3.put(bucket, "out.jsonl", b"precious\n")

    after_each(LlamaForCausalLM, replace)
    batch([chat(0)], out=f"s3://{bucket}/out.jsonl", status=1)
    path.unlink()
    batch([chat(0)], status=1)
    stored = s3.client.get_object(Bucket=bucket, Key="out.jsonl")["Body"].read()
    assert stored == path.read_bytes() == b"precious\n"


def test_rows_that_fill_the_context_and_one_that_overflows(batch, tmp_path, capsys):
    folder = write_llama(tmp_path / "gpt2", kind="gpt2", max_position_embeddings=32)
    write_tokenizer(folder)
    edit_json(folder / "generation_config.json", eos_token_id=None, stop_strings=["never"])
    rows = [text(str(n), prompt=[5] * n, max_tokens=32 - n) for n in (2, 10, 20, 30)]
    assert [row["error"] for row in batch(rows, source=folder)] == [None] * 4
    assert "in 30 passes" in capsys.readouterr().err

    def poison(tensors):
        tensors["transformer.wpe.weight"][25] = 1e6
        return tensors

    edit_tensors(folder / "model.safetensors", poison)
    rows = [text(str(n), prompt=[5] * n, max_tokens=2) for n in (2, 10, 28)]
    found = batch(rows, "--dtype", "float16", source=folder, out=tmp_path / "half.jsonl")
    errors = {row["custom_id"]: row["error"]["message"] for row in found if row["error"]}
    assert list(errors) == ["28"]
    assert "overflowed float16" in errors["28"]


def test_max_active_caps_the_rows_in_flight(batch, copy, after_each):
    """Each prompt's token is the length of its reply, so the model's inputs show what is left."""
    edit_json(copy / "generation_config.json", eos_token_id=None)
    lengths = [3 + number % 4 for number in range(40)]
    rows = [text(str(i), prompt=[n, n], max_tokens=n) for i, n in enumerate(lengths)]
    in_flight = Counter()  # The rows that get logits, in each pass.

    def note_rows(model, _, output):
        if isinstance(model, LlamaForCausalLM):
            in_flight[model.feed.stats().passes] += output.logits.shape[1]

    with register_module_forward_hook(note_rows):
        results = batch(rows, "--max-active", "8", source=copy)
    assert [row["error"] for row in results] == [None] * 40
    assert max(in_flight.values()) == 8


def test_the_first_format_version_resumes(tmp_path, request, capsys):
    fixtures = request.path.parent.parent / "fixtures"
    out = shutil.copy(fixtures / "batch-v1" / "out.jsonl", tmp_path)
    model = shutil.copytree(fixtures / "quantized" / "gptq", tmp_path / "model")
    write_tokenizer(model)
    assert (
        main(["batch", str(model), "-i", str(fixtures / "batch-v1" / "in.jsonl"), "-o", out]) == 0
    )
    assert "3 of 3 rows are saved, 0 as errors. 1 were done now" in capsys.readouterr().err


def test_after_sigterm_and_kill_the_same_command_completes_the_job(batch, tiny, s3, place):
    bucket, data = s3.new_bucket(), jsonl(map(chat, range(150)))
    s3.put(bucket, "in.jsonl", data)
    out = place.url("rows.jsonl")
    command = ["batch", str(tiny), "-i", f"s3://{bucket}/in.jsonl", "-o", out, "--max-active", "4"]

    def saved():
        lines = (line for data in place.read_each(place.names()) for line in data.splitlines(True))
        return {line for line in lines if line.endswith(b"\n")}

    before = set()
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        arguments = [sys.executable, "-m", "layerfeed", *command, "--host-memory", "min"]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as worker:
            while len(saved()) < len(before) + 8 and worker.poll() is None:
                time.sleep(0.1)
            worker.send_signal(number)
            errors = worker.communicate()[1]
        assert worker.returncode == status, errors
        assert before < saved()
        before = saved()
        assert number == signal.SIGKILL or f"{len(before)} of 150 rows are saved" in errors
    assert main(command) == 0
    (final,) = map(place.read, place.names())
    assert before < saved()  # With their times of creation, so none was done again.
    assert len(parse(final)) == 150
    assert choices(parse(final)) == choices(batch(data))
