"""A batch stays within the device's memory, and goes on with less if that runs out."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from layerfeed import LayerfeedError, generate_batch, score
from layerfeed.batch.memory.footprint import Shape, measure_footprint
from layerfeed.cli.main import main
from layerfeed.models.running.feed import runtime_of
from layerfeed.ray import Predictor
from tests.batch.test_generation import alone, assert_scores
from tests.support.checkpoints import reference, write_model, write_tokenizer
from tests.support.prompts import GPT_OSS, random_prompts, write_long
from tests.support.quantized import MOE
from tests.support.zoo import write_shrunken

RAN_OUT = "ran out of memory"
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_batches(model, loaded, lists, count=2):
    assert_scores(model, loaded, lists, 1e-3)
    completions = generate_batch(model, lists, max_new_tokens=count)
    assert [each.token_ids for each in completions] == [alone(loaded, ids, count) for ids in lists]


@pytest.mark.parametrize("device_memory", ["min", "2MB"], ids=["in blocks", "between blocks"])
@pytest.mark.parametrize(
    "fields",
    [
        {"intermediate_size": 224},
        GPT_OSS,
        MOE,
        {"kind": "mistral", "sliding_window": 64},
        {"kind": "falcon_h1", "mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 16},
    ],
    ids=lambda fields: fields.get("kind", "llama"),
)
def test_rows_are_admitted_by_the_room_on_the_device(
    on_gpu, tmp_path, simulator, caplog, fields, device_memory
):
    """The host has thousands of times as much, which must not count."""
    folder = write_long(tmp_path, **fields)
    model = on_gpu(folder, device_memory=device_memory)
    simulator.leave_free(40e6)
    assert_batches(model, reference(folder), random_prompts(24, 200, 300))
    assert RAN_OUT not in caplog.text
    assert model.feed.stats().passes < 24 * 3 / 2 or "mamba_d_ssm" in fields
    assert simulator.state.bytes_received < 10**6  # Ids and results, and no activations or caches.


@pytest.mark.parametrize(
    "model_type",
    ["llama", "gpt_oss", "bloom", "deepseek_v32", "gemma4_text", "mamba", "nemotron_h", "qwen3_5"],
)
def test_the_estimate_is_near_the_peak(on_gpu, tmp_path, simulator, model_type):
    model = on_gpu(write_shrunken(model_type, tmp_path), exact=True)
    estimate = measure_footprint(model).cost(Shape(rows=1, prompt=300)).total
    simulator.leave_free(1e9)
    before = simulator.state.allocated
    score(model, [[token % 256 for token in range(300)]])
    assert 0.25 < (simulator.state.peak - before) / estimate < 1.25


def test_an_encoder_decoder_on_a_full_device(on_gpu, tmp_path, simulator, caplog):
    config = transformers.T5Config(vocab_size=320, d_model=32, d_ff=64, num_layers=2, d_kv=8)
    config.decoder_start_token_id = 0
    loaded = transformers.T5ForConditionalGeneration(config).eval()
    write_tokenizer(write_model(loaded, tmp_path))
    model, lists = on_gpu(tmp_path), random_prompts(16, 150, 200)
    simulator.leave_free(30e6)
    completions = generate_batch(model, lists, max_new_tokens=3)
    assert [each.token_ids for each in completions] == [alone(loaded, ids, 3) for ids in lists]
    assert RAN_OUT not in caplog.text


def test_weights_that_have_yet_to_be_converted_are_not_room(on_gpu, tmp_path, simulator, caplog):
    folder = write_long(
        tmp_path, num_hidden_layers=12, intermediate_size=2048, dtype=torch.bfloat16
    )
    model = on_gpu(folder, dtype="float32", device_memory="auto", host_memory="auto")
    converted = sum(unit.converted_size for unit in runtime_of(model).pipeline.allocation.converted)
    simulator.leave_free(1.15 * converted)
    assert_batches(model, reference(folder, dtype="float32"), random_prompts(24, 30, 40))
    assert RAN_OUT not in caplog.text


@pytest.mark.parametrize("fields", [GPT_OSS, {}], ids=["eager", "math"])
def test_a_long_row_is_taken_in_chunks(on_gpu, tmp_path, simulator, caplog, fields):
    """The scores of all its tokens at once would take 64 MB for each copy."""
    folder = write_long(tmp_path, **fields)
    model = on_gpu(folder, exact=True)
    simulator.leave_free(60e6)
    assert_batches(
        model, reference(folder), random_prompts(1, 2000, 2000) + random_prompts(3, 5, 50)
    )
    assert model.feed.stats().passes == 1 + 2
    assert "does not fit at once" not in caplog.text
    assert RAN_OUT not in caplog.text


def test_the_command_takes_a_long_prompt_in_chunks(tmp_path, simulator, capsys):
    arguments = ["generate", str(write_long(tmp_path, **GPT_OSS)), "many words " * 180, "-n", "4"]
    assert main([*arguments, "--device", "cpu"]) == 0
    expected = capsys.readouterr().out
    trace = str(tmp_path / "trace.json")
    simulator.leave_free(60e6)
    assert main([*arguments, "--device", "cuda", "--device-memory", "min", "--trace", trace]) == 0
    assert capsys.readouterr().out == expected
    assert set(re.findall(r'"pass (\d+)"', Path(trace).read_text())) == {"1", "2", "3", "4"}


@pytest.mark.parametrize(
    ("fields", "at_call"), [({}, 1), ({}, 4), (MOE, 2)], ids=["prefill", "decoding", "experts"]
)
def test_another_program_takes_the_memory(on_gpu, tmp_path, simulator, caplog, fields, at_call):
    model, lists = on_gpu(write_long(tmp_path, **fields), exact=True), random_prompts(24, 60, 100)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "temperature": 2.0, "seed": 3}
    expected, calls = generate_batch(model, lists, **options), []
    little = simulator.state.allocated + (1.2e6 if at_call == 4 else 2e6)

    def take_memory(*_):
        calls.append(0)
        if len(calls) == at_call:
            simulator.state.capacity = int(little)

    simulator.leave_free(60e6)
    model.model.layers[1].register_forward_pre_hook(take_memory)
    assert generate_batch(model, lists, **options) == expected
    assert caplog.text.count(RAN_OUT) == 1


def test_a_row_that_needs_more_than_was_estimated(on_gpu, tmp_path, simulator, caplog):
    def hoard(_, inputs):
        torch.empty(inputs[0].shape[:2].numel() * 100_000, dtype=torch.uint8, device="cuda")

    model = on_gpu(write_long(tmp_path))
    model.model.norm.register_forward_pre_hook(hoard)
    simulator.leave_free(40e6)
    assert_batches(
        model, reference(tmp_path), random_prompts(1, 900, 900) + random_prompts(6, 100, 120)
    )
    assert RAN_OUT in caplog.text
    assert "does not fit at once" in caplog.text


def test_a_row_that_cannot_fit_is_named_and_the_others_are_saved(
    on_gpu, tmp_path, simulator, capsys
):
    folder = write_long(tmp_path / "model")
    texts = ["short"] * 3 + ["a" * 15_000] + ["short"] * 30
    rows = [
        {"custom_id": n, "url": "/v1/completions", "body": {"prompt": text, "max_tokens": 2}}
        for n, text in enumerate(texts)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    out = tmp_path / "out.jsonl"
    command = ["batch", str(folder), f"-i{tmp_path}/in.jsonl", f"-o{out}", "--device-memory=min"]
    simulator.leave_free(2e6)
    assert main(command) == 1
    error = capsys.readouterr().err
    assert "Input line 4 could not run. A prompt of 15,000 tokens" in error
    assert [json.loads(line)["error"] for line in out.read_text().splitlines()] == [None] * 33

    with pytest.raises(LayerfeedError, match=r"Item 3 cannot run.*smaller device_memory"):
        score(on_gpu(folder), texts)
    predictor = Predictor(folder, device_memory="min", should_continue_on_error=True)
    with predictor._model.feed, pytest.raises(LayerfeedError, match="does not fit"):
        predictor({"prompt": texts[3:4]})

    simulator.leave_free(1e9)
    assert main(command) == 0
    assert "34 of 34 rows are saved, 0 as errors. 1 were done now" in capsys.readouterr().err


def test_a_reply_that_outgrows_the_memory_is_not_made_again(on_gpu, tmp_path, simulator):
    def hoard(*_):
        kept.append(torch.empty(1 << 20, dtype=torch.uint8, device="cuda"))

    model, kept = on_gpu(write_long(tmp_path), exact=True), []
    model.model.norm.register_forward_pre_hook(hoard)
    simulator.leave_free(10e6)
    with pytest.raises(LayerfeedError, match=r"with its reply.*fewer new tokens"):
        generate_batch(model, [[5] * 100], max_new_tokens=9000, min_new_tokens=9000)
    assert model.feed.stats().passes == len(kept) < 10


def test_a_device_with_no_memory_left_ends_the_batch_at_once(on_gpu, tiny, simulator):
    model, calls = on_gpu(tiny), []

    def take_all(*_):
        calls.append(0)
        simulator.state.capacity = 0

    model.model.layers[0].register_forward_pre_hook(take_all)
    with pytest.raises(LayerfeedError, match="no memory left on cuda:0"):
        score(model, random_prompts(500, 5, 9))
    simulator.reset()
    assert len(calls) < 10


def test_a_wide_batch_does_not_copy_experts_for_each_token(on_gpu, tmp_path, simulator):
    """transformers would, for speed on a GPU: 128 rows pick 50 MB of them in a layer."""
    model = on_gpu(write_long(tmp_path, **MOE), host_memory="auto", device_memory="auto")
    assert not runtime_of(model).pipeline.routes_experts
    simulator.state.largest_allocation = 0
    generate_batch(model, random_prompts(128, 2, 2), max_new_tokens=2)
    assert simulator.state.largest_allocation < 4e6
