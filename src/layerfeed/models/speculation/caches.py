"""Running a model on guesses, and keeping in its cache only those that were right."""

import copy
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from layerfeed.common.nested import leaves
from layerfeed.models import compat, traits
from layerfeed.models.speculation.tree import Node

# Longer runs of context go through the model first, without a mask of tokens by tokens.
_MOST_MASKED = 1024


class GuessCache(ABC):
    """A model with the cache of one sequence, followed by the nodes that it has run.

    The methods take the whole sequence as `ids`, whose last token is the root.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache) -> None:
        self.cache = cache
        self.length = int(cache.get_seq_length())  # Without the nodes.
        self._model = model
        self._most_length = traits.context_length(model) or sys.maxsize
        self._takes_logits_to_keep = traits.takes(model, "logits_to_keep")

    def depth_left(self, ids: list[int]) -> int:
        """How many more tokens fit into the model's context."""
        return self._most_length - len(ids)

    def pending(self, ids: list[int]) -> int:
        """The tokens before the root that the next run must take along."""
        return max(0, len(ids) - 1 - self.length)

    @abstractmethod
    def catch_up(self, ids: list[int]) -> None:
        """Run the pending tokens by themselves, if they are too many to take along."""

    @abstractmethod
    def run(self, ids: list[int], nodes: list[Node]) -> torch.Tensor:
        """The logits after each node. Its ancestors come before it, in this run or earlier."""

    @abstractmethod
    def keep(self, path: list[Node]) -> None:
        """Add these nodes to the sequence, from the root down, and forget the others."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Forget all guesses, and at least the sequence beyond this length, even after an error."""

    @torch.no_grad()
    def _forward(self, tokens: list[int], kept: int, **inputs: Any) -> torch.Tensor:
        """The logits of the last `kept` tokens."""
        inputs[compat.cache_argument()] = self.cache
        if self._takes_logits_to_keep:
            inputs["logits_to_keep"] = kept
        ids = torch.tensor([tokens], device=self._model.device)
        logits: torch.Tensor = self._model(input_ids=ids, use_cache=True, **inputs).logits
        return logits[0, -kept:]


class TreeCache(GuessCache):
    """Runs a whole tree in one call, under an attention mask.

    No layer of the cache may slide, since it would drop tokens of the sequence to make room for
    guesses.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        super().__init__(model, DynamicCache() if cache is None else cache)
        self._slots: dict[Node, int] = {}
        self._window = traits.sliding_window(model)
        config = model.config.get_text_config(decoder=True)
        self._has_full_layers = "full_attention" in (traits.setting(config, "layer_types") or ())

    def catch_up(self, ids: list[int]) -> None:
        if self.pending(ids) > _MOST_MASKED:
            self._forward(ids[self.length : -1], 1)
            self.length = len(ids) - 1

    def run(self, ids: list[int], nodes: list[Node]) -> torch.Tensor:
        root = len(ids) - 1
        pending = ids[self.length : root]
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
        logits = self._forward(tokens, len(nodes), attention_mask=mask, position_ids=position_ids)
        self.length = root
        return logits

    def keep(self, path: list[Node]) -> None:
        start = self.length
        kept = [start + self._slots[node] for node in path if node in self._slots]
        end = start + len(kept)

        def close_the_gaps(states: torch.Tensor) -> torch.Tensor:
            states[..., start:end, :] = states[..., kept, :]
            return states[..., :end, :]

        self.length = end
        self._slots = {}
        compat.edit_states(self.cache, close_the_gaps)

    def rewind(self, length: int) -> None:
        self.length = min(self.length, length)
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


class ChainCache(GuessCache):
    """Runs a tree of one branch as plain text, and has transformers record how to undo that.

    A recurrent state cannot go back beyond the latest guesses. So `rewind` may have to return to
    the start, and a copy of the cache is kept for that.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        super().__init__(model, DynamicCache(config=model.config) if cache is None else cache)
        self._start = self.length, _copied(self.cache.layers)
        self._takes_positions = traits.takes(model, "position_ids")
        self._nodes: list[Node] = []
        self._is_torn = False  # Some layers have taken a call's tokens, and others have not.

    def catch_up(self, ids: list[int]) -> None:
        """A chain has no mask, so it can take any number of tokens along."""

    def run(self, ids: list[int], nodes: list[Node]) -> torch.Tensor:
        root = len(ids) - 1
        tokens = ids[self.length : root] + [node.token for node in nodes]
        guesses = sum(node.depth > 0 for node in nodes)
        self._is_torn = True
        if guesses and not self._is_recording:
            compat.record_past(self.cache, guesses)
        self._nodes += nodes

        inputs = {}
        if self._takes_positions:
            end = root + len(self._nodes)
            positions = torch.arange(end - len(tokens), end, device=self._model.device)
            inputs["position_ids"] = positions[None]
        logits = self._forward(tokens, len(nodes), **inputs)
        self.length = root
        self._is_torn = False
        return logits

    def keep(self, path: list[Node]) -> None:
        kept = min(len(path), len(self._nodes))
        if self._is_recording:
            self._is_torn = True
            compat.roll_back(self.cache, len(self._nodes) - kept)
            self._is_torn = False
        self.length += kept
        self._nodes = []

    def rewind(self, length: int) -> None:
        root = self._nodes[:1]  # It was not recorded.
        if not self._is_torn and self.length + len(root) <= length:
            self.keep(root)
            return
        self.length, layers = self._start
        self.cache.layers = _copied(layers)
        self._nodes = []
        self._is_torn = False

    @property
    def _is_recording(self) -> bool:
        return len(self._nodes) > 1


def _copied(layers: list[Any]) -> list[Any]:
    """`deepcopy` alone refuses the tensors of a cache that was filled with autograd on."""
    tensors = leaves([vars(layer) for layer in layers], torch.Tensor)
    return copy.deepcopy(layers, {id(tensor): tensor.detach().clone() for tensor in tensors})
