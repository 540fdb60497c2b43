"""Products of 16-bit weights that run in float32: fused for few tokens, and in tiles for many."""

import pytest
import torch
from llvmlite import binding

from layerfeed.weights.kernels import upcast
from layerfeed.weights.kernels.cpu.target import AVX2, AVX512, target_here
from tests.support.checkpoints import reference, write_llama
from tests.weights.kernels.products import Products, always, kernels_used, never

# Its matrices are large enough for our kernels.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
# Even one expert gets more of these than the fused kernel takes.
IDS = torch.randint(3, 259, (9, 40), generator=torch.Generator().manual_seed(0))
KINDS = {"qwen2": {}, "gpt2": {}, "mixtral": {"num_local_experts": 3}}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16], ids=str)
def half(request, kind, ram):
    """A checkpoint, its dtype, and transformers' logits in float32 and in that dtype."""
    dtype = request.param
    folder = write_llama(ram / f"{kind}-{dtype}", kind=kind, dtype=dtype, **WIDE | KINDS[kind])
    with torch.no_grad():
        truth = reference(folder, dtype=torch.float32)(IDS).logits
        return folder, dtype, truth, reference(folder, dtype=dtype)(IDS).logits


@pytest.mark.parametrize("budget", ["min", "3MB", "auto"])
def test_upcasting_in_tiles(stream, half, budget):
    folder, dtype, truth, native = half
    model = stream(folder, host_memory=budget, upcast_is_faster=always)
    for _ in range(2):  # In the second pass, some weights are resident.
        with Products() as products:
            found = model(IDS).logits
        assert found.dtype == dtype
        assert (found - truth).abs().median() < 1.2 * (native - truth).abs().median()
        # Small matrices, such as the keys' and the values', stay as they are.
        assert products.weights_in(torch.float32) > 2 * products.weights_in(dtype)
    assert budget != "3MB" or model.feed.stats().host_bytes <= 3e6


@pytest.mark.skipif(target_here() not in (AVX512, AVX2), reason="torch's own product is kept")
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_few_tokens_are_fused(stream, half, budget):
    folder, dtype, truth, native = half
    truth, native = truth[:1, :4], native[:1, :4]
    model = stream(folder, host_memory=budget)
    for _ in range(2):
        kernels_used(model).clear()
        found = model(IDS[:1, :4]).logits
        assert found.dtype == dtype
        assert (found - truth).abs().median() < 1.2 * (native - truth).abs().median()
        assert kernels_used(model).keys() == {"fused"}
        assert kernels_used(model)["fused"] >= 4


@pytest.mark.parametrize(
    "options",
    [{"upcast_is_faster": never}, {"upcast_is_faster": always, "exact": True}],
    ids=["slower", "exact"],
)
def test_nothing_is_upcast(stream, tmp_path, kind, options):
    model = stream(write_llama(tmp_path, kind=kind, dtype=torch.bfloat16, **WIDE), **options)
    with Products() as products:
        model(IDS[:3])
    assert products.weights_in(torch.bfloat16) > 0
    assert products.weights_in(torch.float32) == 0
    assert "upcasting" not in kernels_used(model)


@pytest.mark.parametrize(
    ("target", "features", "upcast_dtypes"),
    [
        (AVX512, [], {torch.bfloat16, torch.float16}),
        (AVX512, ["avx512bf16"], {torch.float16}),
        (AVX512, ["avx512bf16", "amx-fp16"], set()),
        (AVX2, ["avx512bf16", "amx-fp16"], {torch.bfloat16, torch.float16}),
    ],
)
def test_the_instructions_decide_and_nothing_is_timed(monkeypatch, target, features, upcast_dtypes):
    monkeypatch.setattr(upcast, "target_here", lambda: target)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(upcast, "has_instructions", upcast.has_instructions.__wrapped__)
    with Products() as products:
        found = set(filter(upcast.is_faster_here.__wrapped__, [torch.bfloat16, torch.float16]))
    assert found == upcast_dtypes
    assert products.matrices == []
