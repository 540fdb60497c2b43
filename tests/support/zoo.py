"""A tiny random checkpoint of any causal architecture, made by shrinking its default config."""

import contextlib
import copy
import traceback

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import IDS, greedy, reference, write_model

DEPTH = 4
MOST_PARAMETERS = 20_000_000
_NAMES_BY_VALUE = {
    256: """vocab_size vocab_size_per_layer_input decoder_vocab_size shape_vocab_size
        pronunciation_vocab_size encoder_hash_byte_group_vocab""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size shared_intermediate_size
        ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner dff d_ff dim_ff mlp_dim
        first_dense_intermediate_size""",
    64: """hidden_size attention_hidden_size d_model n_embd emb_dim embed_dim embedding_size
        word_embed_proj_dim lru_width ext_pw_out_channel depthwise_separable_out_channel
        nemo_conv_channels hidden_size_global output_channels shape_embed_dim
        pronunciation_embed_dim mamba_d_ssm""",
    32: """moe_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank hc_lowrank
        shared_experts_intermediate_size""",
    16: """head_dim global_head_dim v_head_dim linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input mamba_chunk_size mamba_d_state chunk_size dim_head
        swa_head_dim indexer_head_dim mamba_head_dim ssm_state_size kv_channels index_head_dim
        linear_head_dim""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim
        qk_nope_head_dim rotary_dim mamba_num_heads mamba_n_heads""",
    DEPTH: """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers
        num_decoder_layers num_encoder_layers num_blocks""",
    2: "num_experts_per_tok top_k_experts moe_k moe_topk rescale_every eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "num_kv_shared_layers pad_token_id",
}
_HEADS = """num_attention_heads num_key_value_heads num_heads n_head n_heads attention_heads
    decoder_attention_heads encoder_attention_heads linear_num_key_heads linear_num_value_heads
    swa_num_attention_heads swa_num_key_value_heads indexer_n_heads"""
_SMALL = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_SMALL |= dict.fromkeys(_HEADS.split(), 4)
_DOTS3_SLIDING_LAYERS = {
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_q_lora_rank": 32,
    "swa_kv_lora_rank": 32,
    "swa_head_dim": 16,
    "swa_qk_nope_head_dim": 8,
    "swa_v_head_dim": 16,
}


def _shrink_field(name, value, depth):
    if isinstance(value, dict) and name.endswith("config"):
        return shrink(value)
    if value is None:
        needed = name in ("head_dim", "num_experts_per_tok", "num_key_value_heads")
        return _SMALL[name] if needed else None
    if name in _SMALL and (type(value) is int or name.endswith("_token_id")):
        return _SMALL[name]
    if isinstance(value, list | tuple) and len(value) == depth > DEPTH:
        return [_shrink_field(name, each, depth) for each in (*value[: DEPTH - 1], value[-1])]
    return True if name == "is_decoder" else value


def shrink(fields):
    depth = fields.get("num_hidden_layers") or fields.get("n_layer") or fields.get("num_layers")
    small = {name: _shrink_field(name, value, depth) for name, value in fields.items()}
    small.pop("per_layer_config", None)
    if fields.get("model_type") == "dots3_note_text":  # It fills that in again from these.
        small |= _DOTS3_SLIDING_LAYERS
    if "qk_rope_head_dim" in fields:
        small |= {name: n for name, n in (("head_dim", 8), ("qk_head_dim", 16)) if name in fields}
    return small


class UnsuitableError(Exception):
    """transformers itself cannot run the shrunken model, so there is no reference."""


@contextlib.contextmanager
def blaming_transformers():
    """Turn an error into `UnsuitableError`, but only if transformers alone is its cause."""
    try:
        yield
    except (OSError, MemoryError, Warning):  # These come from the machine or from pytest's filters.
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
        if "layerfeed" in packages or "transformers" not in packages:
            raise
        raise UnsuitableError(f"{type(error).__name__}: {error}"[:100]) from error


@torch.no_grad()
def write_shrunken(model_type, folder):
    with blaming_transformers():
        full = AutoConfig.for_model(model_type)
        config = type(full).from_dict(shrink(full.to_dict()))
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    assert size <= MOST_PARAMETERS, f"Add the large fields of {model_type} to _NAMES_BY_VALUE."

    with blaming_transformers():
        torch.manual_seed(0)
        write_model(AutoModelForCausalLM.from_config(config, dtype=torch.float32), folder, "300KB")
        model = reference(folder)
        logits = model(input_ids=IDS).logits
        greedy(model)
        again = model(input_ids=IDS).logits
    if not (logits.isfinite().all() and torch.equal(logits, again)):
        raise UnsuitableError("its output is not repeatable")
    return folder
