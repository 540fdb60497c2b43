"""Folders that other tools write, and what the error says to open instead."""

import pytest
import transformers

from layerfeed import LayerfeedError
from tests.support.checkpoints import assert_right, edit_json, write_llama


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("params.json consolidated.safetensors", "Mistral's own format.*config.json"),
        ("config.json params.json consolidated-00001-of-00002.safetensors", "Mistral's own"),
        ("params.json consolidated.00.pth", "Meta's original format"),
        ("blobs/sha256-12ab manifests/latest", "GGUF.*Ollama"),
        ("config.json global_step9/mp_rank_00_model_states.pt", "zero_to_fp32"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "merge-weights"),
        ("config.json onnx/model.onnx", "ONNX"),
        ("config.json tf_model.h5", "TensorFlow"),
        ("model_index.json vae/config.json", "diffusers.*text_encoder"),
        ("checkpoint-90/config.json checkpoint-100/config.json", "subfolder='checkpoint-100'"),
        ("config.json model.fp16.safetensors model.onnx", "variant='fp16'"),
        ("config.json model.safetensors.index.bf16.json", "variant='bf16'"),
        ("config.json model-00001-of-00002.safetensors", "Restore the index"),
    ],
)
def test_the_format_is_named(stream, ram_path, names, message):
    for name in names.split():
        (ram_path / name).parent.mkdir(exist_ok=True)
        (ram_path / name).write_text('{"model_type": "llama"}')
    with pytest.raises(LayerfeedError, match=message):
        stream(ram_path)


def test_the_cures_for_weights_that_are_there(stream, ram_path):
    original = write_llama(ram_path / "original", num_hidden_layers=1)
    folder = write_llama(ram_path / "model", num_hidden_layers=1)
    with pytest.raises(LayerfeedError, match=r"It has model\.safetensors\. Drop variant="):
        stream(folder, variant="fp16")

    config = (folder / "config.json").rename(ram_path / "config.json")
    with pytest.raises(LayerfeedError, match="pass config="):
        stream(folder)
    for given in (config, str(original), transformers.AutoConfig.from_pretrained(original)):
        assert_right(stream(folder, config=given), original)

    config.rename(folder / "config.json")
    (folder / "model.safetensors").rename(folder / "mine.safetensors")
    with pytest.raises(LayerfeedError, match=r'"transformers_weights": "mine\.safetensors"'):
        stream(folder)
    edit_json(folder / "config.json", transformers_weights="mine.safetensors")
    assert_right(stream(folder), original)
