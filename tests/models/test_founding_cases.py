"""Inputs on which tools with a forward pass of their own went wrong. Autograd stays on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerfeed import LayerfeedError
from tests.support.checkpoints import (
    assert_right,
    edit_json,
    edit_tensors,
    reference,
    reference_logits,
    write_llama,
)
from tests.support.file_server import FileServer


def test_a_hundred_prompts_of_1024_tokens(stream, tmp_path):
    folder = write_llama(tmp_path, num_hidden_layers=2)
    ids = torch.randint(3, 320, (100, 1024), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    logits = stream(folder).forward(**inputs).logits
    assert not logits.requires_grad
    with torch.no_grad():
        torch.testing.assert_close(logits, reference(folder)(**inputs).logits)


def test_left_padded_batch(stream, tiny):
    model, loaded = stream(tiny), reference(tiny)
    prompts = ["a", "a much longer prompt", "middling"]
    inputs = model.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    assert inputs["attention_mask"][0, 0] == 0
    torch.testing.assert_close(model.forward(**inputs).logits, loaded(**inputs).logits.detach())
    tokens = model.generate(**inputs, max_new_tokens=6)
    assert torch.equal(tokens, loaded.generate(**inputs, max_new_tokens=6))


def test_wrong_number_of_kv_heads_is_found_from_the_headers(stream, tmp_path):
    folder = write_llama(tmp_path, num_key_value_heads=4)
    edit_json(folder / "config.json", num_key_value_heads=2)
    with FileServer(folder) as server, pytest.raises(LayerfeedError) as error:
        stream(server.url)
    for part in ("self_attn.k_proj.weight", "[64, 64]", "[32, 64]", "num_key_value_heads=4"):
        assert part in str(error.value)
    header = int.from_bytes((folder / "model.safetensors").read_bytes()[:8], "little")
    assert max(r.range.stop for r in server.requests if r.is_for_weights) <= 8 + header
    assert_right(stream(folder, num_key_value_heads=4), folder, num_key_value_heads=4)


@pytest.mark.parametrize(
    ("field", "right", "wrong"),
    [("vocab_size", 320, 317), ("intermediate_size", 160, 128), ("head_dim", 16, 8)],
)
@pytest.mark.parametrize("tied", [False, True])
def test_the_fix_is_named_for_other_fields_too(stream, tmp_path, field, right, wrong, tied):
    folder = write_llama(tmp_path, tie_word_embeddings=tied)
    edit_json(folder / "config.json", **{field: wrong})
    with pytest.raises(LayerfeedError, match=f"{field}={right}"):
        stream(folder)


def test_head_dim_of_its_own(stream, tmp_path):
    folder = write_llama(tmp_path, head_dim=24)
    assert_right(stream(folder), folder)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


SQUARE_IN_TORCH = pytest.mark.xfail(
    torch.__version__ < "2.7",
    reason="With grouped heads, the CPU attention of torch 2.6 makes a square of its own",
)


@pytest.mark.parametrize(
    "key_heads",
    [pytest.param(2, marks=SQUARE_IN_TORCH), 4],
    ids=["grouped heads", "separate heads"],
)
def test_prompt_beyond_max_position_embeddings_makes_no_square_mask(stream, tmp_path, key_heads):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    fields = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
    folder = write_llama(tmp_path, rope_parameters=rope, num_key_value_heads=key_heads, **fields)
    ids = torch.randint(3, 320, (1, 10_001), generator=torch.Generator().manual_seed(0))
    model = stream(folder)
    with LargestTensor() as largest:
        logits = model(input_ids=ids).logits
    torch.testing.assert_close(logits, reference_logits(folder, ids))
    assert largest.elements == logits.numel() < 10_001**2


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_stored_rotary_frequencies(stream, tmp_path, kind):
    folder = write_llama(tmp_path, kind=kind)
    stale = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.rand(8) for n in range(4)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | stale)
    assert_right(stream(folder), folder)
