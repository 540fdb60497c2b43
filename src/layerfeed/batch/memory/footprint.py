"""An estimate of the memory that a micro-batch takes beside the weights, from the config."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import NamedTuple

import torch

from layerfeed.models import compat, traits
from layerfeed.models.dimensions import Dimensions
from layerfeed.models.running.attention import has_fused_kernel
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel

_LAYERS_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "mlp", "moe")
_NO_WINDOW = sys.maxsize
_FLOAT32 = 4
_MOST_NEW = 1 << 40  # Without a context length, a limit can be too large for a float.


class Shape(NamedTuple):
    """The size of a micro-batch: rows of `prompt` tokens, padding included, and `new` ones.

    With a `chunk`, a pass takes only that many tokens of the prompt.
    """

    rows: int
    prompt: int
    new: int = 0
    is_padded: bool = False
    chunk: int | None = None

    @property
    def width(self) -> int:
        """The tokens of one row in the widest pass."""
        return self.chunk or self.prompt

    @property
    def tokens(self) -> int:
        """The tokens of all rows in the widest pass."""
        return self.rows * self.width

    @property
    def prefill(self) -> "Shape":
        """The part that is certain, since a row may end long before its limit of new tokens."""
        return self._replace(new=min(self.new, 1))

    def in_chunks(self, chunk: int | None) -> "Shape":
        return self._replace(chunk=chunk)


class Cost(NamedTuple):
    """Bytes that are held while `waiting` for the next weights, and more while `working`."""

    waiting: int = 0
    working: int = 0

    @property
    def total(self) -> int:
        return self.waiting + self.working


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What each part of a micro-batch costs. Masks and scores grow with each pair of tokens."""

    per_token: Cost
    per_token_in_attention: int  # What a call holds if it waits there, and not between blocks.
    per_position: int  # A token's id, position, rotary table, and keys' places in masks.
    per_mask_entry: Cost
    per_score: Cost  # For all heads. Nothing, if a fused kernel never stores them.
    per_row: int  # Its next logits.
    per_state: int  # A row's state in recurrent layers.
    per_key: int  # The copies of one layer's keys and values that attention makes.
    cached_per_layer: int  # For one token.
    full_layers: int
    sliding_layers: int
    window: int
    always_masked: bool
    vocabulary: int

    def cost(self, shape: Shape) -> Cost:
        """What a micro-batch of this shape takes at its peak."""
        tokens = shape.tokens
        pairs = tokens * shape.prompt
        waiting = tokens * self.per_token.waiting + pairs * self.per_score.waiting
        working = tokens * self.per_token.working + pairs * self.per_score.working
        if self._is_masked(shape):
            waiting += pairs * self.per_mask_entry.waiting
            working += pairs * self.per_mask_entry.working

        length = shape.prompt + min(shape.new, _MOST_NEW)
        keeps_cache = shape.new or shape.chunk
        if keeps_cache:
            # A sliding layer keeps a view, and so all that its last pass added.
            in_window = min(length, self.window + shape.width)
            entries = self.full_layers * length + self.sliding_layers * in_window
            waiting += shape.rows * (
                entries * self.cached_per_layer + self.per_row + self.per_state
            )

        in_prefill = working + shape.rows * shape.prompt * self.per_key
        at_last_token = shape.rows * length * self.per_key
        return Cost(waiting, max(in_prefill, at_last_token))

    def _is_masked(self, shape: Shape) -> bool:
        if self.always_masked or shape.chunk or shape.prompt >= self.window:
            return True
        return shape.is_padded and shape.new > 0  # Scoring pads on the right, with no mask.


def measure_footprint(model: StreamedModel) -> Footprint:
    """Work out the costs from the model's dimensions and the kernels that it will use."""
    sizes = Dimensions(model)
    kinds = traits.setting(sizes.config, "layer_types") or [None] * sizes.layers
    sliding_layers = sum(kind == "sliding_attention" for kind in kinds)
    caching_layers = sum(kind not in _LAYERS_WITHOUT_CACHE for kind in kinds)
    window = sizes.get("sliding_window", "attention_chunk_size", default=_NO_WINDOW)
    is_eager = _is_eager(model, sizes)

    per_mask_entry = per_score = Cost()
    cached_per_layer = 0
    if caching_layers and sizes.get("num_attention_heads"):
        per_mask_entry = _per_mask_entry(sizes, is_eager=is_eager, slides=window != _NO_WINDOW)
        per_score = _per_score(model, sizes, is_eager=is_eager)
        cached_per_layer = _cached_elements(model, sizes) * sizes.itemsize

    return Footprint(
        per_token=_per_token(model, sizes),
        per_token_in_attention=(4 * sizes.hidden + 3 * sizes.heads * sizes.head_dim)
        * sizes.itemsize,
        per_position=4 * sizes.head_dim * sizes.itemsize + 128,
        per_mask_entry=per_mask_entry,
        per_score=per_score,
        per_row=sizes.vocabulary * (sizes.itemsize + 2 * _FLOAT32),
        per_state=_per_state(model, sizes),
        per_key=_per_key(model, sizes),
        cached_per_layer=cached_per_layer,
        full_layers=caching_layers - sliding_layers,
        sliding_layers=sliding_layers,
        window=window,
        always_masked=is_eager or bool(sizes.indexer_heads),
        vocabulary=sizes.vocabulary,
    )


