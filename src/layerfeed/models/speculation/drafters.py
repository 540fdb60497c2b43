"""What proposes guesses, and learns from the model's choices how often it is right."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Protocol

import torch
from transformers import PreTrainedModel

from layerfeed.models.speculation.caches import GuessCache
from layerfeed.models.speculation.tree import Node

Guesses = list[tuple[int, float]]

_TEMPERATURES = torch.tensor([0.25, 0.35, 0.5, 0.7, 1.0, 1.4])
_TRUSTS = torch.tensor([0.02, 0.1, 0.3, 0.5, 0.7, 0.85, 0.93, 0.98])
_CONSIDERED = 64
_PROPOSED = 24
_PROBABILITY_OF_ANY = 1 / 200
_MEMORY = 0.995
# For a match of so many tokens, a first guess at how likely the text is to go on as it did before.
_MATCHES = {8: 0.9, 5: 0.75, 3: 0.55, 2: 0.35, 1: 0.15}


class Drafter(Protocol):
    def propose(self, ids: list[int], nodes: list[Node]) -> list[Guesses]:
        """For each node, some next tokens with their probabilities, the best first."""

    def learn(self, path: list[Node], tokens: list[int]) -> None:
        """Note the token that the model chose after each node of the path."""

    def restart(self, ids: list[int]) -> None:
        """Turn to another sequence, and forget what does not hold for it."""


class Calibration:
    """Turns a draft's logits into the probabilities that the model chooses each token.

    It keeps the log-likelihood of the model's past choices for each pair of a temperature and a
    trust, which is the share of probability that the draft's best tokens get. The best pair counts.
    """

    def __init__(self, *, sampling: bool) -> None:
        usual_temperature = 1.0 if sampling else 0.6
        from_usual_temperature = (_TEMPERATURES[:, None] / usual_temperature).log().abs()
        from_usual_trust = (_TRUSTS - 0.93).abs()
        self._likelihood = -from_usual_temperature - 4 * from_usual_trust

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        temperature, trust = divmod(int(self._likelihood.argmax()), len(_TRUSTS))
        return (logits / _TEMPERATURES[temperature]).softmax(-1) * _TRUSTS[trust]

    def learn(self, logits: torch.Tensor, is_chosen: torch.Tensor) -> None:
        by_temperature = (logits / _TEMPERATURES[:, None]).softmax(-1)
        of_choice = (by_temperature * is_chosen).sum(-1, keepdim=True)
        predicted = of_choice * _TRUSTS + _PROBABILITY_OF_ANY * (1 - _TRUSTS)
        self._likelihood = self._likelihood * _MEMORY + predicted.log()


class ModelDrafter:
    """Proposes the best tokens of a small model."""

    def __init__(
        self, draft: PreTrainedModel, cache: GuessCache, calibration: Calibration, vocabulary: int
    ) -> None:
        self._cache = cache
        self._ids: list[int] = []  # The cache holds the first of these.
        self._calibration = calibration
        self._own_vocabulary = vocabulary_size(draft)
        # Models of one family often pad their vocabularies to different sizes.
        self._shared_vocabulary = min(vocabulary, self._own_vocabulary)
        self._considered: dict[Node, tuple[torch.Tensor, torch.Tensor]] = {}

    def propose(self, ids: list[int], nodes: list[Node]) -> list[Guesses]:
        is_too_long = self._cache.depth_left(ids) < max(node.depth for node in nodes)
        if is_too_long or ids[-1] >= self._own_vocabulary:
            return [[] for _ in nodes]
        if not self._considered:
            self._ids = ids[:]
        if self._cache.pending(ids):
            ids = [min(token, self._own_vocabulary - 1) for token in ids]
        self._cache.catch_up(ids)
        all_logits = self._cache.run(ids, nodes)[:, : self._shared_vocabulary]
        best = all_logits.topk(min(_CONSIDERED, all_logits.shape[1]))
        logits = best.values.cpu().float().nan_to_num(-1e4, 1e4, -1e4)
        tokens = best.indices.cpu()
        probabilities = self._calibration.probabilities(logits)[:, :_PROPOSED].tolist()
        proposals = []
        for row, node in enumerate(nodes):
            self._considered[node] = logits[row], tokens[row]
            proposals.append(list(zip(tokens[row].tolist(), probabilities[row], strict=False)))
        return proposals

    def learn(self, path: list[Node], tokens: list[int]) -> None:
        self._cache.keep(path)
        if self._considered:
            self._ids += tokens
        for node, token in zip(path, tokens, strict=True):
            if node in self._considered:
                logits, considered = self._considered[node]
                self._calibration.learn(logits, considered == token)
        self._considered.clear()

    def restart(self, ids: list[int]) -> None:
        self._considered.clear()
        matches = map(eq, self._ids, ids[:-1])
        self._cache.rewind(sum(takewhile(bool, matches)))


@dataclass
class _Record:
    """How often the text went on as it did before, after a match of one length."""

    hits: float
    trials: float


class LookupDrafter:
    """Proposes what followed the same few tokens earlier in the text."""

    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._indexed = 1
        self._records = {length: _Record(4 * guess, 4) for length, guess in _MATCHES.items()}
        self._proposed: dict[Node, tuple[_Record, set[int]]] = {}

    def propose(self, ids: list[int], nodes: list[Node]) -> list[Guesses]:
        for end in range(self._indexed, len(ids)):
            for length in _MATCHES:
                if length <= end:
                    self._followers[tuple(ids[end - length : end])][ids[end]] += 1
        self._indexed = len(ids)
        return [self._after(ids, node) for node in nodes]

    def learn(self, path: list[Node], tokens: list[int]) -> None:
        for node, token in zip(path, tokens, strict=True):
            if node in self._proposed:
                record, followers = self._proposed[node]
                record.hits += token in followers
                record.trials += 1
        self._proposed.clear()

    def restart(self, ids: list[int]) -> None:
        self._followers.clear()
        self._indexed = 1
        self._proposed.clear()

    def _after(self, ids: list[int], node: Node) -> Guesses:
        """The followers of the longest match of the text that ends in this node."""
        before_root = ids[-max(_MATCHES) - 1 : -1]
        text = before_root + [each.token for each in reversed(node.lineage())]
        for length, record in self._records.items():
            followers = self._followers.get(tuple(text[-length:])) if length <= len(text) else None
            if followers:
                self._proposed[node] = record, set(followers)
                share = min(record.hits / record.trials, 0.99) / followers.total()
                return [(token, share * count) for token, count in followers.most_common(_PROPOSED)]
        return []


def vocabulary_size(model: PreTrainedModel) -> int:
    """The rows of the embedding, which may be more than the tokenizer has tokens."""
    return len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
