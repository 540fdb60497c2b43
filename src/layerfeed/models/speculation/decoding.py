"""The decoding loop that checks a tree of guesses in each pass.

The model chooses every token as it would alone, from its own logits. The tree only saves the
passes that would have computed them, so greedy text and the distribution of samples are unchanged.
"""

import torch

from layerfeed.models.compat import Decoding
from layerfeed.models.speculation.caches import GuessCache
from layerfeed.models.speculation.grower import TreeGrower
from layerfeed.models.speculation.tree import Node


class IgnoresTreesError(Exception):
    """The model did not obey the mask or the positions. No token has been given out."""


class TreeDecoder:
    """Decodes one sequence. Unless `is_verified`, its first pass also tests the model."""

    def __init__(
        self, decoding: Decoding, cache: GuessCache, grower: TreeGrower, *, is_verified: bool
    ) -> None:
        self.is_verified = is_verified
        self.sequence = decoding.ids
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        self._decoding = decoding
        self._cache = cache
        self._grower = grower
        self._ids: list[int] = decoding.ids[0].tolist()
        self._is_over = False

    def decode(self) -> None:
        """Extend `sequence` until a stopping criterion is met."""
        self._cache.catch_up(self._ids)
        while not self._is_over:
            self._step()

    def _step(self) -> None:
        """Grow a tree, check it in one pass, and keep the branch that the model follows."""
        ids = self._ids
        pending = self._cache.pending(ids)
        tokens_left = self._decoding.config.max_length - len(ids) - 1
        nodes = self._grower.grow(ids, min(tokens_left, self._cache.depth_left(ids)), pending)
        with self._grower.timing(pending + len(nodes)):
            logits = self._check(nodes)
        path = self._follow(nodes, logits)
        self._cache.keep(path)
        self._grower.learn(path, ids[-len(path) :], is_last=self._is_over)

    def _check(self, nodes: list[Node]) -> torch.Tensor:
        """Run the model on the tree, and return the logits after each node.

        To verify a model, the root is run again behind the tree, and must give the same logits.
        """
        probe = [] if self.is_verified else [Node(self._ids[-1])]
        logits = self._cache.run(self._ids, nodes + probe)
        if probe:
            first, again = logits[[0, -1]].float().nan_to_num(0, 0, 0)
            tolerance = 1e-3 if logits.dtype.itemsize > 2 else 5e-2
            if (first - again).abs().max() > tolerance * first.abs().max():
                raise IgnoresTreesError
            self.is_verified = True
        return logits

    def _follow(self, nodes: list[Node], logits: torch.Tensor) -> list[Node]:
        """Choose tokens until one is not in the tree. Returns the nodes whose logits were used."""
        rows = {node: row for row, node in enumerate(nodes)}
        path = []
        node: Node | None = nodes[0]
        while node in rows and not self._is_over:
            path.append(node)
            token = self._choose(logits[rows[node]])
            node = node.children.get(token)
        return path

    def _choose(self, logits: torch.Tensor) -> int:
        """Add one token to the sequence, by all the rules of `generate`."""
        decoding = self._decoding
        config = decoding.config
        logits = logits[None].to(copy=True, dtype=torch.float32, device=self.sequence.device)
        scores = decoding.processors(self.sequence, logits)
        if config.return_dict_in_generate and config.output_scores:
            self.scores.append(scores)
        if config.return_dict_in_generate and config.output_logits:
            self.logits.append(logits)
        token = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        self.sequence = torch.cat([self.sequence, token[:, None]], -1)
        if decoding.streamer is not None:
            decoding.streamer.put(token.cpu())
        stops = decoding.stopping_criteria(self.sequence, tuple(self.scores) or None)
        self._is_over = bool(stops.all())
        self._ids.append(int(token))
        return self._ids[-1]
