"""The dimensions of a model's layers, under whichever names its config or modules have."""

from statistics import mean
from typing import cast

import torch
from transformers import PreTrainedModel

from layerfeed.models import traits
from layerfeed.pipeline.pipeline import Pipeline


class Dimensions:
    """The sizes that decide how much memory a decoder takes. One that it lacks is 0.

    Where layers differ, these are the largest, except `mean_head_dim`.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.itemsize = model.dtype.itemsize
        embedding = cast(torch.Tensor, model.get_input_embeddings().weight)
        self.hidden = max(embedding.shape[-1], self.get("hidden_size"))
        self.layers = self.get("num_hidden_layers", "decoder_layers", default=32)
        self.vocabulary = self.get("vocab_size", default=1 << 17)
        modules = list(model.get_decoder().modules())

        # Attention. A config gives one value, where a layer may have its own.
        attention = [each for each in modules if type(each).__name__.endswith("Attention")]
        heads = self.get("num_attention_heads", default=1)
        self.heads = max([heads, *_attributes(attention, "num_heads", "num_attn_heads")])
        self.key_heads = self.get("num_key_value_heads", default=self.heads)
        head_dim = self.get("qk_head_dim", "head_dim", default=self.hidden // heads)
        head_dims = _attributes(attention, "head_dim") or [head_dim]
        self.head_dim = max(head_dim, *head_dims)
        self.mean_head_dim = max(head_dim, int(mean(head_dims)))
        self.indexer_heads = self.get("index_n_heads", "indexer_n_heads")

        # Feed-forward layers. The widest linear layer is often two projections in one.
        inner = self.get("intermediate_size", "ffn_dim", "d_ff", "n_inner", default=4 * self.hidden)
        self.inner = max(inner, _widest_linear(modules, model.get_output_embeddings()) // 2)
        self.expert_inner = self.get("moe_intermediate_size", default=inner)
        self.experts_per_token = self.get(
            "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
        )

        # State-space layers.
        self.state_size = self.get("state_size", "mamba_d_state", "ssm_state_size")
        self.scan_heads = self.get("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
        self.scan_chunk = self.get("mamba_chunk_size", "chunk_size")

    def get(self, *names: str, default: int = 0) -> int:
        """The first of these fields of the config that is a whole number above 0."""
        for name in names:
            value = traits.setting(self.config, name)
            if type(value) is int and value > 0:
                return value
        return default

    def elements_in_block(self, *, routes_experts: bool) -> int:
        """The activations that one token has inside a block."""
        inner = self.inner
        if not routes_experts:  # transformers' kernel has a row for each expert that a token picks.
            inner = max(inner, self.experts_per_token * (self.expert_inner + self.hidden))
        attention = max(self.hidden, self.heads * self.head_dim)
        return 3 * inner + 4 * self.hidden + 4 * attention

    def bytes_while_waiting(self, pipeline: Pipeline) -> int:
        """The activations that one token holds while its call waits for the next weights."""
        if pipeline.lends_whole_blocks:
            return 3 * self.hidden * self.itemsize
        return self.elements_in_block(routes_experts=pipeline.routes_experts) * self.itemsize


def _attributes(modules: list[torch.nn.Module], *names: str) -> list[int]:
    """The whole numbers that the modules have under any of these names."""
    found = (vars(module).get(name) for module in modules for name in names)
    return [value for value in found if type(value) is int]


def _widest_linear(modules: list[torch.nn.Module], head: torch.nn.Module | None) -> int:
    """The most outputs of any linear layer but the head."""
    linear = [module for module in modules if isinstance(module, torch.nn.Linear)]
    return max((layer.out_features for layer in linear if layer is not head), default=0)
