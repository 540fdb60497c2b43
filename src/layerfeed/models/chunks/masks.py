"""Attention masks that are never whole in memory.

Every call of a pass holds its mask until the pass ends, and together they grow with the square of
a prompt's length. So a call holds a stand-in, and attention runs on one tile of it at a time.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from layerfeed.common.nested import map_leaves
from layerfeed.models import compat, traits
from layerfeed.models.chunks.used_keys import UsedKeys
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.weights import compat as torch_compat

KEPT_ENTRIES = 1 << 19  # A mask up to this size is made once, and not in every layer.
# On a CPU, a tile of this many scores stays in the caches, and leaves little in each thread's heap.
_SCORES_ON_CPU = 1 << 20
_FEWEST_FUSED_QUERIES = 128
_EVERY = slice(None)
_IS_WRAPPED = "_layerfeed_takes_tiles"
# Attention is given these too, and they need not be cut along with the queries.
_SAME_FOR_EACH_TILE = ("position_ids", "cache_position", "s_aux")


@dataclass(frozen=True, kw_only=True)
class Visibility:
    """Which keys each query of a call sees. Each tensor has a row for each row of the call.

    A key is seen by the queries from its `first_query` up to its `end_query`, if they are at its
    position or later, and within the `window`. A row's keys past its `key_count` are padding.
    """

    query_positions: Tensor
    key_positions: Tensor
    first_query: Tensor
    end_query: Tensor
    key_counts: list[int]
    window: int | None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        rows, queries = self.query_positions.shape
        return rows, 1, queries, self.key_positions.shape[1]

    def mask(self, dtype: torch.dtype, tile: tuple[slice, slice, slice] = (_EVERY,) * 3) -> Tensor:
        """What to add to the scores of some rows, queries and keys."""
        rows, queries, keys = tile
        device = self.query_positions.device
        numbers = torch.arange(self.shape[2], dtype=torch.int32, device=device)[queries, None]
        query_positions = self.query_positions[rows, queries, None]
        key_positions = self.key_positions[rows, None, keys]
        hidden = key_positions > query_positions
        hidden |= numbers < self.first_query[rows, None, keys]
        hidden |= numbers >= self.end_query[rows, None, keys]
        if self.window:
            hidden |= key_positions <= query_positions - self.window
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device)
        return mask.masked_fill_(hidden, torch.finfo(dtype).min)[:, None]


class Masks:
    """Makes the `attention_mask` of one model's calls. A tile has up to `most_entries` entries."""

    def __init__(self, model: StreamedModel, most_entries: int) -> None:
        self._dtype = model.dtype
        self._most_entries = most_entries
        config = model.config.get_text_config(decoder=True)
        self._kinds: list[str] = traits.setting(config, "layer_types") or []
        self._window = traits.sliding_window(model)
        if compat.attention_implementation(config) == "eager":
            _make_eager_attention_take_tiles(model)

    @property
    def windows(self) -> set[int | None]:
        """Each window that some layer has. That of a full layer is None."""
        return {self.window_of(layer) for layer in range(len(self._kinds) or 1)}

    def window_of(self, layer: int) -> int | None:
        is_full = self._kinds and self._kinds[layer] == "full_attention"
        return None if is_full else self._window

    def argument(
        self, by_window: dict[int | None, Visibility], used: UsedKeys
    ) -> Tensor | dict[str, Tensor]:
        """The mask, or one for each kind of layer, given the visibility for each of `windows`."""
        masks: dict[int | None, Tensor] = {
            window: _LazyMask(each, self._dtype, self._most_entries, used)
            for window, each in by_window.items()
        }
        if len(masks) == 1:
            return masks.popitem()[1]
        return {"full_attention": masks[None], "sliding_attention": masks[self._window]}