def _per_token(model: StreamedModel, sizes: Dimensions) -> Cost:
    pipeline = runtime_of(model).pipeline
    in_block = sizes.elements_in_block(routes_experts=pipeline.routes_experts)
    working = _FLOAT32 * (in_block + _scan_elements(model, sizes))
    if not traits.takes(model, "logits_to_keep"):  # Then a prompt has logits for every token.
        working += sizes.vocabulary * sizes.itemsize
    return Cost(sizes.bytes_while_waiting(pipeline), working)


def _per_mask_entry(sizes: Dimensions, *, is_eager: bool, slides: bool) -> Cost:
    masks = 2 if slides else 1  # One is kept for each kind of layer.
    entry = sizes.itemsize if is_eager else 1
    # torch's attention makes a float mask from the boolean one.
    return Cost(masks * entry, 2 + sizes.itemsize)


def _per_score(model: StreamedModel, sizes: Dimensions, *, is_eager: bool) -> Cost:
    indexing = 3 * _FLOAT32 * sizes.indexer_heads  # Sparse attention first scores every pair.
    if not is_eager and _is_fused(model, sizes):
        return Cost(0, indexing)
    # Eager attention returns its weights, and an older model's position bias lasts the whole pass.
    waits_between_blocks = runtime_of(model).pipeline.lends_whole_blocks
    is_dropped = waits_between_blocks and compat.uses_attention_interface(model)
    is_held = is_eager and not is_dropped
    held = 2 * sizes.heads * sizes.itemsize if is_held else 0
    softmax = sizes.heads * (3 * sizes.itemsize + 2 * _FLOAT32)
    return Cost(held, max(indexing, softmax))


def _per_state(model: StreamedModel, sizes: Dimensions) -> int:
    convolutions = traits.convolutions(model)
    recent_inputs = sum(each.in_channels * each.kernel_size[0] for each in convolutions)
    state_size = sizes.state_size or sizes.get("linear_value_head_dim", "linear_head_dim")
    return sizes.layers * 2 * sizes.hidden * state_size * _FLOAT32 + recent_inputs * sizes.itemsize


def _per_key(model: StreamedModel, sizes: Dimensions) -> int:
    # On a GPU a step of decoding may take the math kernel, which makes float32 copies.
    copies = 3 * sizes.itemsize if model.device.type == "cpu" else 4 * _FLOAT32
    return sizes.heads * sizes.head_dim * copies


def _cached_elements(model: StreamedModel, sizes: Dimensions) -> int:
    """The elements that one layer caches for one token."""
    # transformers keeps latent attention compressed, where a repository's own code expands it.
    is_compressed = compat.is_native(type(model))
    if sizes.indexer_heads and not compat.compresses_sparse_latents():
        is_compressed = False
    latent = sizes.get("kv_lora_rank")
    if is_compressed and latent:
        return latent + sizes.get("qk_rope_head_dim")
    return 2 * sizes.key_heads * sizes.mean_head_dim


def _scan_elements(model: StreamedModel, sizes: Dimensions) -> int:
    """What a state-space layer makes of a token, where plain torch stands in for its kernel."""
    if model.device.type == "cuda" and importlib.util.find_spec("mamba_ssm"):
        return 0
    channels = 2 * sizes.hidden
    state = sizes.state_size
    chunk = sizes.scan_chunk
    if not (state and chunk):  # The first Mamba has a whole state for each token.
        return 4 * channels * state
    elements = sizes.scan_heads * (5 * chunk + 4 * state)
    # Older releases of transformers form each product whole before they sum it.
    if not compat.source_mentions(model, "einsum"):
        elements += sizes.scan_heads * chunk * state + channels * max(chunk, state)
    return elements


def _is_eager(model: StreamedModel, sizes: Dimensions) -> bool:
    """Whether the model's own code makes a tensor with an entry for each head and pair."""
    if model.config.is_encoder_decoder or compat.source_mentions(model, "position_bias"):
        return True  # Whichever kernel follows.
    return compat.attention_implementation(sizes.config) in ("eager", None)


def _is_fused(model: StreamedModel, sizes: Dimensions) -> bool:
    """Whether a kernel that is not eager computes attention without storing its scores."""
    if compat.attention_implementation(sizes.config) != "sdpa":  # FlashAttention or the like.
        return True
    if model.device.type == "cuda":
        return has_fused_kernel(
            model.device,
            model.dtype,
            sizes.head_dim,
            grouped=sizes.key_heads != sizes.heads,
            exact=runtime_of(model).settings.exact,
        )
    if sizes.key_heads != sizes.heads and torch.__version__ < "2.9":
        return False  # Its fused kernel for the CPU takes no grouped heads.
    # The CPU's fused kernel wants heads of one size.
    value_dim = sizes.get("v_head_dim", default=sizes.head_dim)
    return model.device.type == "cpu" and value_dim == sizes.head_dim
