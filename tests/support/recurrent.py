"""Tiny models of the architectures that have recurrent layers."""

import torch
import transformers

from tests.support.zoo import shrink

_KINDS = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
_MIXED = {"layer_types": _KINDS}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_KIMI = {"num_expert_group": 1, "num_experts_per_token": 2, "linear_num_heads": 4}
_SHARED_BLOCKS = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32}
_SHARED_BLOCKS |= {"attention_hidden_size": 128}
_INKLING = {"unpadded_vocab_size": 256, "sliding_window_size": 5}
# With few heads many of its scores tie at 0, and any change of shape picks other keys.
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 64, "ngram_vocab_size_base": 100}
_NGRAMS |= {"split_ngram_parts": 2, "number_of_conv_states": 3, "eos_token_id": 2}
# What the zoo's shrinking leaves wrong, or leaves without one of the kinds of layers.
RECURRENT = {
    "bailing_hybrid": _KIMI,
    "bamba": {"mamba_d_head": 16, "attn_layer_indices": [1, 3]},
    "falcon_h1": {},
    "falcon_mamba": {},
    "glm5_next": {
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "linear_num_heads": 4,
        "qk_rope_head_dim": 0,
        "qk_nope_head_dim": 16,
        "index_n_heads": 8,
        "index_topk": 8,
        "index_kpool": 4,
    },
    "granitemoehybrid": _MIXED | {"mamba_d_head": 16},
    "inkling_text": {"sliding_window_size": 5},
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": _MIXED | _KIMI,
    "lara_mini": {},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "lfm3": {},
    "mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16},
    "nemotron_h": {},
    "olmo_hybrid": {},
    "qwen3_5": {},
    "qwen3_5_moe_text": {},
    "qwen3_5_text": {},
    "qwen3_next": {},
    "qwen4_exp_text": _INDEXER | _NGRAMS,
    "qwen4_moe_text": {},
    "qwen4_text": {},
    "zamba": _SHARED_BLOCKS | {"use_mamba_kernels": False},
    "zamba2": _SHARED_BLOCKS | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}
_WITH_VISION = {"depth": 1, "out_hidden_size": 64, "projection_intermediate_size": 32}


@torch.no_grad()
def build_recurrent(model_type, seed=0):
    """The zoo's shrunken model, with recurrent layers whose states matter to the logits."""
    full = transformers.AutoConfig.for_model(model_type)
    fields = shrink(full.to_dict())
    fields.get("text_config", fields).update(RECURRENT[model_type])
    auto_class = transformers.AutoModelForCausalLM
    if "vision_config" in fields:
        fields["vision_config"] |= _WITH_VISION
        auto_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    model = auto_class.from_config(type(full).from_dict(fields), dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.add_(torch.randn_like(weight) * (0.5 if "conv" in name else 0.05))
    return model.eval()
