"""The dimensions of a model's layers, under whichever names its config or modules have."""

from statistics import mean
from typing import Any

import torch

from layerfeed.models import traits


class Dimensions:
    """Where layers differ, these are the largest, except `usual_head`."""

    def __init__(self, model: Any) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.item = model.dtype.itemsize
        width = model.get_input_embeddings().weight.shape[-1]
        self.hidden = max(width, self.get("hidden_size", default=width))
        self.layers = self.get("num_hidden_layers", "decoder_layers", default=32)
        self.vocabulary = self.get("vocab_size", default=1 << 17)

        # A config gives one value, where a layer may have its own.
        modules = list(model.get_decoder().modules())
        attention = [each for each in modules if type(each).__name__.endswith("Attention")]
        heads = self.get("num_attention_heads", default=1)
        self.heads = max([heads, *_values(attention, "num_heads", "num_attn_heads")])
        self.key_heads = self.get("num_key_value_heads", default=self.heads)
        head = self.get("qk_head_dim", "head_dim", default=self.hidden // heads)
        head_sizes = _values(attention, "head_dim") or [head]
        self.head, self.usual_head = max(head, *head_sizes), max(head, int(mean(head_sizes)))
        self.indexer_heads = self.get("index_n_heads", "indexer_n_heads")

        inner = self.get("intermediate_size", "ffn_dim", "d_ff", "n_inner", default=4 * self.hidden)
        head_layer = model.get_output_embeddings()
        linear = [m for m in modules if isinstance(m, torch.nn.Linear) and m is not head_layer]
        # The widest layer is often two projections in one.
        self.inner = max([inner, *(layer.out_features // 2 for layer in linear)])
        self.picks = self.get("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
        self.expert_inner = self.get("moe_intermediate_size", default=inner)

        self.state = self.get("state_size", "mamba_d_state", "ssm_state_size")
        self.scan_heads = self.get("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
        self.scan_chunk = self.get("mamba_chunk_size", "chunk_size")

    def get(self, *names: str, default: int = 0) -> int:
        values = (traits.setting(self.config, name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), default)


def _values(modules: list[torch.nn.Module], *names: str) -> list[int]:
    found = (vars(module).get(name) for module in modules for name in names)
    return [value for value in found if type(value) is int]
