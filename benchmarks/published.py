"""The largest open models as sparse files, with their published configs and tensor names.

python -m benchmarks.published Kimi-K2.5 /tmp/kimi [LAYERS]
"""

import copy
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import published_configs as configs
from benchmarks import published_tensors as parts
from benchmarks.hollow import Hollow, Tensors, split_by_size, write_shards
from benchmarks.published_configs import Config
from benchmarks.published_tensors import Format


@dataclass(frozen=True)
class Checkpoint:
    """`other_files` are the JSON files beside config.json."""

    config: Config
    shards: list[Tensors]
    other_files: dict[str, Config] = field(default_factory=dict)

    @property
    def tensors(self) -> Tensors:
        return _joined(self.shards)

    def write(self, folder: Path) -> int:
        """Write the sparse files, and return the tensors' total size."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, fields in {"config.json": self.config, **self.other_files}.items():
            (folder / name).write_text(json.dumps(fields, indent=2))
        return write_shards(folder, self.shards)


@dataclass(frozen=True)
class Model:
    format: str
    config: Config
    lay_out: Callable[[Config], Checkpoint]


def write_published(folder: Path, name: str, layers: int | None = None) -> int:
    """Write one of `MODELS`, whole or with fewer layers, and return the tensors' total size."""
    return published(name, layers).write(folder)


def published(name: str, layers: int | None = None) -> Checkpoint:
    """With fewer `layers`, the widths and the numbers of experts stay the published ones."""
    config = copy.deepcopy(MODELS[name].config)
    if layers:
        _cut(config.get("text_config", config), layers)
    return MODELS[name].lay_out(config)


def _cut(config: Config, layers: int) -> None:
    config["num_hidden_layers"] = layers
    if "layer_types" in config:
        del config["layer_types"][layers:]
    if "first_k_dense_replace" in config:  # At least one layer keeps its experts.
        config["first_k_dense_replace"] = min(config["first_k_dense_replace"], layers - 1)


def _deepseek_v3(config: Config) -> Checkpoint:
    layers = _layers(config, parts.deepseek_layer, parts.block_fp8)
    tensors = _whole(config, layers) | parts.prediction_layer(config, parts.block_fp8)
    return Checkpoint(config, split_by_size(tensors, 4_295_000_000))


def _deepseek_nvfp4(config: Config) -> Checkpoint:
    """NVIDIA's copy, which says in hf_quant_config.json alone that it is quantized."""
    del config["quantization_config"]
    count = config["num_hidden_layers"]
    projections = ("kv_a_proj_with_mqa", "kv_b_proj", "q_a_proj", "q_b_proj")
    excluded = [f"model.layers.{n}.self_attn.{name}" for n in range(count) for name in projections]
    store = _all_but(excluded, parts.modelopt_nvfp4)
    tensors = _whole(config, _layers(config, parts.deepseek_layer, store))
    tensors |= parts.prediction_layer(config, parts.bf16)
    scheme = {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "group_size": 16,
        "exclude_modules": ["lm_head", *excluded, f"model.layers.{count}*"],
    }
    described = {"producer": {"name": "modelopt", "version": "0.22.1"}, "quantization": scheme}
    shards = split_by_size(tensors, 2_550_000_000)
    return Checkpoint(config, shards, {"hf_quant_config.json": described})


def _kimi_k2(config: Config) -> Checkpoint:
    shards = _layers(config, parts.deepseek_layer, parts.block_fp8)
    _add_frequencies(shards, Hollow("BF16", (56,)))
    first, last = parts.ends(config)
    shards[0] |= first
    shards[-1] |= last
    return Checkpoint(config, shards)


def _kimi_k2_thinking(config: Config) -> Checkpoint:
    layers = _layers(config, parts.deepseek_layer, _int4_experts)
    _add_frequencies(layers, Hollow("F32", (64,)))
    return Checkpoint(config, [*layers, _joined(parts.ends(config))])


def _kimi_k25(config: Config) -> Checkpoint:
    text, vision = config["text_config"], config["vision_config"]
    shards = [*_layers(text, parts.deepseek_layer, _int4_experts), _joined(parts.ends(text))]
    shards = [_in_language_model(shard) for shard in shards]
    shards += [parts.kimi_projector(vision), parts.kimi_vision_tower(vision)]
    return Checkpoint(config, shards)


