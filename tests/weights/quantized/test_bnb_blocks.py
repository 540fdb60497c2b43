"""4-bit rows that end inside a block, which bitsandbytes before 0.51 expands wrongly on AVX-512.

The expected weights are therefore decoded here, and not by that library.
"""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import IDS, reference
from tests.support.quantized import write_bnb

pytestmark = pytest.mark.filterwarnings("ignore")


def decoded(stored, name, shape):
    codes = stored[name].long()
    levels = stored[f"{name}.quant_map"][torch.cat([codes >> 4, codes & 15], 1).flatten()]
    scales = stored[f"{name}.absmax"].repeat_interleave(64)[: len(levels)]
    return (levels * scales).view(shape)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("width", [160, 100])
@torch.no_grad()
def test_rows_that_end_inside_a_block(stream, tmp_path, width, exact):
    folder = write_bnb(tmp_path, {"intermediate_size": width}, torch.float32)
    stored, loaded = load_file(folder / "model.safetensors"), reference(tmp_path / "plain")
    for name, weight in loaded.named_parameters():
        if f"{name}.absmax" in stored:
            weight.copy_(decoded(stored, name, weight.shape))

    model, name = stream(folder, exact=exact), "model.layers.0.mlp.down_proj.weight"
    torch.testing.assert_close(model.get_parameter(name).clone(), loaded.get_parameter(name))
    for ids in (IDS, IDS[:1, :1]):
        torch.testing.assert_close(model(ids).logits, loaded(ids).logits)