class _LazyMask(Tensor):
    """The stand-in. Any operation but attention gets the whole mask."""

    @staticmethod
    def __new__(cls: Any, visibility: Visibility, dtype: torch.dtype, *_: object) -> Any:
        like = torch.empty(visibility.shape, dtype=dtype, device="meta")
        return torch_compat.tensor_without_data(cls, like, visibility.key_positions.device)

    def __init__(
        self, visibility: Visibility, dtype: torch.dtype, most_entries: int, used: UsedKeys
    ) -> None:
        self._used = used
        self._visibility = visibility
        self._most_entries = most_entries
        self._kept: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return _fused_attention(*args, **kwargs or {})
        with torch_compat.subclasses_off():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_leaves((args, kwargs or {}), cls, cls.whole)
        return op(*args, **kwargs)

    def whole(self) -> Tensor:
        mask = self._visibility.mask(self.dtype) if self._kept is None else self._kept
        if mask.numel() <= KEPT_ENTRIES:
            self._kept = mask
        return mask

    def attend(
        self,
        attention: Callable[..., Tensor],
        states: tuple[Tensor, Tensor, Tensor],
        is_eager: bool,
    ) -> Tensor:
        """Run `attention(query, key, value, mask)` on each tile. Heads come before tokens."""
        result = self._attend(attention, *states, is_eager=is_eager)
        self._used.note_used(*states[1:])
        return result

    def _attend(
        self,
        attention: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        is_eager: bool,
    ) -> Tensor:
        _, heads, _, width = query.shape
        entries = self._most_entries
        if query.is_cpu:
            entries = min(entries, _SCORES_ON_CPU // heads if is_eager else _SCORES_ON_CPU)
        # Each tile goes through all keys, which must not take longer than its scores.
        fewest_queries = width // 2 if is_eager else _FEWEST_FUSED_QUERIES
        # With one token in a row, transformers may have folded the heads into the queries.
        if self._visibility.shape[2] == 1 or self.numel() <= min(KEPT_ENTRIES, entries):
            return attention(query, key, value, self.whole())
        result = None
        for tile in self._tiles(entries, fewest_queries):
            rows, queries, keys = tile
            mask = self._visibility.mask(self.dtype, tile)
            part = attention(
                query[rows, :, queries], key[rows, :, keys], value[rows, :, keys], mask
            )
            if result is None:
                shape = (len(query), query.shape[2], part.shape[1], part.shape[3])
                result = part.new_empty(shape).transpose(1, 2)
            result[rows, :, queries] = part
        assert result is not None
        return result

    def _tiles(self, entries: int, fewest_queries: int) -> Iterator[tuple[slice, slice, slice]]:
        """Some rows, some of their queries, and the keys that are not padding for all of them."""
        row_count, _, query_count, key_count = self._visibility.shape
        rows_at_once = max(1, min(KEPT_ENTRIES, entries) // (query_count * key_count))
        for row in range(0, row_count, rows_at_once):
            rows = slice(row, row + rows_at_once)
            keys = max(self._visibility.key_counts[rows])
            wanted = max(fewest_queries, entries // (rows_at_once * keys))
            queries_at_once = max(1, min(wanted, self._most_entries // (rows_at_once * keys)))
            for query in range(0, query_count, queries_at_once):
                yield rows, slice(query, query + queries_at_once), slice(keys)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: _LazyMask, *args: Any, **kwargs: Any
) -> Tensor:
    def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)

    return attn_mask.attend(attention, (query, key, value), is_eager=False)


def _make_eager_attention_take_tiles(model: PreTrainedModel) -> None:
    """Wrap it in the model's own source files. With any other mask it does what it did."""
    modules = model.get_decoder().modules()
    sources = [sys.modules.get(name) for name in {type(module).__module__ for module in modules}]
    owners = [source for source in sources if compat.EAGER_ATTENTION.find(source)]
    if not owners:
        compat.EAGER_ATTENTION.warn()
    for owner in owners:
        eager = compat.EAGER_ATTENTION.require(owner)
        if not hasattr(eager, _IS_WRAPPED):
            setattr(owner, compat.EAGER_ATTENTION.name, _in_tiles(eager))


def _in_tiles(eager: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(eager)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 5 or not isinstance(args[4], _LazyMask):
            return eager(*args, **kwargs)
        module, query, key, value, mask = args
        tensors = [name for name, given in kwargs.items() if isinstance(given, Tensor)]
        # The scores are not returned, or each waiting call would hold its own.
        if not all(name in _SAME_FOR_EACH_TILE for name in tensors):
            return eager(module, query, key, value, mask.whole(), **kwargs)[0], None

        def attention(*tile: Tensor) -> Tensor:
            output: Tensor = eager(module, *tile, **kwargs)[0]
            return output.transpose(1, 2)

        return mask.attend(attention, (query, key, value), is_eager=True).transpose(1, 2), None

    setattr(call, _IS_WRAPPED, True)
    return call