def _qwen3(config: Config) -> Checkpoint:
    tensors = _whole(config, _layers(config, parts.qwen3_moe_layer, parts.bf16))
    return Checkpoint(config, split_by_size(tensors, 4 * 10**9))


def _gpt_oss(config: Config) -> Checkpoint:
    layers = [parts.gpt_oss_layer(config, n) for n in range(config["num_hidden_layers"])]
    return Checkpoint(config, split_by_size(_whole(config, layers), 5 * 10**9))


def _llama_fp8(config: Config) -> Checkpoint:
    """Meta keeps attention in bf16, and the first and the last layer. A lone layer is not kept."""
    count = config["num_hidden_layers"]
    kept = [f"model.layers.{n}.self_attn.{name}_proj" for n in range(count) for name in "qkvo"]
    for number in (0, count - 1) if count > 1 else ():
        kept += [f"model.layers.{number}.mlp.{name}_proj" for name in ("down", "gate", "up")]
    config["quantization_config"] = {
        "activation_scale_ub": 1200.0,
        "modules_to_not_convert": ["lm_head", *kept],
        "quant_method": "fbgemm_fp8",
    }
    layers = _layers(config, parts.llama_layer, _all_but(kept, parts.fbgemm_fp8))
    return Checkpoint(config, split_by_size(_whole(config, layers), 5 * 10**9))


def _maverick(config: Config) -> Checkpoint:
    text = config["text_config"]
    tensors = parts.llama4_vision(config["vision_config"], text["hidden_size"])
    layers = _layers(text, parts.llama4_layer, parts.channel_fp8)
    tensors |= _in_language_model(_whole(text, layers))
    return Checkpoint(config, split_by_size(tensors, 5 * 10**9))


def _in_language_model(tensors: Tensors) -> Tensors:
    return {f"language_model.{name}": tensor for name, tensor in tensors.items()}


def _int4_experts(module: str, rows: int, columns: int) -> Tensors:
    return (parts.packed_int4 if ".experts." in module else parts.bf16)(module, rows, columns)


def _all_but(kept: list[str], store: Format) -> Format:
    plain = set(kept)
    return lambda module, *shape: (parts.bf16 if module in plain else store)(module, *shape)


def _add_frequencies(layers: list[Tensors], buffer: Hollow) -> None:
    """Kimi K2 stores a buffer that transformers computes. Its size follows from the total."""
    for number, layer in enumerate(layers):
        layer[f"model.layers.{number}.self_attn.rotary_emb.inv_freq"] = buffer


def _layers(
    config: Config, layer: Callable[[Config, int, Format], Tensors], store: Format
) -> list[Tensors]:
    return [layer(config, number, store) for number in range(config["num_hidden_layers"])]


def _whole(config: Config, layers: list[Tensors]) -> Tensors:
    first, last = parts.ends(config)
    return _joined([first, *layers, last])


def _joined(groups: Iterable[Tensors]) -> Tensors:
    return {name: tensor for group in groups for name, tensor in group.items()}


MODELS = {
    "DeepSeek-V3": Model("fp8", configs.DEEPSEEK_V3, _deepseek_v3),
    "DeepSeek-V3.1-NVFP4": Model("ModelOpt NVFP4", configs.DEEPSEEK_V3, _deepseek_nvfp4),
    "Kimi-K2": Model("fp8", configs.KIMI_K2, _kimi_k2),
    "Kimi-K2-Thinking": Model(
        "compressed-tensors int4", configs.KIMI_K2_THINKING, _kimi_k2_thinking
    ),
    "Kimi-K2.5": Model("compressed-tensors int4", configs.KIMI_K25, _kimi_k25),
    "Qwen3-235B": Model("bf16", configs.QWEN3_235B, _qwen3),
    "gpt-oss-120b": Model("mxfp4", configs.GPT_OSS_120B, _gpt_oss),
    "Llama-3.1-405B-FP8": Model("fbgemm_fp8", configs.LLAMA_405B, _llama_fp8),
    "Llama-4-Maverick-FP8": Model("compressed-tensors FP8", configs.LLAMA_4_MAVERICK, _maverick),
}

if __name__ == "__main__":
    size = write_published(Path(sys.argv[2]), sys.argv[1], *map(int, sys.argv[3:]))
    print(f"{size / 1e9:.1f} GB")
