"""Which architectures give the same logits after guesses have been taken back."""

import pytest
import torch
from transformers import DynamicCache

from layerfeed.models import compat, traits
from layerfeed.models.speculation.caches import ChainCache
from layerfeed.models.speculation.chain_limit import ChainLimit, RecordSize
from layerfeed.models.speculation.tree import Node
from tests.support.recurrent import RECURRENT, build_recurrent

pytestmark = pytest.mark.skipif(not compat.continues_recurrence(), reason="It needs 5.27")
TEXT = torch.randint(8, 250, (16,), generator=torch.Generator().manual_seed(0)).tolist()
DECLINED = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), "forgets its recurrent state"),
    **dict.fromkeys(("zamba", "zaya"), "cannot roll back"),
    "zamba2": "time_step_limit",
}


def chain(tokens):
    nodes = [Node(tokens[0])]
    for token in tokens[1:]:
        nodes.append(nodes[-1].add(token, 1))
    return nodes


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-5 * expected.abs().max().item())


def check_rollbacks(model):
    """The prompt is as short as it may be. The third round goes a step at a time."""
    limit = ChainLimit(model, None, lambda: 1 << 30, pytest.fail)
    length = next(length for length in range(1, 4) if limit.most_guesses(length, 0))
    expected = model(input_ids=torch.tensor([TEXT]), use_cache=False).logits[0]
    cache = ChainCache(model)
    for number, (right, wrong) in enumerate([(0, 3), (6, 2), (1, 1), (0, 0)]):
        ids = TEXT[:length]
        nodes = chain(TEXT[length - 1 : length + right] + [7] * wrong)
        runs = [[node] for node in nodes] if number == 2 else [nodes]
        logits = torch.cat([cache.run(ids, run) for run in runs])
        assert_near(logits[: right + 1], expected[length - 1 : length + right])
        cache.keep(nodes[: right + 1])
        length += right + 1
    return cache.cache


def states_of(layers, kind="recurrent_states"):
    tables = [getattr(layer, kind) for layer in compat.state_layers(layers)]
    return [state for table in tables for state in table.values() if state is not None]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", RECURRENT)
@torch.no_grad()
def test_an_architecture_rolls_back_or_says_why_not(model_type):
    model = build_recurrent(model_type)
    obstacle = traits.obstacle_to_rollback(model)
    if model_type in DECLINED:
        assert DECLINED[model_type] in obstacle
        with pytest.raises((AssertionError, IndexError)):  # Once it does not, allow it.
            check_rollbacks(model)
        return
    assert obstacle is None
    real = sum(state.nbytes for state in states_of(check_rollbacks(model).layers))
    assert real <= RecordSize.of(model).per_guess <= 3 * real


def test_the_batch_engine_leaves_alone_a_model_that_forgets_its_state():
    assert "forgets" in traits.obstacle_to_own_cache(build_recurrent("jamba"))


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "falcon_h1"])
@pytest.mark.parametrize("wrong", [0, 2])
@torch.no_grad()
def test_the_states_alone_are_rolled_back(model_type, wrong):
    model = build_recurrent(model_type)

    def run(cache, tokens):
        model(input_ids=torch.tensor([tokens]), **{compat.cache_argument(): cache})
        return cache.layers

    plain, recorded = DynamicCache(config=model.config), DynamicCache(config=model.config)
    run(plain, TEXT[:12])
    compat.record_states(recorded.layers, 3)
    compat.roll_back_states(run(recorded, TEXT[:12] + [7] * wrong), wrong)
    compat.roll_back_states(recorded.layers, 0)
    assert recorded.layers[-1].keys.shape[-2] == 12 + wrong

    for kind in ("recurrent_states", "conv_states"):
        found, expected = (states_of(cache.layers, kind) for cache in (recorded, plain))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
        assert all(state.untyped_storage().nbytes() == state.nbytes for state in found)
    for one, other in zip(recorded.layers, plain.layers, strict=True):
        assert vars(one).keys() == vars(other).keys()
        assert not getattr(one, "record_past", False)
