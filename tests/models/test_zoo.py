"""Every causal architecture of the installed transformers, at the least memory."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from layerfeed import generate_batch, score
from layerfeed.models import fitting
from layerfeed.models.speculation.costs import PassCosts
from layerfeed.models.speculation.drafters import Calibration
from tests.support.checkpoints import IDS, greedy, reference, reference_logits
from tests.support.threads import at_once
from tests.support.zoo import UnsuitableError, write_shrunken

# If one of these is skipped, the shrinking has broken and not the architecture.
NEVER_SKIPPED = {"llama", "gpt2", "mixtral", "mamba", "rwkv", "prophetnet", "qwen3_moe", "opt"}
TWO_BRANCHES = torch.tensor([0.8, 0.1])  # A random model is sure of nothing.


def check_against_transformers(stream, folder, dtype):
    loaded = reference(folder, dtype=dtype, experts_implementation="eager")
    with torch.no_grad():
        logits, tokens = loaded(input_ids=IDS).logits, greedy(loaded, count=3)
    # Slices of a matrix may round differently from the whole, by an ulp or so in each layer.
    rounding = (1e-4 if dtype == torch.float32 else 3e-2) * logits.abs().max().item()
    for exact in (True, False):
        model = stream(folder, dtype=dtype, exact=exact)
        assert isinstance(model, type(loaded))
        first = model(input_ids=IDS).logits
        torch.testing.assert_close(first, logits, rtol=0, atol=0 if exact else rounding)
        if exact or dtype == torch.float32 or torch.equal(first, logits):  # Else ties may flip.
            assert torch.equal(greedy(model, count=3), tokens)
        assert torch.equal(model(input_ids=IDS).logits, first)
        model.feed.close()


def check_shared_passes(stream, folder):
    """Prompts of unequal length, in threads and as micro-batches, against each one alone."""
    model, prompts = stream(folder, exact=True), [IDS[:1, :5], IDS[1:], IDS[:1, 2:10]]
    options = {"count": 3, "output_logits": True, "return_dict_in_generate": True}
    loaded = reference(folder, experts_implementation="eager")
    alone = [greedy(loaded, ids, **options) for ids in prompts]
    futures = at_once(model, [partial(greedy, model, ids, **options) for ids in prompts])
    for future, expected in zip(futures, alone, strict=True):
        assert all(map(torch.equal, future.result().logits, expected.logits))
    assert model.feed.stats().passes == 3

    model, lists = stream(folder), [ids[0].tolist() for ids in prompts]
    model.tokenizer = SimpleNamespace(decode=lambda ids, **_: "")
    completions = generate_batch(model, lists, max_new_tokens=3, min_new_tokens=3)
    assert [c.token_ids for c in completions] == [a.sequences[0, -3:].tolist() for a in alone]
    for result, ids in zip(score(model, lists), prompts, strict=True):
        with torch.no_grad():
            expected = loaded(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        expected = expected.gather(1, ids[0, 1:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=1e-4, atol=1e-3)


def check_drafts(stream, folder):
    """As its own draft a model is always right, so its logits are seen deep in each tree."""
    options = {"ids": IDS[:1], "count": 7, "output_logits": True, "return_dict_in_generate": True}
    expected = greedy(reference(folder), **options)
    found = greedy(stream(folder, draft=folder), **options)
    assert torch.equal(found.sequences, expected.sequences)
    logits = torch.cat(expected.logits)
    rounding = 1e-4 * logits.abs().max().item()
    torch.testing.assert_close(torch.cat(found.logits), logits, rtol=0, atol=rounding)


def check_every_matrix_sliced(stream, folder):
    model, logits = stream(folder), reference_logits(folder)
    linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    assert any(len(weight.cell.pieces) > 2 for weight in linear)
    rounding = 1e-4 * logits.abs().max().item()
    torch.testing.assert_close(model(input_ids=IDS).logits, logits, rtol=0, atol=rounding)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_architecture(model_type, stream, tmp_path, monkeypatch):
    try:
        folder = write_shrunken(model_type, tmp_path)
    except UnsuitableError as error:
        assert model_type not in NEVER_SKIPPED
        pytest.skip(str(error))
    check_against_transformers(stream, folder, torch.float32)
    check_shared_passes(stream, folder)
    with monkeypatch.context() as forcing:
        forcing.setattr(PassCosts, "seconds", lambda _, tokens: 1e4 + tokens)
        forcing.setattr(Calibration, "odds", lambda _, logits: TWO_BRANCHES.expand(len(logits), 2))
        check_drafts(stream, folder)
    with monkeypatch.context() as forcing:
        forcing.setattr(fitting, "least_cap", lambda *_, **__: 6000)
        check_every_matrix_sliced(stream, folder)
    # Saved in bf16 for half of them, and cast while streaming for the rest.
    if len(model_type) % 2:
        folder = tmp_path / "bf16"
        reference(tmp_path, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="150KB")
    try:
        reference_logits(folder, dtype=torch.bfloat16)
    except RuntimeError:  # transformers itself mixes dtypes in this one.
        assert model_type not in NEVER_SKIPPED
        return
    check_against_transformers(stream, folder, torch.bfloat16)
