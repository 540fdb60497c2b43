"""The names, dtypes and shapes of the tensors in large models' published checkpoints.

They are spelt out, and not taken from transformers, whose names for them differ.
"""

import struct
from collections.abc import Callable

from benchmarks.hollow import Hollow, Tensors
from benchmarks.published_configs import Config

# From a matrix's module name, rows and columns to the tensors that store it.
Format = Callable[[str, int, int], Tensors]
# The first tokens' embeddings and the layers' norms are ones, so that the layers get some input.
TOKENS_WITH_VALUES = 8
_ONE = b"\x80\x3f"


def bf16(module: str, *shape: int) -> Tensors:
    return {f"{module}.weight": Hollow("BF16", shape)}


def block_fp8(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.weight": Hollow("F8_E4M3", (rows, columns)),
        f"{module}.weight_scale_inv": Hollow("F32", (-(-rows // 128), -(-columns // 128))),
    }


def fbgemm_fp8(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.weight": Hollow("F8_E4M3", (rows, columns)),
        f"{module}.weight_scale": Hollow("F32", (rows, 1)),
    }


def channel_fp8(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.weight": Hollow("F8_E4M3", (rows, columns)),
        f"{module}.weight_scale": Hollow("BF16", (rows, 1)),
    }


def packed_int4(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.weight_packed": Hollow("I32", (rows, columns // 8)),
        f"{module}.weight_scale": Hollow("BF16", (rows, columns // 32)),
        f"{module}.weight_shape": Hollow("I32", (2,), struct.pack("<2i", rows, columns)),
    }


def modelopt_nvfp4(module: str, rows: int, columns: int) -> Tensors:
    one = Hollow("F32", (), struct.pack("<f", 1))
    return {
        f"{module}.weight": Hollow("U8", (rows, columns // 2)),
        f"{module}.weight_scale": Hollow("F8_E4M3", (rows, columns // 16)),
        f"{module}.weight_scale_2": one,
        f"{module}.input_scale": one,
    }


def ends(config: Config) -> tuple[Tensors, Tensors]:
    """What comes before the layers, and what comes after them."""
    words, hidden = config["vocab_size"], config["hidden_size"]
    head = bf16("model.norm", hidden) | bf16("lm_head", words, hidden)
    table = Hollow("BF16", (words, hidden), _ONE * hidden * TOKENS_WITH_VALUES)
    return {"model.embed_tokens.weight": table}, head


def deepseek_layer(config: Config, number: int, store: Format) -> Tensors:
    layer, hidden = f"model.layers.{number}", config["hidden_size"]
    tensors = _latent_attention(f"{layer}.self_attn", config, store)
    if number < config["first_k_dense_replace"]:
        tensors |= _mlp(f"{layer}.mlp", hidden, config["intermediate_size"], store)
    else:
        count, width = config["n_routed_experts"], config["moe_intermediate_size"]
        tensors |= bf16(f"{layer}.mlp.gate", count, hidden)
        tensors[f"{layer}.mlp.gate.e_score_correction_bias"] = Hollow("F32", (count,))
        tensors |= _mlp(f"{layer}.mlp.shared_experts", hidden, width, store)
        tensors |= _experts(f"{layer}.mlp.experts", count, hidden, width, store)
    return tensors | _norms(layer, hidden)


def prediction_layer(config: Config, store: Format) -> Tensors:
    """DeepSeek's layer for multi-token prediction. It follows the last, and is never run."""
    number, hidden, words = config["num_hidden_layers"], config["hidden_size"], config["vocab_size"]
    layer = f"model.layers.{number}"
    tensors = deepseek_layer(config, number, store)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors |= bf16(f"{layer}.{norm}", hidden)
    for table in ("embed_tokens", "shared_head.head"):
        tensors |= bf16(f"{layer}.{table}", words, hidden)
    return tensors | bf16(f"{layer}.eh_proj", hidden, 2 * hidden)


def kimi_projector(vision: Config) -> Tensors:
    hidden = vision["mm_hidden_size"]
    merged = 4 * hidden
    return (
        _biased("mm_projector.pre_norm", hidden)
        | _biased("mm_projector.proj.0", merged, merged)
        | _biased("mm_projector.proj.2", vision["text_hidden_size"], merged)
    )


def kimi_vision_tower(vision: Config) -> Tensors:
    hidden, width = vision["vt_hidden_size"], vision["vt_intermediate_size"]
    grid, patch = (
        (vision["init_pos_emb_height"], vision["init_pos_emb_width"]),
        vision["patch_size"],
    )
    tensors = bf16("vision_tower.patch_embed.pos_emb", *grid, hidden)
    tensors |= _biased("vision_tower.patch_embed.proj", hidden, 3, patch, patch)
    for number in range(vision["vt_num_hidden_layers"]):
        block = f"vision_tower.encoder.blocks.{number}"
        tensors |= _biased(f"{block}.norm0", hidden) | _biased(f"{block}.norm1", hidden)
        tensors |= _biased(f"{block}.wqkv", 3 * hidden, hidden)
        tensors |= _biased(f"{block}.wo", hidden, hidden)
        tensors |= _biased(f"{block}.mlp.fc0", width, hidden)
        tensors |= _biased(f"{block}.mlp.fc1", hidden, width)
    return tensors | _biased("vision_tower.encoder.final_layernorm", hidden)


def qwen3_moe_layer(config: Config, number: int, store: Format) -> Tensors:
    layer, hidden = f"model.layers.{number}", config["hidden_size"]
    count, width = config["num_experts"], config["moe_intermediate_size"]
    return (
        _attention(f"{layer}.self_attn", config, store)
        | bf16(f"{layer}.self_attn.q_norm", config["head_dim"])
        | bf16(f"{layer}.self_attn.k_norm", config["head_dim"])
        | bf16(f"{layer}.mlp.gate", count, hidden)
        | _experts(f"{layer}.mlp.experts", count, hidden, width, store)
        | _norms(layer, hidden)
    )


def gpt_oss_layer(config: Config, number: int) -> Tensors:
    layer, hidden = f"model.layers.{number}", config["hidden_size"]
    count, width = config["num_local_experts"], config["intermediate_size"]
    tensors = _attention(f"{layer}.self_attn", config, _biased)
    tensors[f"{layer}.self_attn.sinks"] = Hollow("BF16", (config["num_attention_heads"],))
    tensors |= _biased(f"{layer}.mlp.router", count, hidden)
    for name, rows, columns in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
        stack = f"{layer}.mlp.experts.{name}"
        tensors[f"{stack}_blocks"] = Hollow("U8", (count, rows, columns // 32, 16))
        tensors[f"{stack}_scales"] = Hollow("U8", (count, rows, columns // 32))
        tensors[f"{stack}_bias"] = Hollow("BF16", (count, rows))
    return tensors | _norms(layer, hidden)


def llama_layer(config: Config, number: int, store: Format) -> Tensors:
    layer, hidden = f"model.layers.{number}", config["hidden_size"]
    return (
        _attention(f"{layer}.self_attn", config, store)
        | _mlp(f"{layer}.mlp", hidden, config["intermediate_size"], store)
        | _norms(layer, hidden)
    )


def llama4_layer(config: Config, number: int, store: Format) -> Tensors:
    """A quantized Llama 4 has a module for each expert. Only those take the format."""
    layer, hidden = f"model.layers.{number}", config["hidden_size"]
    block = f"{layer}.feed_forward"
    tensors = _attention(f"{layer}.self_attn", config, bf16) | _norms(layer, hidden)
    if (number + 1) % config["interleave_moe_layer_step"]:
        return tensors | _mlp(block, hidden, config["intermediate_size_mlp"], bf16)
    count, width = config["num_local_experts"], config["intermediate_size"]
    tensors |= bf16(f"{block}.router", count, hidden)
    tensors |= _mlp(f"{block}.shared_expert", hidden, width, bf16)
    return tensors | _experts(f"{block}.experts", count, hidden, width, store)


def llama4_vision(vision: Config, text_hidden: int) -> Tensors:
    hidden, width, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    projected, positions = vision["vision_output_dim"], (vision["image_size"] // patch) ** 2 + 1
    tensors = {
        "vision_model.class_embedding": Hollow("BF16", (hidden,)),
        "vision_model.positional_embedding_vlm": Hollow("BF16", (positions, hidden)),
    }
    tensors |= bf16("vision_model.patch_embedding.linear", hidden, 3 * patch * patch)
    for norm in ("layernorm_pre", "layernorm_post"):
        tensors |= _biased(f"vision_model.{norm}", hidden)
    for number in range(vision["num_hidden_layers"]):
        layer = f"vision_model.model.layers.{number}"
        for name in "qkvo":
            tensors |= _biased(f"{layer}.self_attn.{name}_proj", hidden, hidden)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors |= _biased(f"{layer}.{norm}", hidden)
        tensors |= _biased(f"{layer}.mlp.fc1", width, hidden)
        tensors |= _biased(f"{layer}.mlp.fc2", hidden, width)
    tensors |= bf16("vision_model.vision_adapter.mlp.fc1", projected, width)
    tensors |= bf16("vision_model.vision_adapter.mlp.fc2", projected, projected)
    return tensors | bf16("multi_modal_projector.linear_1", text_hidden, projected)


def _biased(module: str, *shape: int) -> Tensors:
    return bf16(module, *shape) | {f"{module}.bias": Hollow("BF16", shape[:1])}


def _norms(layer: str, hidden: int) -> Tensors:
    names = (f"{layer}.input_layernorm.weight", f"{layer}.post_attention_layernorm.weight")
    return dict.fromkeys(names, Hollow("BF16", (hidden,), _ONE * hidden))


def _mlp(module: str, hidden: int, width: int, store: Format) -> Tensors:
    return (
        store(f"{module}.gate_proj", width, hidden)
        | store(f"{module}.up_proj", width, hidden)
        | store(f"{module}.down_proj", hidden, width)
    )


def _experts(module: str, count: int, hidden: int, width: int, store: Format) -> Tensors:
    tensors: Tensors = {}
    for number in range(count):
        tensors |= _mlp(f"{module}.{number}", hidden, width, store)
    return tensors


def _attention(module: str, config: Config, store: Format) -> Tensors:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", hidden // heads)
    shared = config["num_key_value_heads"] * head
    return (
        store(f"{module}.q_proj", heads * head, hidden)
        | store(f"{module}.k_proj", shared, hidden)
        | store(f"{module}.v_proj", shared, hidden)
        | store(f"{module}.o_proj", hidden, heads * head)
    )


def _latent_attention(module: str, config: Config, store: Format) -> Tensors:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    return (
        store(f"{module}.q_a_proj", q_rank, hidden)
        | bf16(f"{module}.q_a_layernorm", q_rank)
        | store(f"{module}.q_b_proj", heads * (plain + rotary), q_rank)
        | store(f"{module}.kv_a_proj_with_mqa", kv_rank + rotary, hidden)
        | bf16(f"{module}.kv_a_layernorm", kv_rank)
        | store(f"{module}.kv_b_proj", heads * (plain + value), kv_rank)
        | store(f"{module}.o_proj", hidden, heads * value)
    )
