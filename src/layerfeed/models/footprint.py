"""What a model's config and layers tell: the size of its activations, and what mixes tokens."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from layerfeed.pipeline.free_memory import free_bytes

_CPU = torch.device("cpu")
_SHARE_OF_FREE = 0.6
# Beyond this, a larger micro-batch computes no faster.
_ENOUGH_ON_CPU, _ENOUGH_ON_DEVICE = 192 << 20, 2 << 30
_MOST_ROWS = 256
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Footprint:
    """Bytes. A token is `working` in the micro-batch that runs, and `waiting` in the others.

    `room` is for all that waits, and `device_room` the part of it on an accelerator.
    """

    working: int
    waiting: int
    cached: int
    per_row: int
    room: int
    device_room: int | None
    tokens_at_once: int
    rows_at_once: int


def measure(model: Any) -> Footprint:
    config, size = model.config.get_text_config(decoder=True), model.dtype.itemsize

    def field(*names: str, default: int) -> int:
        values = (setting(config, name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), default)

    width = model.get_input_embeddings().weight.shape[-1]
    hidden = max(width, field("hidden_size", default=width))
    inner = field("intermediate_size", "ffn_dim", "d_ff", "n_inner", default=4 * hidden)
    layers = field("num_hidden_layers", "decoder_layers", default=32)
    heads = field("num_attention_heads", default=1)
    head_size = field("qk_head_dim", "head_dim", default=hidden // heads)
    vocabulary = field("vocab_size", default=1 << 17)
    state = field("state_size", "mamba_d_state", "linear_value_head_dim", default=0)

    pipeline = model.feed._pipeline
    working = 4 * (3 * inner + 8 * hidden)
    waiting = 3 * hidden * size if pipeline.lends_whole_blocks else size * (3 * inner + 8 * hidden)
    untouched = 0 if pipeline.passes else pipeline.allocation.total.host
    host_room = int(max(0, free_bytes(_CPU) - untouched) * _SHARE_OF_FREE)
    on_cpu = model.device.type == "cpu"
    local = host_room if on_cpu else int(free_bytes(model.device) * _SHARE_OF_FREE)
    busy = min(local // 4, _ENOUGH_ON_CPU if on_cpu else _ENOUGH_ON_DEVICE)
    # Without `logits_to_keep`, a prompt has logits for every token.
    working += 0 if takes(model, "logits_to_keep") else vocabulary * size
    return Footprint(
        working=working,
        waiting=waiting,
        cached=2 * layers * field("num_key_value_heads", default=heads) * head_size * size,
        per_row=vocabulary * (8 + size) + layers * 2 * hidden * state * 4,
        room=(local - busy) if model.device.type != "cuda" else max(host_room, local - busy),
        device_room=local - busy if model.device.type == "cuda" else None,
        tokens_at_once=max(1, busy // working),
        rows_at_once=max(1, min(_MOST_ROWS, busy // (8 * vocabulary))),
    )


def setting(config: Any, name: str) -> Any:
    """None if there is none. For one that may vary between layers, the general value."""
    try:
        return getattr(config, name, None)
    except Exception:  # transformers has an error of its own for those.
        return vars(config).get(name)


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def ignores_padding(model: Any) -> bool:
    """Whether a row's numbers are the same beside longer rows. If unsure, it says no."""
    return model.config.is_encoder_decoder or (obeys_mask(model) and not stretches_from(model))


def obeys_mask(model: Any) -> bool:
    """Whether tokens reach each other through masked attention alone, at the given positions."""
    kinds = set(setting(model.config.get_text_config(), "layer_types") or ())
    return (
        takes(model, "position_ids")
        and model._supports_attention_backend
        and kinds <= {"full_attention", "sliding_attention"}
        and not has_recurrence(model)
    )


def has_recurrence(model: Any) -> bool:
    """State-space and linear-attention layers all have a short convolution."""
    return any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())


def stretches_from(model: Any) -> int | None:
    """The length beyond which the rotary table follows the longest position in a pass."""
    config = model.config.get_text_config()
    rope = setting(config, "rope_parameters")
    if not any(kind in str(rope) for kind in ("dynamic", "longrope")):
        return None
    is_dynamic = rope.get("rope_type") == "dynamic"
    length = setting(config, "max_position_embeddings") if is_dynamic else rope.get(_ORIGINAL)
    return int(length or 1)


def context_length(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    length, rope = (setting(config, key) for key in ("max_position_embeddings", "rope_parameters"))
    if type(length) is not int or length <= 0:
        return None
    if isinstance(rope, dict) and rope.get("factor"):
        original = rope.get(_ORIGINAL) or length
        return max(length, int(original * rope["factor"]))
    return length
