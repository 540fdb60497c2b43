"""An estimate of the memory that a micro-batch takes beside the weights, from the config."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerfeed.models import traits
from layerfeed.models.attention import has_fused_kernel

_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "mlp", "moe")


class Shape(NamedTuple):
    """Rows of `prompt` tokens, padding included. With a `chunk`, a pass takes that many of them."""

    rows: int
    prompt: int
    new: int = 0
    is_padded: bool = False
    chunk: int | None = None

    @property
    def tokens(self) -> int:
        """In the widest pass."""
        return self.rows * (self.chunk or self.prompt)


class Cost(NamedTuple):
    """Bytes that are held while `waiting` for the next weights, and more while `working`."""

    waiting: int = 0
    working: int = 0


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What each part of a micro-batch costs. Masks and scores grow with each pair of tokens."""

    per_token: Cost
    per_mask_entry: Cost
    per_score: Cost  # For all heads. Nothing, if a fused kernel never stores them.
    per_row: int  # Its next logits and its recurrent state.
    per_key: int  # The copies of one layer's keys and values that attention makes.
    cached_per_layer: int
    full_layers: int
    sliding_layers: int
    window: int
    always_masked: bool
    vocabulary: int

    def cost(self, shape: Shape) -> Cost:
        length, pairs = shape.prompt + shape.new, shape.tokens * shape.prompt
        is_masked = self.always_masked or shape.prompt >= self.window or bool(shape.chunk)
        is_masked |= shape.is_padded and shape.new > 0  # Scoring pads on the right, with no mask.
        parts = [(self.per_token, shape.tokens), (self.per_score, pairs)]
        parts += [(self.per_mask_entry, pairs)] if is_masked else []
        waiting = sum(cost.waiting * count for cost, count in parts)
        working = sum(cost.working * count for cost, count in parts)
        if shape.new or shape.chunk:
            # A sliding layer keeps a view, and so all that its last pass added.
            in_window = min(length, self.window + (shape.chunk or shape.prompt))
            entries = self.full_layers * length + self.sliding_layers * in_window
            waiting += shape.rows * (entries * self.cached_per_layer + self.per_row)
        return Cost(waiting, working + shape.rows * length * self.per_key)


class _Sizes:
    """The dimensions of a model's layers, under whichever names its config has for them."""

    def __init__(self, model: Any) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.item = model.dtype.itemsize
        width = model.get_input_embeddings().weight.shape[-1]
        self.hidden = max(width, self.get("hidden_size", default=width))
        self.layers = self.get("num_hidden_layers", "decoder_layers", default=32)
        self.heads = self.get("num_attention_heads", default=1)
        self.key_heads = self.get("num_key_value_heads", default=self.heads)
        self.head = self.get("qk_head_dim", "head_dim", default=self.hidden // self.heads)
        self.vocabulary = self.get("vocab_size", default=1 << 17)
        self.state = self.get("state_size", "mamba_d_state", "ssm_state_size")
        dense = self.get("intermediate_size", "ffn_dim", "d_ff", "n_inner", default=4 * self.hidden)
        # A kernel for all experts at once has a row for each expert that a token picks.
        picks = self.get("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
        expert = self.get("moe_intermediate_size", default=dense) + self.hidden
        is_routed = model.feed._pipeline.experts is not None
        self.inner = max(dense, 0 if is_routed else picks * expert)

    def get(self, *names: str, default: int = 0) -> int:
        values = (traits.setting(self.config, name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), default)


def measure(model: Any) -> Footprint:
    sizes = _Sizes(model)
    kinds = traits.setting(sizes.config, "layer_types") or [None] * sizes.layers
    window = sizes.get("sliding_window", "attention_chunk_size", default=sys.maxsize)
    sliding = sum(kind == "sliding_attention" for kind in kinds)
    attending = sum(kind not in _WITHOUT_CACHE for kind in kinds)
    has_attention = bool(attending and sizes.get("num_attention_heads"))
    # Otherwise a call waits inside a block, between any two of its weights.
    waits_between_blocks = model.feed._pipeline.lends_whole_blocks
    is_eager = _is_eager(model, sizes)

    # A mask is kept for each kind of layer. torch's attention makes a float one from it.
    masks = 1 + (window < sys.maxsize)
    per_mask_entry = Cost(masks * (sizes.item if is_eager else 1), 2 + sizes.item)
    per_score = Cost()
    if has_attention and (is_eager or not _is_fused(model, sizes)):
        # Eager attention returns its weights, and a position bias lasts for the whole pass.
        is_kept = is_eager and not (waits_between_blocks and model._supports_attention_backend)
        per_score = Cost(sizes.heads * sizes.item * 2 * is_kept, sizes.heads * (3 * sizes.item + 8))
    # On a GPU a step of decoding may take the math kernel, which makes float32 copies.
    copies = 3 * sizes.item if model.device.type == "cpu" else 16
    state = sizes.state or sizes.get("linear_value_head_dim")
    return Footprint(
        per_token=_per_token(model, sizes, waits_between_blocks=waits_between_blocks),
        per_mask_entry=per_mask_entry if has_attention else Cost(),
        per_score=per_score,
        per_row=sizes.vocabulary * (8 + sizes.item) + sizes.layers * 2 * sizes.hidden * state * 4,
        per_key=sizes.heads * sizes.head * copies,
        cached_per_layer=2 * sizes.key_heads * sizes.head * sizes.item * has_attention,
        full_layers=attending - sliding,
        sliding_layers=sliding,
        window=window,
        always_masked=is_eager,
        vocabulary=sizes.vocabulary,
    )


def _per_token(model: Any, sizes: _Sizes, *, waits_between_blocks: bool) -> Cost:
    elements = 3 * sizes.inner + 8 * sizes.hidden
    waiting = sizes.item * (3 * sizes.hidden if waits_between_blocks else elements)
    working = 4 * (elements + _scan_elements(model, sizes))
    if not traits.takes(model, "logits_to_keep"):  # Then a prompt has logits for every token.
        working += sizes.vocabulary * sizes.item
    return Cost(waiting, working)


def _scan_elements(model: Any, sizes: _Sizes) -> int:
    """What a state-space layer makes of a token, where plain torch stands in for its kernel."""
    if model.device.type == "cuda" and importlib.util.find_spec("mamba_ssm"):
        return 0
    return 4 * 2 * sizes.hidden * sizes.state


def _is_eager(model: Any, sizes: _Sizes) -> bool:
    """Whether the model's own code makes a tensor with an entry for each head and pair."""
    if model.config.is_encoder_decoder:  # Many add a position bias, whichever kernel follows.
        return True
    return sizes.config._attn_implementation in ("eager", None)


def _is_fused(model: Any, sizes: _Sizes) -> bool:
    if sizes.config._attn_implementation != "sdpa":  # FlashAttention or the like.
        return True
    if model.device.type == "cuda":
        grouped, exact = sizes.key_heads != sizes.heads, model.feed._exact
        return has_fused_kernel(model.device, model.dtype, sizes.head, grouped=grouped, exact=exact)
    # The CPU's fused kernel wants heads of one size.
    return model.device.type == "cpu" and sizes.get("v_head_dim", default=sizes.head) == sizes.head
