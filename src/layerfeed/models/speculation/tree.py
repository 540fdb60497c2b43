"""A tree of guessed tokens, and running a model on all of it in one call."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from layerfeed.models import compat, traits

# Longer runs of context go through the model first, without a mask of tokens by tokens.
_MOST_MASKED = 1024


@dataclass(eq=False)
class Node:
    """A guess, and the probability that the text passes through it. The root is the last token."""

    token: int
    parent: "Node | None" = None
    probability: float = 1.0
    depth: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)

    def add(self, token: int, probability: float) -> "Node":
        """Make a child. Its `probability` is given as that after this node."""
        child = Node(token, self, self.probability * probability, self.depth + 1)
        self.children[token] = child
        return child

    def lineage(self) -> list["Node"]:
        """Itself, and then its ancestors."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes


class TreeCache:
    """A model with the cache of one sequence, followed by the nodes that it has run.

    The methods take the whole sequence as `ids`, whose last token is the root. No layer of the
    cache may slide, since it would drop tokens of the sequence to make room for guesses.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        self.cache = DynamicCache() if cache is None else cache
        self._model = model
        self._length = int(self.cache.get_seq_length())  # Without the nodes.
        self._slots: dict[Node, int] = {}
        self._most_length = traits.context_length(model) or sys.maxsize
        self._takes_logits_to_keep = traits.takes(model, "logits_to_keep")
        self._window = traits.sliding_window(model)
        config = model.config.get_text_config(decoder=True)
        self._has_full_layers = "full_attention" in (traits.setting(config, "layer_types") or ())

    def depth_left(self, ids: list[int]) -> int:
        """How many more tokens fit into the model's context."""
        return self._most_length - len(ids)

    def pending(self, ids: list[int]) -> int:
        """The tokens before the root that the next run must take along."""
        return max(0, len(ids) - 1 - self._length)

    def catch_up(self, ids: list[int]) -> None:
        """Run the pending tokens by themselves, if they are many."""
        if self.pending(ids) > _MOST_MASKED:
            self._forward(ids[self._length : -1], 1)
            self._length = len(ids) - 1

    def run(self, ids: list[int], nodes: list[Node]) -> torch.Tensor:
        """The logits after each node. Its ancestors come before it, in this run or earlier."""
        root = len(ids) - 1
        pending = ids[self._length : root]
        self._length = root
        for node in nodes:
            self._slots[node] = len(self._slots)
        tokens = pending + [node.token for node in nodes]
        key_positions = torch.tensor([*range(root), *(root + node.depth for node in self._slots)])
        positions = key_positions[-len(tokens) :]

        # A token sees the sequence up to itself, and a node also sees its ancestors.
        visible = torch.arange(len(key_positions)) <= positions.clamp(max=root - 1)[:, None]
        rows, columns = [], []
        for row, node in enumerate(nodes, len(pending)):
            for ancestor in node.lineage():
                rows.append(row)
                columns.append(root + self._slots[ancestor])
        visible[rows, columns] = True

        mask = self._masks(visible, positions[:, None] - key_positions)
        position_ids = positions[None].to(self._model.device)
        return self._forward(tokens, len(nodes), attention_mask=mask, position_ids=position_ids)

    def keep(self, path: list[Node]) -> None:
        """Add these nodes to the sequence, from the root down, and forget the others."""
        start = self._length
        kept = [start + self._slots[node] for node in path if node in self._slots]
        end = start + len(kept)

        def close_the_gaps(states: torch.Tensor) -> torch.Tensor:
            states[..., start:end, :] = states[..., kept, :]
            return states[..., :end, :]

        self._length = end
        self._slots = {}
        compat.edit_states(self.cache, close_the_gaps)

    def rewind(self, length: int) -> None:
        """Forget all nodes, and the sequence beyond this length."""
        self._length = length
        self.keep([])

    def _masks(
        self, visible: torch.Tensor, distance: torch.Tensor
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        if not self._window:
            return self._additive(visible)
        sliding = self._additive(visible & (distance < self._window))
        if not self._has_full_layers:
            return sliding
        return {"full_attention": self._additive(visible), "sliding_attention": sliding}

    def _additive(self, visible: torch.Tensor) -> torch.Tensor:
        dtype = self._model.dtype
        mask = torch.zeros(visible.shape, dtype=dtype)
        mask.masked_fill_(~visible, torch.finfo(dtype).min)
        return mask[None, None].to(self._model.device)

    def _forward(self, tokens: list[int], kept: int, **inputs: Any) -> torch.Tensor:
        """The logits of the last `kept` tokens."""
        inputs[compat.cache_argument()] = self.cache
        if self._takes_logits_to_keep:
            inputs["logits_to_keep"] = kept
        ids = torch.tensor([tokens], device=self._model.device)
        logits: torch.Tensor = self._model(input_ids=ids, use_cache=True, **inputs).logits
        return logits[0, -kept:]
