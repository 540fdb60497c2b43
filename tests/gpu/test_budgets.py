"""Whole models through the device ring, under each kind of budget."""

import pytest
import torch

from layerfeed import LayerfeedError
from tests.support.checkpoints import IDS, greedy, reference, weight_bytes, write_llama


@pytest.mark.parametrize(
    ("host", "device"), [("min", "min"), (0.6, "min"), ("min", 0.7), (0.6, 0.6), (3, 0.5), (0.5, 3)]
)
@pytest.mark.parametrize(("kind", "dtype"), [("qwen2", None), ("mixtral", torch.float16)])
@pytest.mark.parametrize("exact", [False, True])
def test_budgets(on_gpu, tmp_path, host, device, kind, dtype, exact):
    folder = write_llama(tmp_path, kind=kind, num_hidden_layers=8)
    size = weight_bytes(folder)
    host, device = (share if share == "min" else int(share * size) for share in (host, device))
    model = on_gpu(folder, host_memory=host, device_memory=device, dtype=dtype, exact=exact)
    loaded = reference(folder, dtype=dtype).to(model.device).requires_grad_(False)
    ids = IDS.to(model.device)
    tolerance = 1e-2 if dtype else 1e-4
    for _ in range(3):
        torch.testing.assert_close(
            model(input_ids=ids).logits, loaded(input_ids=ids).logits, atol=tolerance, rtol=0
        )
    if exact:
        assert torch.equal(greedy(model), greedy(loaded))
    stats = model.feed.stats()
    assert host == "min" or stats.host_bytes <= host
    assert device == "min" or 0 < stats.device_bytes <= device


@pytest.mark.parametrize(("host", "device"), [("min", "1GB"), ("1GB", "min"), ("1GB", "1GB")])
@pytest.mark.parametrize("tied", [False, True])
def test_a_model_that_fits_either_tier_is_read_once(on_gpu, tmp_path, host, device, tied):
    folder = write_llama(tmp_path, num_hidden_layers=12, tie_word_embeddings=tied)
    model = on_gpu(folder, host_memory=host, device_memory=device)
    greedy(model, count=5)
    assert (
        model.feed.stats().bytes_read <= weight_bytes(folder) + 5 * IDS.numel() * 256
    )  # And rows.


def test_too_little_device_memory(on_gpu, tiny):
    with pytest.raises(LayerfeedError, match=r"device_memory=\d+"):
        on_gpu(tiny, device_memory=10)
