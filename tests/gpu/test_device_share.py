"""For a batch, an automatic `device_memory` leaves room for caches where that is faster."""

import pytest

from layerfeed import generate_batch, plan
from layerfeed.api.auto_model import open_for_batch
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.pipeline.devices import free_memory
from layerfeed.planning import workload
from layerfeed.ray import Predictor
from tests.support.checkpoints import IDS, greedy, reference, write_llama, write_tokenizer

FREE = 24_000_000
FIELDS = {"num_hidden_layers": 17, "hidden_size": 256, "intermediate_size": 640}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def folder(ram):
    """It has 44 MB of weights, and a row of 1,000 tokens has 2 MB of cache."""
    folder = write_llama(ram / "device-share", **FIELDS, **HEADS)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def open_with(folder, simulator, monkeypatch):
    """Opens the model for so many rows, on a card that is scaled down with it."""
    monkeypatch.setattr(free_memory, "_RESERVE", 0)
    models = []

    def open_model(rows, free=FREE, **options):
        for model in models:
            model.feed.close()
        simulator.leave_free(free)
        options = {"device": "cuda", "host_memory": "min"} | options
        models.append(open_for_batch(folder, options, rows))
        return models[-1]

    yield open_model
    for model in models:
        model.feed.close()


def share_of(model, free=FREE):
    return model.feed.stats().device_bytes / free


def test_many_rows_take_memory_from_the_weights(open_with, folder):
    usual = open_with(rows=1)
    assert share_of(usual) > 0.7
    usual_room = MemoryEstimate.of(usual).room.total

    model = open_with(rows=256)
    assert 0.2 < share_of(model) <= 0.25
    assert MemoryEstimate.of(model).room.total > 2.5 * usual_room
    (completion,) = generate_batch(model, IDS[:1].tolist(), max_new_tokens=2)
    assert completion.token_ids == greedy(reference(folder), IDS[:1], 2)[0, -2:].tolist()


def test_few_rows_take_only_what_they_lack(open_with):
    assert 0.3 < share_of(open_with(rows=14)) < 0.7


def test_an_explicit_budget_is_kept(open_with):
    assert share_of(open_with(rows=256, device_memory=int(0.7 * FREE))) > 0.65
    assert share_of(open_with(rows=256, max_memory={0: int(0.7 * FREE)})) > 0.65


def test_a_model_that_fits_stays_on_the_device(open_with):
    assert open_with(rows=256, free=64e6).feed.stats().streamed_bytes == 0


def test_weights_are_not_pushed_out_to_storage_for_a_few_more_rows(open_with):
    """The host holds just what the device does not, so every further byte would be read."""
    model = open_with(rows=256, free=48e6, host_memory="20MB")
    assert share_of(model, 48e6) > 0.7
    assert model.feed.stats().streamed_bytes == 0


def test_a_job_is_priced_with_the_budget_that_it_would_get(open_with, folder, monkeypatch):
    stats = open_with(rows=256).feed.stats()
    open_with(rows=256, device_memory="min")  # It leaves the card free.
    monkeypatch.setattr(workload, "_BEYOND_CACHES", 1 << 20)
    monkeypatch.setattr(workload, "_TRANSFER_BYTES", 1 << 20)
    monkeypatch.setattr(workload, "ENOUGH_SECONDS", 0)
    monkeypatch.setattr(workload, "_SECONDS_FOR_A_PART", 0)
    job = {"rows": 256, "prompt_tokens": 4, "new_tokens": 2}
    planned = plan(folder, device="cuda", host_memory="min", **job)
    assert planned.device_bytes == pytest.approx(stats.device_bytes, rel=0.05)
    assert planned.job_bytes_read > planned.job_passes * 0.9 * stats.streamed_bytes


def test_the_predictor_opens_for_a_batch(open_with, folder, simulator):
    simulator.leave_free(FREE)
    before = simulator.state.allocated
    predictor = Predictor(folder, device="cuda", host_memory="min", max_new_tokens=1)
    assert simulator.state.allocated - before < 0.3 * FREE
    assert len(predictor({"prompt": ["Hi"]})["generated_text"]) == 1
    predictor._model.feed.close()
