"""Products of 16-bit weights that run in float32, a tile at a time."""

import pytest
import torch

from layerfeed.weights.kernels.upcast import is_faster_here
from tests.support.checkpoints import reference, write_llama
from tests.weights.kernels.products import Products

# Its matrices are large enough to be upcast.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
IDS = torch.randint(3, 259, (2, 40), generator=torch.Generator().manual_seed(0))


def always(dtype, tokens):
    return True


def never(dtype, tokens):
    return False


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral"])
@pytest.mark.parametrize("budget", ["min", "3MB", "auto"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_upcasting_in_tiles(stream, tmp_path, kind, budget, dtype):
    folder = write_llama(tmp_path, kind=kind, dtype=dtype, **WIDE)
    with torch.no_grad():
        truth = reference(folder, dtype=torch.float32)(IDS).logits
        native = reference(folder, dtype=dtype)(IDS).logits
    model = stream(folder, host_memory=budget, upcast_is_faster=always)
    for _ in range(2):  # In the second pass, some weights are resident.
        with Products() as products:
            found = model(IDS).logits
        assert found.dtype == dtype
        assert (found - truth).abs().median() < 1.2 * (native - truth).abs().median()
        # Small matrices, such as the keys' and the values', stay as they are.
        assert products.weights_in(torch.float32) > 2 * products.weights_in(dtype)
    assert budget != "3MB" or model.feed.stats().host_bytes <= 3e6


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "options",
    [{"upcast_is_faster": never}, {"upcast_is_faster": always, "exact": True}],
    ids=["slower", "exact"],
)
def test_nothing_is_upcast(stream, tmp_path, kind, options):
    model = stream(write_llama(tmp_path, kind=kind, dtype=torch.bfloat16, **WIDE), **options)
    with Products() as products:
        model(IDS)
    assert products.weights_in(torch.bfloat16) > 0
    assert products.weights_in(torch.float32) == 0


def test_products_are_timed_before_reading_competes_for_the_cores(stream, tmp_path):
    asked = []

    def note(dtype, tokens):
        asked.append((dtype, tokens))
        return True

    model = stream(write_llama(tmp_path, dtype=torch.bfloat16, **WIDE), upcast_is_faster=note)
    assert model.feed.stats().bytes_read == 0
    at_open = set(asked)
    for tokens in (4, 9, 20, 50, 64, 200):
        asked.clear()
        model(torch.full((1, tokens), 5))
        assert asked
        assert set(asked) <= at_open


def test_each_case_is_timed_in_both_ways_and_only_once():
    case = (torch.bfloat16, 3)  # No model asks about so few tokens, so it has not been timed.
    with Products() as first:
        answer = is_faster_here(*case)
    with Products() as second:
        assert is_faster_here(*case) == answer
    assert first.weights_in(torch.float32) == first.weights_in(torch.bfloat16) > 0
    assert second.matrices == []
