import logging
import re

import pytest
import torch

from layerfeed import LayerfeedError
from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import (
    IDS,
    assert_right,
    bytes_per_pass,
    greedy,
    reference_logits,
    weight_bytes,
    write_llama,
)
from tests.support.zoo import write_shrunken


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_that_fits_is_read_once(stream, tmp_path, kind, dtype):
    folder = write_llama(tmp_path, kind=kind, tie_word_embeddings=kind == "llama")
    model = stream(folder, host_memory="auto", dtype=dtype)
    greedy(model, count=5)
    assert torch.equal(model(input_ids=IDS).logits, reference_logits(folder, dtype=dtype))
    assert model.feed.stats().bytes_read == weight_bytes(folder)


@pytest.mark.parametrize("kind", ["gpt2", "bart", "gemma4_text", "opt"])
def test_a_cast_model_is_read_once_in_whatever_order_it_runs(stream, tmp_path, kind):
    folder = write_shrunken(kind, tmp_path)
    model = stream(folder, host_memory="auto", dtype=torch.bfloat16)
    greedy(model)
    assert model.feed.stats().bytes_read <= weight_bytes(folder)


def test_units_that_never_leave_the_ring_do_not_count_as_streamed(stream, tiny):
    for budget in range(740_000, 860_000, 20_000):
        model = stream(tiny, host_memory=budget)
        assert (model.feed.stats().streamed_bytes == 0) == (bytes_per_pass(model) <= 256)


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.8, 0.97, 1.03])
@pytest.mark.parametrize("exact", [False, True])
def test_spare_memory_saves_reads(stream, deep, share, exact):
    size = weight_bytes(deep)
    model = stream(deep, host_memory=int(size * share), exact=exact)
    assert_right(model, deep)
    assert model.feed.stats().host_bytes <= size * share
    assert bytes_per_pass(model) <= size * min(1.02, 1.2 - share)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "olmo2", "gemma2", "gpt2", "mixtral"])
@pytest.mark.parametrize("host_memory", ["min", "400kB"])
def test_no_byte_is_read_twice_in_a_pass(stream, tmp_path, kind, host_memory):
    folder = write_shrunken(kind, tmp_path)
    host_memory = "1.5MB" if kind == "mixtral" and host_memory != "min" else host_memory
    # Spare memory would keep the experts that this one token picks.
    options = {"experts_implementation": "batched_mm"} if host_memory == "1.5MB" else {}
    model = stream(folder, host_memory=host_memory, prefetching=False, **options)
    rows = 2 * 64 * 4  # One token and one position.
    streamed = model.feed.stats().streamed_bytes
    assert streamed <= bytes_per_pass(model) <= streamed + rows <= weight_bytes(folder) + rows


def test_min_keeps_nothing_and_looks_rows_up(stream, tiny):
    table = 320 * 64 * 4
    model = stream(tiny, prefetching=False)
    assert bytes_per_pass(model) == weight_bytes(tiny) - table + 64 * 4


def test_reading_runs_on_into_the_next_token(stream, deep):
    model = stream(deep, host_memory=weight_bytes(deep) // 6)
    greedy(model, count=2)
    pipeline = runtime_of(model).pipeline
    first = pipeline.allocation.streamed(pipeline.units)[0]
    pipeline.reader.wait(pipeline.lender._queue._reads[first])
    assert first.name.startswith("model.layers.0")


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"dtype": "float64"}])
def test_too_small_a_budget_names_the_least_that_works(stream, tiny, options):
    with pytest.raises(LayerfeedError, match="host_memory is too small") as error:
        stream(tiny, host_memory=100, **options)
    least = int(re.search(r"host_memory=(\d+)", str(error.value))[1])
    assert stream(tiny, **options).feed.stats().host_bytes == least
    for budget in (least, least + 1, least * 2):
        model = stream(tiny, host_memory=budget, **options)
        assert_right(model, tiny, dtype=options.get("dtype"))
        assert model.feed.stats().host_bytes <= budget
    with pytest.raises(LayerfeedError, match=f"{least} bytes"):
        stream(tiny, host_memory=least - 1, **options)


def test_a_long_prompt_scans_the_table_instead_of_asking_for_each_row(stream, tmp_path):
    folder = write_llama(tmp_path, vocab_size=4000, num_hidden_layers=1)
    ids = torch.arange(3, 4000, 3).view(1, -1)
    model = stream(folder)
    torch.testing.assert_close(model(input_ids=ids).logits, reference_logits(folder, ids))
    assert model.feed.stats().requests < 100


@pytest.mark.parametrize(
    ("remote", "host_memory", "notices"), [(True, "min", 1), (True, "auto", 0), (False, "min", 0)]
)
def test_remote_rereading_is_announced_once(stream, server, caplog, remote, host_memory, notices):
    with caplog.at_level(logging.WARNING, "layerfeed"):
        greedy(stream(server.url if remote else server.folder, host_memory=host_memory))
    said = [message for message in caplog.messages if "every token" in message]
    assert len(said) == notices
    assert all("772 kB" in message and "host_memory" in message for message in said)
