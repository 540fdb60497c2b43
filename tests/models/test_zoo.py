"""Every causal architecture of the installed transformers, at the least memory."""

import contextlib
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from layerfeed import generate_batch, score
from layerfeed.models.speculation.costs import PassCosts
from layerfeed.models.speculation.drafters import Calibration
from tests.support.checkpoints import IDS, greedy, reference
from tests.support.threads import at_once
from tests.support.zoo import UnsuitableError, write_shrunken

# If one of these is skipped, the shrinking has broken and not the architecture.
NEVER_SKIPPED = {"llama", "gpt2", "mixtral", "mamba", "rwkv", "prophetnet", "qwen3_moe", "opt"}
TWO_BRANCHES = torch.tensor([0.8, 0.1])  # A random model is sure of nothing.
PROMPTS = [IDS[:1, :5], IDS[1:], IDS[:1, 2:10]]
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def assert_near(found, expected, share=1e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=share * expected.abs().max().item())


def check_against_transformers(stream, folder, dtype, loaded=None, modes=(True, False)):
    """Returns a model for each value of `exact` in `modes`."""
    loaded = loaded or reference(folder, dtype=dtype, experts_implementation="eager")
    with torch.no_grad():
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
    """Prompts of unequal length, in threads and as micro-batches, against each one alone."""
    alone, passes = (
        [greedy(loaded, ids, 2, **WITH_LOGITS) for ids in PROMPTS],
        exact.feed.stats().passes,
    )
    futures = at_once(exact, [partial(greedy, exact, ids, 2, **WITH_LOGITS) for ids in PROMPTS])
    for future, expected in zip(futures, alone, strict=True):
        assert all(map(torch.equal, future.result().logits, expected.logits))
    assert exact.feed.stats().passes == passes + 2

    lists = [ids[0].tolist() for ids in PROMPTS]
    default.tokenizer = SimpleNamespace(decode=lambda ids, **_: "")
    completions = generate_batch(default, lists, max_new_tokens=2, min_new_tokens=2)
    assert [c.token_ids for c in completions] == [a.sequences[0, -2:].tolist() for a in alone]
    for result, ids in zip(score(default, lists), PROMPTS, strict=True):
        logits = loaded(input_ids=ids.to(loaded.device), use_cache=False).logits.cpu()
        expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=1e-4, atol=1e-3)


@torch.no_grad()
def check_slices_and_drafts(model, loaded):
    linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    assert any(len(weight.state.pieces) > 2 for weight in linear)
    assert_near(model(input_ids=IDS).logits, loaded(input_ids=IDS).logits)
    check_drafts(model, loaded)


def check_drafts(model, loaded):
    """As its own draft a model is always right, so its logits are seen deep in a tree."""
    found, expected = (greedy(each, IDS[:1], 4, **WITH_LOGITS) for each in (model, loaded))
    assert torch.equal(found.sequences, expected.sequences)
    assert_near(torch.cat(found.logits), torch.cat(expected.logits))


@contextlib.contextmanager
def forcing_trees():
    with pytest.MonkeyPatch.context() as forcing:
        forcing.setattr(PassCosts, "seconds", lambda _, tokens: 1e4 + tokens)
        forcing.setattr(Calibration, "odds", lambda _, logits: TWO_BRANCHES.expand(len(logits), 2))
        yield forcing


def write_or_skip(model_type, folder):
    try:
        return write_shrunken(model_type, folder)
    except UnsuitableError as error:
        assert model_type not in NEVER_SKIPPED
        pytest.skip(str(error))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_architecture(model_type, stream, tmp_path):
    folder = write_or_skip(model_type, tmp_path)
    loaded = reference(folder, experts_implementation="eager")
    if os.environ.get("LAYERFEED_BRIEF_ZOO") and model_type not in NEVER_SKIPPED:
        check_against_transformers(stream, folder, torch.float32, loaded, modes=[True])
        return
    models = check_against_transformers(stream, folder, torch.float32, loaded)
    check_shared_passes(*models, loaded)
    with forcing_trees():
        check_slices_and_drafts(stream(folder, draft=folder, least_cap=6000), loaded)

    loaded = reference(folder, dtype=torch.bfloat16, experts_implementation="eager")
    # Saved in bf16 for half of them, and cast while streaming for the rest.
    if len(model_type) % 2:
        loaded.save_pretrained(folder := tmp_path / "bf16", max_shard_size="150KB")
        loaded = reference(folder, dtype=torch.bfloat16, experts_implementation="eager")
    check_against_transformers(stream, folder, torch.bfloat16, loaded)
