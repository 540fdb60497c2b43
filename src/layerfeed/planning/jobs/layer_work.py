"""Timing what a batch does beside its products, on stand-ins with the model's own sizes."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from layerfeed.batch.engines.paged.bundles import Layout, Span
from layerfeed.batch.engines.paged.gathering import Gatherer
from layerfeed.models.dimensions import Dimensions
from layerfeed.planning.workload import usual_seconds

# A sample is cut to these, and its time is scaled up.
_MOST_KEY_BYTES = 256 << 20
_MOST_SCORES = 1 << 26
_MOST_LOGITS = 1 << 23


class LayerWork:
    """Each method measures the seconds for one call of the model."""

    def __init__(self, sizes: Dimensions, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes = sizes
        self._dtype = dtype
        self._device = device

    def between_products(self, tokens: int) -> float:
        """One layer's norms, rotary embedding, activation and sums."""
        sizes = self._sizes
        inner_width = sizes.experts_per_token * sizes.expert_inner or sizes.inner
        hidden = self._filled(tokens, sizes.hidden)
        inner = self._filled(tokens, inner_width)
        queries = self._filled(tokens, sizes.heads, sizes.head_dim).transpose(0, 1)
        keys = self._filled(tokens, sizes.key_heads, sizes.head_dim).transpose(0, 1)
        angles = self._filled(tokens, sizes.head_dim)

        def work() -> None:
            for _ in range(2):
                wide = hidden.float()
                normalized = wide * (wide.pow(2).mean(-1, keepdim=True) + 1).rsqrt()
                torch.add(hidden, hidden[0] * normalized.to(self._dtype))
            for states in (queries, keys):
                first, second = states.tensor_split(2, -1)
                torch.add(states * angles, torch.cat((-second, first), -1) * angles)
            torch.mul(functional.silu(inner), inner)

        return usual_seconds(work, self._device)

    def attention(self, rows: int, start: int, stop: int) -> float:
        """One layer's attention for tokens `start` to `stop` of rows that share nothing."""
        sizes = self._sizes
        spans = [Span(np.arange(stop) + row * stop, start) for row in range(rows)]
        layout = Layout.choose(spans)
        key_bytes = 2 * sizes.heads * sizes.head_dim * sizes.itemsize
        most_keys = max(
            1, min(_MOST_KEY_BYTES // key_bytes, _MOST_SCORES // (sizes.heads * layout.width))
        )
        key_count = min(int(layout.key_counts.max()), most_keys)
        bundles = min(len(layout.key_counts), most_keys // key_count)

        stored = self._filled(2, bundles * key_count, sizes.key_heads, sizes.head_dim)
        slots = torch.arange(bundles * key_count, device=self._device).view(bundles, key_count)
        query = self._filled(bundles, layout.width, sizes.heads, sizes.head_dim).transpose(1, 2)
        mask = self._filled(bundles, 1, layout.width, key_count)
        module = SimpleNamespace(
            num_key_value_groups=sizes.heads // sizes.key_heads, is_causal=True
        )
        attend = AttentionInterface()["sdpa"]

        gather = Gatherer().gather

        def work() -> None:
            attend(module, query, gather(stored[0], slots), gather(stored[1], slots), mask)

        return usual_seconds(work, self._device) * layout.padded_keys / (bundles * key_count)

    def choosing(self, rows: int) -> float:
        """Finding the likeliest token of each row."""
        vocabulary = self._sizes.vocabulary
        logits = self._filled(max(1, min(rows, _MOST_LOGITS // vocabulary)), vocabulary)
        seconds = usual_seconds(lambda: logits.to(torch.float32, copy=True).max(-1), self._device)
        return seconds * rows / len(logits)

    def _filled(self, *shape: int) -> Tensor:
        return torch.full(shape, 0.01, dtype=self._dtype, device=self._device)
