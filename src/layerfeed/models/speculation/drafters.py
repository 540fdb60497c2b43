"""What proposes candidates, and learns from the model's choices how often it is right."""

from collections import Counter, defaultdict
from typing import Any, Protocol

import torch

from layerfeed.models.speculation.tree import Node, TreeCache

_TEMPERATURES = torch.tensor([0.25, 0.35, 0.5, 0.7, 1.0, 1.4])
_TRUSTS = torch.tensor([0.02, 0.1, 0.3, 0.5, 0.7, 0.85, 0.93, 0.98])
_CONSIDERED, _PROPOSED, _ODDS_OF_ANY, _MEMORY = 64, 24, 1 / 200, 0.995
# For a match of so many tokens, a first guess at the odds that the text goes on as it did before.
_MATCHES = {8: 0.9, 5: 0.75, 3: 0.55, 2: 0.35, 1: 0.15}


class Drafter(Protocol):
    def propose(self, ids: list[int], nodes: list[Node]) -> list[list[tuple[int, float]]]:
        """For each node, some next tokens with their odds, the best first."""

    def learn(self, path: list[Node], tokens: list[int]) -> None:
        """After each node of the path, the model chose that token."""


class Calibration:
    """The temperature and the trust that best turn a draft's logits into the model's choices."""

    def __init__(self, *, sampling: bool) -> None:
        expected = 1.0 if sampling else 0.6
        self._fit = -(_TEMPERATURES[:, None] / expected).log().abs() - 4 * (_TRUSTS - 0.93).abs()

    def odds(self, logits: torch.Tensor) -> torch.Tensor:
        temperature, trust = divmod(int(self._fit.argmax()), len(_TRUSTS))
        return (logits / _TEMPERATURES[temperature]).softmax(-1) * _TRUSTS[trust]

    def learn(self, logits: torch.Tensor, is_chosen: torch.Tensor) -> None:
        odds = ((logits / _TEMPERATURES[:, None]).softmax(-1) * is_chosen).sum(-1, keepdim=True)
        self._fit = self._fit * _MEMORY + (odds * _TRUSTS + _ODDS_OF_ANY * (1 - _TRUSTS)).log()


class ModelDrafter:
    def __init__(self, draft: Any, calibration: Calibration, vocabulary: int) -> None:
        self._context, self._calibration = TreeCache(draft), calibration
        self._known = len(draft.get_input_embeddings().weight)
        # Models of one family often pad their vocabularies to different sizes.
        self._vocabulary = min(vocabulary, self._known)

    def propose(self, ids: list[int], nodes: list[Node]) -> list[list[tuple[int, float]]]:
        too_long = self._context.depth_left(ids) < max(node.depth for node in nodes)
        if too_long or ids[-1] >= self._known:
            return [[] for _ in nodes]
        if self._context.pending(ids):
            ids = [min(token, self._known - 1) for token in ids]
        self._context.catch_up(ids)
        logits = self._context.run(ids, nodes)[:, : self._vocabulary]
        best, tokens = (each.cpu() for each in logits.topk(min(_CONSIDERED, logits.shape[1])))
        best = best.float().nan_to_num(-1e4, 1e4, -1e4)
        for node, *note in zip(nodes, best, tokens, strict=True):
            node.note = note
        odds = self._calibration.odds(best)[:, :_PROPOSED].tolist()
        return [list(zip(*each, strict=False)) for each in zip(tokens.tolist(), odds, strict=True)]

    def learn(self, path: list[Node], tokens: list[int]) -> None:
        self._context.keep(path)
        for node, token in zip(path, tokens, strict=True):
            if node.note:
                self._calibration.learn(node.note[0], node.note[1] == token)


class LookupDrafter:
    """Proposes what followed the same few tokens earlier in the text."""

    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._indexed = 1
        self._records = {length: [4 * odds, 4.0] for length, odds in _MATCHES.items()}

    def propose(self, ids: list[int], nodes: list[Node]) -> list[list[tuple[int, float]]]:
        for end in range(self._indexed, len(ids)):
            for length in _MATCHES:
                if length <= end:
                    self._followers[tuple(ids[end - length : end])][ids[end]] += 1
        self._indexed = len(ids)
        return [self._after(ids, node) for node in nodes]

    def learn(self, path: list[Node], tokens: list[int]) -> None:
        for node, token in zip(path, tokens, strict=True):
            if node.note:
                length, followers = node.note
                self._records[length][0] += token in followers
                self._records[length][1] += 1

    def _after(self, ids: list[int], node: Node) -> list[tuple[int, float]]:
        text = ids[-max(_MATCHES) - 1 : -1] + [each.token for each in node.lineage()[::-1]]
        for length, (hits, trials) in self._records.items():
            if length <= len(text) and (followers := self._followers.get(tuple(text[-length:]))):
                node.note = length, set(followers)
                share = min(hits / trials, 0.99) / followers.total()
                return [(token, share * count) for token, count in followers.most_common(_PROPOSED)]
        return []
