"""Every causal architecture of the installed transformers, at the least memory."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from layerfeed import AutoModel, LayerfeedError, score
from layerfeed.batch.generation import generate_within
from layerfeed.models import compat, traits
from layerfeed.models.chunks.shared_pass import CallCache
from tests.support.checkpoints import IDS, greedy, reference
from tests.support.drafts import forced_trees, notices
from tests.support.engine import with_room
from tests.support.floors import ARCHITECTURES, Tally, folder_of_all_workers, installed_floors
from tests.support.threads import at_once, on_one_core
from tests.support.zoo import UnsuitableError, blaming_transformers, write_shrunken

# If one of these is skipped, the shrinking has broken and not the architecture.
NEVER_SKIPPED = {"llama", "gpt2", "mixtral", "mamba", "rwkv", "prophetnet", "qwen3_moe", "opt"}
PROMPTS = [IDS[:1, :5], IDS[1:], torch.cat([IDS[:1, :3], IDS[1:, 3:8]], dim=1)]
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
SHARED_PASSES = 3
DRAFTED_TOKENS = 7


def assert_near(found, expected, share=1e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=share * expected.abs().max().item())


def check_against_transformers(stream, folder, dtype, loaded):
    """Returns the exact model and the default one."""
    modes = (True, False)
    with torch.no_grad(), blaming_transformers():
        logits, tokens = loaded(input_ids=IDS).logits, greedy(loaded, count=3)
    # Slices of a matrix may round differently from the whole, by an ulp or so in each layer.
    rounding = 1e-4 if dtype == torch.float32 else 3e-2
    models = [stream(folder, dtype=dtype, exact=exact) for exact in modes]
    for model, exact in zip(models, modes, strict=True):
        assert isinstance(model, type(loaded))
        first = model(input_ids=IDS).logits
        assert_near(first, logits, 0 if exact else rounding)
        if exact or dtype == torch.float32 or torch.equal(first, logits):  # Else ties may flip.
            assert torch.equal(greedy(model, count=3), tokens)
        assert torch.equal(model(input_ids=IDS).logits, first)
    return models


@torch.no_grad()
def check_shared_passes(exact, default, loaded):
    """Prompts of unequal length, in threads and as a batch, against each one alone.

    Returns whether the batch took the paged engine.
    """
    count = SHARED_PASSES
    alone = [greedy(loaded, ids, count, **WITH_LOGITS) for ids in PROMPTS]
    passes = exact.feed.stats().passes
    calls = [partial(greedy, exact, ids, count, **WITH_LOGITS) for ids in PROMPTS]
    for future, expected in zip(at_once(exact, calls), alone, strict=True):
        assert all(map(torch.equal, future.result().logits, expected.logits))
    assert exact.feed.stats().passes == passes + count

    lists = [ids[0].tolist() for ids in PROMPTS]
    default.tokenizer = SimpleNamespace(decode=lambda ids, **_: "", eos_token_id=None)
    is_paged = check_batch(default, lists, alone)
    for result, ids in zip(score(default, lists), PROMPTS, strict=True):
        logits = loaded(input_ids=ids.to(loaded.device), use_cache=False).logits.cpu()
        expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=1e-4, atol=1e-3)
    return is_paged


def check_batch(model, lists, alone):
    """The paged engine takes the prompts in several calls, and then decodes them in one."""
    is_paged, calls = not traits.obstacle_to_own_cache(model), []
    memory = with_room(model, tokens_at_once=11) if is_paged else None
    options = {"min_new_tokens": SHARED_PASSES, "logprobs": 0}

    def note(_, args, inputs):
        calls.append((type(inputs.get(compat.cache_argument())), inputs.get("input_ids")))

    passes = model.feed.stats().passes
    with model.register_forward_pre_hook(note, with_kwargs=True):
        completions = generate_within(model, lists, SHARED_PASSES, options, memory)
    for completion, expected in zip(completions, alone, strict=True):
        tokens = expected.sequences[0, -SHARED_PASSES:, None]
        logprobs = torch.cat(expected.logits).log_softmax(-1).gather(1, tokens)
        assert completion.token_ids == tokens.flatten().tolist()
        assert completion.logprobs == pytest.approx(logprobs.flatten().tolist(), abs=1e-3)
    assert {cache is CallCache for cache, _ in calls} == {is_paged}
    if is_paged:
        prefill = [5, 8, 12] if traits.has_recurrence(model) else [11, 11]
        assert [ids.numel() for _, ids in calls] == [*prefill, 3, 3]
        assert model.feed.stats().passes == passes + SHARED_PASSES
    return is_paged


@torch.no_grad()
def check_slices(model, loaded):
    linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    assert any(len(weight.state.pieces) > 2 for weight in linear)
    assert_near(model(input_ids=IDS).logits, loaded(input_ids=IDS).logits)


@torch.no_grad()
def check_drafts(model, loaded, caplog):
    """Returns whether the draft ran. If it did not, the user must have been told.

    As its own draft a model is always right, so its logits are seen deep in a tree.
    """
    caplog.clear()
    before = model.feed.stats().passes
    found = greedy(model, IDS[:1], DRAFTED_TOKENS, **WITH_LOGITS)
    passes = model.feed.stats().passes - before
    expected = greedy(loaded, IDS[:1], DRAFTED_TOKENS, **WITH_LOGITS)
    assert torch.equal(found.sequences, expected.sequences)
    assert_near(torch.cat(found.logits), torch.cat(expected.logits))

    if notices(caplog):
        assert passes >= DRAFTED_TOKENS
        return False
    assert passes < DRAFTED_TOKENS
    return True


@torch.no_grad()
def sees_later_tokens(model):
    whole = model(input_ids=IDS).logits
    start = model(input_ids=IDS[:, :5]).logits
    return not torch.allclose(whole[:, :5], start, atol=1e-3)


def write_or_skip(model_type, folder):
    try:
        return write_shrunken(model_type, folder)
    except UnsuitableError as error:
        assert model_type not in NEVER_SKIPPED
        pytest.skip(str(error))


def tally_of(zoo, tmp_path_factory):
    return Tally(folder_of_all_workers(tmp_path_factory) / zoo, installed_floors())


def write_or_count(model_type, folder, tally):
    """Like `write_or_skip`, and a skip counts against the floors."""
    try:
        return write_or_skip(model_type, folder)
    except pytest.skip.Exception:
        for feat in installed_floors():
            tally.does_not(feat, model_type)
        raise


@pytest.fixture
def cores(model_type):
    """The common architectures get every core, as they get a real disk. The rest save time."""
    with nullcontext() if model_type in NEVER_SKIPPED else on_one_core():
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("cores")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture(model_type, stream, tmp_path, ram_path, tmp_path_factory, caplog):
    tally = tally_of("cpu-zoo", tmp_path_factory)
    root = tmp_path if model_type in NEVER_SKIPPED else ram_path
    folder = write_or_count(model_type, root / "float32", tally)
    loaded = reference(folder, experts_implementation="eager")
    models = check_against_transformers(stream, folder, torch.float32, loaded)
    # In transformers 5.17, Doge is causal only if it is given padding or another mask.
    is_consistent = not (model_type == "doge" and sees_later_tokens(loaded))
    if not (is_consistent and check_shared_passes(*models, loaded)):
        tally.does_not("take the paged engine", model_type)
    sliced = stream(folder, draft=folder, draft_policy=forced_trees(), least_cap=6000)
    check_slices(sliced, loaded)
    if not (is_consistent and check_drafts(sliced, loaded, caplog)):
        tally.does_not("take a draft", model_type)

    loaded = reference(folder, dtype=torch.bfloat16, experts_implementation="eager")
    # Saved in bf16 for half of them, and cast while streaming for the rest.
    if len(model_type) % 2:
        folder = root / "bfloat16"
        loaded.save_pretrained(folder, max_shard_size="150KB")
        loaded = reference(folder, dtype=torch.bfloat16, experts_implementation="eager")
    try:
        check_against_transformers(stream, folder, torch.bfloat16, loaded)
    except UnsuitableError:  # transformers itself mixes dtypes in this one.
        assert model_type not in NEVER_SKIPPED
        tally.does_not("run in bfloat16", model_type)


def test_only_a_failure_of_transformers_is_a_reason_to_skip(tmp_path):
    with pytest.raises(UnsuitableError, match="no-such-type"), blaming_transformers():
        AutoConfig.for_model("no-such-type")
    with pytest.raises(LayerfeedError), blaming_transformers():
        AutoModel.from_pretrained(tmp_path)
    with pytest.raises(AssertionError), blaming_transformers():
        assert_near(torch.ones(1), torch.zeros(1))


def test_the_architecture_that_breaks_a_floor_fails(tmp_path):
    floors = {"run": len(ARCHITECTURES) - 1}
    Tally(tmp_path, floors).does_not("run", "first")
    with pytest.raises(AssertionError, match="2 do not: first, second"):
        Tally(tmp_path, floors).does_not("run", "second")
