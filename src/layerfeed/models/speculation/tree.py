"""A tree of candidate tokens, and running a model on all of it in one call."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from layerfeed.models.compat import cache_argument
from layerfeed.models.traits import context_length, setting, takes

# Longer runs of context go through the model first, without a mask of tokens by tokens.
_MOST_MASKED = 1024


@dataclass(eq=False)
class Node:
    """`odds` are those that the model's text passes through it. The root is the last token."""

    token: int
    parent: "Node | None" = None
    odds: float = 1.0
    depth: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)
    note: Any = None  # The drafter's.

    def add(self, token: int, odds: float) -> "Node":
        self.children[token] = child = Node(token, self, self.odds * odds, self.depth + 1)
        return child

    def lineage(self) -> list["Node"]:
        """Itself, and then its ancestors."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes


def window_of(model: Any) -> int | None:
    """None if no layer has a sliding window."""
    config = model.config.get_text_config(decoder=True)
    kinds = setting(config, "layer_types") or ["sliding_attention"]
    return setting(config, "sliding_window") or None if "sliding_attention" in kinds else None


class TreeCache:
    """A model with the cache of one sequence. The nodes that it has run follow the sequence."""

    def __init__(self, model: Any, cache: Any = None) -> None:
        self.cache = DynamicCache() if cache is None else cache  # It must not slide.
        self._model, self._held = model, int(self.cache.get_seq_length())
        self._slots: dict[Node, int] = {}
        self._limit = context_length(model) or 1 << 60
        self._keeps, self._window = takes(model, "logits_to_keep"), window_of(model)
        self._kinds = setting(model.config.get_text_config(decoder=True), "layer_types") or ()

    def depth_left(self, ids: list[int]) -> int:
        return self._limit - len(ids)

    def pending(self, ids: list[int]) -> int:
        """The tokens before the root that the next run must take along."""
        return max(0, len(ids) - 1 - self._held)

    def catch_up(self, ids: list[int]) -> None:
        if self.pending(ids) > _MOST_MASKED:
            self._forward(ids[self._held : -1], 1)
            self._held = len(ids) - 1

    def run(self, ids: list[int], nodes: list[Node]) -> torch.Tensor:
        """The logits after each node. Its ancestors come before it, in this run or earlier."""
        before, root = ids[self._held : -1], len(ids) - 1
        self._held = root
        self._slots |= {node: slot for slot, node in enumerate(nodes, len(self._slots))}
        tokens = before + [node.token for node in nodes]
        keys = torch.tensor([*range(root), *(root + node.depth for node in self._slots)])
        queries = keys[-len(tokens) :]
        visible = torch.arange(len(keys)) <= queries.clamp(max=root - 1)[:, None]
        pairs = [
            (row, root + self._slots[ancestor])
            for row, node in enumerate(nodes, len(before))
            for ancestor in node.lineage()
        ]
        visible[tuple(torch.tensor(pairs).T)] = True
        mask = self._masks(visible, queries[:, None] - keys)
        positions = queries[None].to(self._model.device)
        return self._forward(tokens, len(nodes), attention_mask=mask, position_ids=positions)

    def keep(self, path: list[Node]) -> None:
        """These nodes, from the root down, join the sequence. The others are forgotten."""
        slots = [self._held + self._slots[node] for node in path if node in self._slots]
        start, self._held, self._slots = self._held, self._held + len(slots), {}
        self._truncate(self._held, start, slots)

    def rewind(self, length: int) -> None:
        self._held, self._slots = length, {}
        self._truncate(length, length, [])

    def _truncate(self, length: int, start: int, slots: list[int]) -> None:
        for layer in self.cache.layers:
            for name in ("keys", "values"):
                if (states := getattr(layer, name)) is not None and states.ndim > 2:
                    states[..., start:length, :] = states[..., slots, :]
                    setattr(layer, name, states[..., :length, :])

    def _masks(self, visible: torch.Tensor, distance: torch.Tensor) -> Any:
        def additive(allowed: torch.Tensor) -> torch.Tensor:
            dtype = self._model.dtype
            mask = torch.zeros(allowed.shape, dtype=dtype).masked_fill_(
                ~allowed, torch.finfo(dtype).min
            )
            return mask[None, None].to(self._model.device)

        if not self._window:
            return additive(visible)
        sliding = additive(visible & (distance < self._window))
        if "full_attention" not in self._kinds:
            return sliding
        return {"full_attention": additive(visible), "sliding_attention": sliding}

    def _forward(self, tokens: list[int], kept: int, **inputs: Any) -> torch.Tensor:
        inputs |= {cache_argument(): self.cache} | ({"logits_to_keep": kept} if self._keeps else {})
        ids = torch.tensor([tokens], device=self._model.device)
        logits: torch.Tensor = self._model(input_ids=ids, use_cache=True, **inputs).logits
        return logits[0, -kept:]
