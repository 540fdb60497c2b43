"""What the readers rely on in their libraries, beyond what those document."""

import pytest
import torch
from compressed_tensors import quantization
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from layerfeed import LayerfeedError
from layerfeed.weights.quantized.fp4 import _dequantize_mxfp4
from tests.support.checkpoints import IDS, reference
from tests.support.quantized import write_bnb, write_compressed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_mxfp4_byte_at_every_scale_is_what_transformers_makes_of_it(dtype):
    every = torch.arange(256, dtype=torch.uint8)
    blocks, scales = every.repeat(256, 1).view(256, 16, 16), every[:, None].repeat(1, 16)
    found = torch.empty(torch.Size([256, 512]), dtype=dtype)
    _dequantize_mxfp4({"blocks": blocks, "scales": scales}, found)
    expected = convert_moe_packed_tensors(blocks[None], scales[None], dtype=dtype)[0].T
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit(), expected.signbit())


def test_int8_does_not_announce_each_cast(stream, tmp_path, caplog):
    stream(write_bnb(tmp_path, dtype=torch.float32, load_in_8bit=True))(input_ids=IDS)
    assert "cast" not in caplog.text


def test_only_quantized_activations_need_the_librarys_own_rounding(stream, tmp_path, monkeypatch):
    weights_only = write_compressed(tmp_path / "weights", "W8A16")
    both = write_compressed(tmp_path / "both", "W8A8")
    expected = reference(weights_only)(input_ids=IDS).logits
    monkeypatch.delattr(quantization.lifecycle.forward, "forward_quantize")
    assert torch.equal(stream(weights_only, exact=True)(input_ids=IDS).logits, expected)
    with pytest.raises(LayerfeedError, match="Quantizing the activations cannot work"):
        stream(both)
