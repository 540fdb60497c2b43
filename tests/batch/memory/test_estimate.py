"""A batch stays within the host's memory, although masks and scores are quadratic."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from layerfeed import LayerfeedError, generate_batch, score
from layerfeed.batch.memory.footprint import measure_footprint
from layerfeed.batch.scoring import score_within
from layerfeed.models import compat, traits
from layerfeed.models.running.feed import runtime_of
from tests.batch.test_generation import LISTS, alone, assert_scores
from tests.support.checkpoints import TINY, reference, write_llama, write_model, write_tokenizer
from tests.support.engine import with_room
from tests.support.prompts import GPT_OSS, random_prompts, write_long
from tests.support.zoo import write_shrunken

GB = 10**9


@pytest.fixture
def leave_free(monkeypatch):
    """Make the system report this much free memory. The estimate itself is the real one."""

    def set_to(size):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=int(size)))

    return set_to


def memory(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def peak_growth(work):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = memory("VmRSS")
    return work(), memory("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc")
@pytest.mark.parametrize(
    ("fields", "prompts"),
    [({}, (8, 8000, 8192)), (GPT_OSS, (32, 2048, 2048))],
    ids=["masks", "scores"],
)
def test_long_prompts_run_within_the_room(stream, tmp_path, leave_free, caplog, fields, prompts):
    model, lists = stream(write_long(tmp_path, **fields)), random_prompts(*prompts)
    leave_free(2 * GB)
    completions, growth = peak_growth(lambda: generate_batch(model, lists, max_new_tokens=1))
    assert growth < 0.6 * 2 * GB
    assert completions[3].token_ids == alone(reference(tmp_path), lists[3], 1)
    assert [record.message for record in caplog.records if record.name == "layerfeed"] == []


def test_a_row_that_would_get_the_process_killed_is_not_tried(stream, tmp_path, leave_free):
    write_tokenizer(write_llama(tmp_path, kind="bloom"))  # It takes no chunks, and is eager.
    model = stream(tmp_path)
    leave_free(2 * GB)
    with pytest.raises(LayerfeedError, match=r"Item 1 cannot run.*100,000 tokens.*host_memory"):
        score(model, [[5, 6], [7] * 100_000])
    assert_scores(model, reference(tmp_path), LISTS[:2])


def test_a_high_limit_on_new_tokens_neither_refuses_nor_narrows(stream, tmp_path, leave_free):
    """At their limit the caches would fill the room, and the rows end at their first token."""
    model, widths = stream(write_long(tmp_path, max_position_embeddings=1 << 24)), []
    model.model.norm.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[:2].numel()))
    ends_at_once = {"sequence_bias": [[[2], 100.0]]}
    leave_free(2 * GB)
    (completion,) = generate_batch(model, [[5, 6]], max_new_tokens=10**7, **ends_at_once)
    assert completion.token_ids == [2]
    generate_batch(model, [[n, 6] for n in range(10, 74)], max_new_tokens=8000, **ends_at_once)
    assert widths == [2, 64 * 2]


def test_a_budget_that_may_never_fill_refuses_no_row(stream, tmp_path, leave_free):
    model = stream(folder := write_llama(tmp_path, kind="mixtral"), host_memory="2MB")
    leave_free(1.9e6)
    assert_scores(model, reference(folder), [[5, 6, 7]])


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "deepseek_v32", "qwen3_5"])
def test_the_size_of_the_cache(stream, tmp_path, model_type):
    model = stream(write_shrunken(model_type, tmp_path))
    cache = model(torch.full((1, 10), 5), use_cache=True)[compat.cache_argument()]
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    size = sum(t.nbytes for t in tensors if t is not None)
    estimate = measure_footprint(model)
    assert size <= 10 * estimate.full_layers * estimate.cached_per_layer <= 1.2 * size


@pytest.mark.parametrize("kind", ["bidirectional", "several axes"])
def test_what_chunks_would_change_takes_none(stream, tmp_path, kind):
    if kind == "bidirectional":
        write_llama(tmp_path, kind="gemma", head_dim=16, use_bidirectional_attention=True)
    else:
        vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
        config = transformers.Qwen2VLConfig(text_config=TINY, vision_config=vision)
        write_model(transformers.Qwen2VLForConditionalGeneration(config), tmp_path)
    assert not traits.takes_chunks(stream(tmp_path))


def test_one_passing_shortage_does_not_end_a_lone_row(stream, tiny):
    model, sizes = stream(tiny), [1, 1 << 55]
    model.model.norm.register_forward_pre_hook(lambda *_: torch.empty(sizes.pop()).is_meta or None)
    assert_scores(model, reference(tiny), LISTS[:1])
    assert sizes == []


def test_a_refusal_of_the_allocator_is_met_with_fewer_rows(stream, tiny, caplog):
    def refuse_many(_, inputs):
        torch.empty(1 << 55 if len(inputs[0]) > 3 else 1)

    model = stream(tiny)
    model.model.norm.register_forward_pre_hook(refuse_many)
    assert_scores(model, reference(tiny))
    assert caplog.text.count("ran out of memory on cpu") == 1


def test_the_room_grows_back_after_a_passing_shortage(stream, tiny):
    def note(_, inputs):
        widths.append(len(inputs[0]))
        torch.empty(1 << 55 if len(widths) == 1 else 1)

    model, widths = stream(tiny, host_memory="auto"), []
    model.model.norm.register_forward_pre_hook(note)
    score_within(model, [[5] * 20] * 2000, with_room(model, waiting=400_000, working=10**9))
    assert widths[1] < 0.6 * widths[0]
    assert max(widths[-5:]) >= widths[0]


def test_weights_that_have_yet_to_be_read_are_not_room(stream, tmp_path):
    model = stream(write_llama(tmp_path, kind="mixtral"), host_memory="2MB")
    pipeline, amounts = runtime_of(model).pipeline, []
    for ids in ([5], list(range(3, 300))):
        amounts.append(pipeline.unclaimed().host)
        model(torch.tensor([ids]))
    assert amounts[0] > 0.95 * model.feed.stats().host_bytes
    assert amounts[0] > amounts[1] > pipeline.unclaimed().host  # One token picks few experts.
