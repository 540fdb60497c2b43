"""Every causal architecture on `cuda`, against transformers on the same device."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from layerfeed.batch.generation import generate_within
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.scoring import score_within
from layerfeed.models import traits
from tests.batch.test_generation import alone
from tests.models.test_zoo import (
    assert_near,
    check_drafts,
    check_shared_passes,
    tally_of,
    write_or_count,
)
from tests.support.checkpoints import IDS, reference
from tests.support.drafts import forced_trees
from tests.support.floors import ARCHITECTURES


class ChunksOfSeven(MemoryEstimate):
    def choose_chunk(self, shape):
        return 7


def check_chunks(model, loaded):
    """A prompt in two chunks, as when it does not fit in one. They share a pass if they can."""
    memory = ChunksOfSeven.of(model)
    memory = replace(memory, room=replace(memory.room, tokens_at_once=7))
    model.tokenizer = SimpleNamespace(decode=lambda ids, **_: "", eos_token_id=None)
    logprobs = loaded(input_ids=IDS[:1].cuda()).logits[0].log_softmax(-1).cpu()
    passes, expected = model.feed.stats().passes, logprobs[:-1].gather(1, IDS[0, 1:, None])[:, 0]
    (result,) = score_within(model, IDS[:1], memory)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=1e-4, atol=1e-3)
    (completion,) = generate_within(model, IDS[:1], 1, {}, memory)
    assert completion.token_ids == alone(loaded, IDS[0].tolist(), 1)
    assert model.feed.stats().passes == passes + (4 if traits.obstacle_to_own_masks(model) else 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_architecture(model_type, on_gpu, ram_path, tmp_path_factory, caplog):
    """The host keeps the weights, and each pass sends them all through the device's ring."""
    tally = tally_of("gpu-zoo", tmp_path_factory)
    folder = write_or_count(model_type, ram_path, tally)
    ids = IDS.cuda()
    open_model = partial(on_gpu, folder, host_memory="auto")
    loaded = reference(folder, experts_implementation="eager").cuda()
    expected = loaded(input_ids=ids).logits

    exact = open_model(exact=True)
    assert torch.equal(exact(input_ids=ids).logits, expected)
    default = open_model(draft=folder, draft_policy=forced_trees())
    if not check_shared_passes(exact, default, loaded):
        tally.does_not("take the paged engine", model_type)
    if traits.takes_chunks(exact):
        check_chunks(exact, loaded)
    if not check_drafts(default, loaded, caplog):
        tally.does_not("take a draft", model_type)

    # Some models have a branch for 16-bit values on CUDA.
    loaded = reference(folder, dtype=torch.bfloat16, experts_implementation="eager").cuda()
    found = open_model(dtype=torch.bfloat16)(input_ids=ids).logits
    assert_near(found, loaded(input_ids=ids).logits, 3e-2)
