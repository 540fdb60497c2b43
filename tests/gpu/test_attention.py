"""Cards without native bfloat16, and long prompts that must not take the math kernel."""

import pytest
import torch

from layerfeed import plan, score
from tests.simulated_cuda.device import H100, T4
from tests.support.checkpoints import greedy, reference, write_llama

LENGTH, HEADS = 1024, 4
LONG = torch.randint(3, 259, (1, LENGTH), generator=torch.Generator().manual_seed(0))
SCORES = HEADS * LENGTH**2 * 4  # One copy of what the math kernel holds.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("long"), num_hidden_layers=2)


@pytest.mark.parametrize(
    ("card", "dtype"), [(T4, "float16"), (T4, "bfloat16"), (T4, "float32"), (H100, "float32")]
)
@torch.no_grad()
def test_a_long_prompt_takes_a_fused_kernel(on_gpu, folder, simulator, card, dtype):
    simulator.capability = card
    truth = reference(folder)(LONG).logits
    by_math = reference(folder, dtype=dtype).cuda()(LONG.cuda()).logits.cpu()
    assert simulator.math_attention == 2
    model = on_gpu(folder, dtype=dtype)
    simulator.leave_free(SCORES / 2)
    found = model(LONG.cuda()).logits.cpu()
    score(model, LONG)
    greedy(model, LONG, 1)
    assert simulator.math_attention == 2
    assert found.dtype == by_math.dtype
    assert (found - truth).abs().mean() <= 1.2 * (by_math - truth).abs().mean() + 1e-6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@torch.no_grad()
def test_memory_grows_with_the_length_and_not_its_square(on_gpu, folder, dtype):
    """The same on any real card, where only torch's allocator can tell which kernel ran."""
    model, ids = on_gpu(folder, dtype=dtype), LONG.repeat(1, 2).cuda()
    model(ids[:, :200])  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(ids, logits_to_keep=1)
    assert torch.cuda.max_memory_allocated() - before < 2 * SCORES


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@torch.no_grad()
def test_with_padding(on_gpu, folder, simulator, dtype):
    ids = LONG.view(4, -1).cuda()
    mask = (torch.arange(256) >= torch.tensor([[0], [1], [50], [200]])).long().cuda()
    found = on_gpu(folder, dtype=dtype)(ids, attention_mask=mask).logits
    assert simulator.math_attention == 0
    expected = reference(folder, dtype=dtype).cuda()(ids, attention_mask=mask).logits
    torch.testing.assert_close(found[mask > 0], expected[mask > 0], rtol=0, atol=0.05)


def test_a_draft_takes_a_fused_kernel_too(on_gpu, folder, simulator):
    model, ids = on_gpu(folder, draft=folder, dtype="float16"), LONG.repeat(1, 2)
    simulator.leave_free(2 * SCORES)  # The math kernel would take over four times that.
    assert greedy(model, ids, 3).shape == (1, 2 * LENGTH + 3)


@torch.no_grad()
def test_exact_keeps_transformers_own_kernel(on_gpu, folder):
    expected = reference(folder, dtype="bfloat16").cuda()(LONG.cuda()).logits
    assert torch.equal(on_gpu(folder, dtype="bfloat16", exact=True)(LONG.cuda()).logits, expected)


@pytest.mark.parametrize(
    ("card", "dtype", "count"),
    [(T4, "auto", 1), (T4, "float16", 0), (T4, "float32", 0), (H100, "auto", 0)],
)
def test_slow_bfloat16_is_said_once_at_open(
    on_gpu, tmp_path, simulator, caplog, card, dtype, count
):
    def notices():
        return [text for text in caplog.messages if "no native bfloat16" in text]

    simulator.capability = card
    folder = write_llama(tmp_path, dtype=torch.bfloat16)
    model = on_gpu(folder, dtype=dtype)
    assert len(notices()) == count
    greedy(model)
    assert len(notices()) == count
    assert all('dtype="float16"' in text and 'dtype="float32"' in text for text in notices())
    plan(folder, device="cuda", dtype=dtype)
    assert len(notices()) == 2 * count
