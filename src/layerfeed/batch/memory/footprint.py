"""An estimate of the memory that a micro-batch takes beside the weights, from the config."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerfeed.batch.memory.dimensions import Dimensions
from layerfeed.models import compat, traits
from layerfeed.models.running.attention import has_fused_kernel
from layerfeed.models.running.feed import runtime_of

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

    @property
    def prefill(self) -> "Shape":
        """The part that is certain, since a row may end long before its limit of new tokens."""
        return self._replace(new=min(self.new, 1))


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
        in_prefill = working + shape.rows * shape.prompt * self.per_key
        return Cost(waiting, max(in_prefill, shape.rows * length * self.per_key))


def measure(model: Any) -> Footprint:
    sizes = Dimensions(model)
    kinds = traits.setting(sizes.config, "layer_types") or [None] * sizes.layers
    window = sizes.get("sliding_window", "attention_chunk_size", default=sys.maxsize)
    sliding = sum(kind == "sliding_attention" for kind in kinds)
    attending = sum(kind not in _WITHOUT_CACHE for kind in kinds)
    has_attention = bool(attending and sizes.get("num_attention_heads"))
    is_eager = _is_eager(model, sizes)

    # A mask is kept for each kind of layer. torch's attention makes a float one from it.
    masks = 1 + (window < sys.maxsize)
    per_mask_entry = Cost(masks * (sizes.item if is_eager else 1), 2 + sizes.item)
    # On a GPU a step of decoding may take the math kernel, which makes float32 copies.
    copies = 3 * sizes.item if model.device.type == "cpu" else 16
    state = sizes.state or sizes.get("linear_value_head_dim")
    return Footprint(
        per_token=_per_token(model, sizes),
        per_mask_entry=per_mask_entry if has_attention else Cost(),
        per_score=_per_score(model, sizes, is_eager=is_eager) if has_attention else Cost(),
        per_row=sizes.vocabulary * (8 + sizes.item) + sizes.layers * 2 * sizes.hidden * state * 4,
        per_key=sizes.heads * sizes.head * copies,
        cached_per_layer=_cached_elements(model, sizes) * sizes.item * has_attention,
        full_layers=attending - sliding,
        sliding_layers=sliding,
        window=window,
        always_masked=is_eager or bool(sizes.indexer_heads),
        vocabulary=sizes.vocabulary,
    )


def _cached_elements(model: Any, sizes: Dimensions) -> int:
    """For one token in one layer."""
    # transformers keeps latent attention compressed, where a repository's own code expands it.
    is_compressed = type(model).__module__.startswith("transformers.")
    if sizes.indexer_heads:  # 5.17 expands the sparse kind too.
        is_compressed &= compat.compresses_sparse_latents()
    if is_compressed and (latent := sizes.get("kv_lora_rank")):
        return latent + sizes.get("qk_rope_head_dim")
    return 2 * sizes.key_heads * sizes.usual_head


def _waits_between_blocks(model: Any) -> bool:
    """Otherwise a call waits inside a block, with all that it has made there."""
    return bool(runtime_of(model).pipeline.lends_whole_blocks)


def _per_score(model: Any, sizes: Dimensions, *, is_eager: bool) -> Cost:
    indexing = 3 * 4 * sizes.indexer_heads  # Sparse attention first scores every pair, in float32.
    if not is_eager and _is_fused(model, sizes):
        return Cost(0, indexing)
    # Eager attention returns its weights, and an older model's position bias lasts the whole pass.
    is_dropped = _waits_between_blocks(model) and compat.uses_attention_interface(model)
    is_kept = is_eager and not is_dropped
    kept = 2 * sizes.heads * sizes.item if is_kept else 0
    return Cost(kept, max(indexing, sizes.heads * (3 * sizes.item + 8)))


def _per_token(model: Any, sizes: Dimensions) -> Cost:
    inner = sizes.inner
    if not runtime_of(
        model
    ).pipeline.routes_experts:  # Their kernel has a row for each expert picked.
        inner = max(inner, sizes.picks * (sizes.expert_inner + sizes.hidden))
    elements = 3 * inner + 4 * sizes.hidden + 4 * max(sizes.hidden, sizes.heads * sizes.head)
    waiting = sizes.item * (3 * sizes.hidden if _waits_between_blocks(model) else elements)
    working = 4 * (elements + _scan_elements(model, sizes))
    if not traits.takes(model, "logits_to_keep"):  # Then a prompt has logits for every token.
        working += sizes.vocabulary * sizes.item
    return Cost(waiting, working)


def _scan_elements(model: Any, sizes: Dimensions) -> int:
    """What a state-space layer makes of a token, where plain torch stands in for its kernel."""
    if model.device.type == "cuda" and importlib.util.find_spec("mamba_ssm"):
        return 0
    channels, heads, chunk = 2 * sizes.hidden, sizes.scan_heads, sizes.scan_chunk
    if not (sizes.state and chunk):  # The first Mamba has a whole state for each token.
        return 4 * channels * sizes.state
    elements = heads * (5 * chunk + 4 * sizes.state)
    # Older releases of transformers form each product whole before they sum it.
    if not compat.source_mentions(model, "einsum"):
        elements += heads * chunk * sizes.state + channels * max(chunk, sizes.state)
    return elements


def _is_eager(model: Any, sizes: Dimensions) -> bool:
    """Whether the model's own code makes a tensor with an entry for each head and pair."""
    if model.config.is_encoder_decoder or compat.source_mentions(model, "position_bias"):
        return True  # Whichever kernel follows.
    return compat.attention_implementation(sizes.config) in ("eager", None)


def _is_fused(model: Any, sizes: Dimensions) -> bool:
    if compat.attention_implementation(sizes.config) != "sdpa":  # FlashAttention or the like.
        return True
    if model.device.type == "cuda":
        grouped, exact = sizes.key_heads != sizes.heads, runtime_of(model).settings.exact
        return has_fused_kernel(model.device, model.dtype, sizes.head, grouped=grouped, exact=exact)
    # The CPU's fused kernel wants heads of one size.
    return model.device.type == "cpu" and sizes.get("v_head_dim", default=sizes.head) == sizes.head
