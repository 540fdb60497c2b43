"""The decoding loop that checks a tree of guesses in each pass.

The model chooses every token as it would alone, from its own logits. The tree only saves the
passes that would have computed them, so greedy text and the distribution of samples are unchanged.
"""

import time

import torch

from layerfeed.models.compat import Decoding
from layerfeed.models.speculation.backoff import DraftBackoff
from layerfeed.models.speculation.drafters import Drafter
from layerfeed.models.speculation.timer import PassTimer
from layerfeed.models.speculation.tree import Node, TreeCache

_MOST_EXPANDED_AT_ONCE = 32
_MOST_DEPTH = 64
_LEAST_PROBABILITY = 2e-4
_PASSED_ON = 0.8  # Of a node's probability, about this much goes to children that make the cut.
_MOST_LOGITS = 1 << 26


class IgnoresTreesError(Exception):
    """The model did not obey the mask or the positions. No token has been given out."""


class TreeDecoder:
    """Decodes one sequence. Unless `is_verified`, its first pass also tests the model."""

    def __init__(
        self,
        decoding: Decoding,
        cache: TreeCache,
        drafter: Drafter,
        timer: PassTimer,
        backoff: DraftBackoff,
        *,
        is_verified: bool,
    ) -> None:
        self.is_verified = is_verified
        self.sequence = decoding.ids
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        self._decoding = decoding
        self._cache = cache
        self._drafter = drafter
        self._timer = timer
        self._backoff = backoff
        self._ids: list[int] = decoding.ids[0].tolist()
        self._most_nodes = 256
        self._is_over = False

    def decode(self) -> None:
        """Extend `sequence` until a stopping criterion is met."""
        self._cache.catch_up(self._ids)
        while not self._is_over:
            self._step()

    def _step(self) -> None:
        """Grow a tree, check it in one pass, and keep the branch that the model follows."""
        ids = self._ids
        began = time.perf_counter()
        pending = self._cache.pending(ids)
        is_skipped = self._backoff.skips_this_pass()
        tokens_left = self._decoding.config.max_length - len(ids) - 1
        depth = 0 if is_skipped else min(tokens_left, self._cache.depth_left(ids), _MOST_DEPTH)
        nodes = self._grow(depth, pending)
        with self._timer.timing(pending + len(nodes)):
            logits = self._check(nodes)
        seconds = time.perf_counter() - began

        path = self._follow(nodes, logits)
        self._cache.keep(path)
        self._drafter.learn(path, ids[-len(path) :])
        if not (is_skipped or pending or self._is_over):
            self._backoff.judge(len(path), seconds, self._timer.costs.seconds(1))

    def _grow(self, most_depth: int, pending: int) -> list[Node]:
        """Expand the likeliest nodes for as long as that raises the expected tokens a second."""
        began = time.perf_counter()
        nodes = [Node(self._ids[-1])]
        size = 1
        expanded: set[Node] = set()
        parents = nodes[:] if most_depth > 0 else []
        while parents:
            # The first step also takes in the new context, so its time says little.
            nodes += self._expand(parents, is_timed=bool(expanded))
            expanded.update(parents)
            # A child is less likely than its parent, so the first so many always form a tree.
            nodes.sort(key=lambda node: -node.probability)
            del nodes[self._most_nodes :]
            probabilities = [node.probability for node in nodes]
            drafting = time.perf_counter() - began
            size, rate = self._timer.costs.best_size(probabilities, drafting, pending)
            leaves = [n for n in nodes[:size] if n not in expanded and n.depth < most_depth]
            cut = probabilities[size] if size < len(nodes) else 0
            parents = self._worth_expanding(leaves, cut, rate)
        return nodes[:size]

    def _expand(self, parents: list[Node], *, is_timed: bool) -> list[Node]:
        began = time.perf_counter()
        children = []
        proposals = self._drafter.propose(self._ids, parents)
        for parent, guesses in zip(parents, proposals, strict=True):
            for token, probability in guesses:
                if parent.probability * probability > _LEAST_PROBABILITY:
                    children.append(parent.add(token, probability))
        if is_timed:
            self._backoff.time_step((time.perf_counter() - began) / _relative_cost(len(parents)))
        return children

    def _worth_expanding(self, leaves: list[Node], cut: float, rate: float) -> list[Node]:
        """The leaves whose children should gain more tokens than the time to draft them loses.

        Children displace nodes whose probability is `cut`. `rate` is in tokens a second.
        """

        def gain(node: Node) -> float:
            return node.probability * _PASSED_ON - cut

        tokens_lost_in_a_step = rate * self._backoff.step_seconds
        lost_for_one_more = tokens_lost_in_a_step * (_relative_cost(2) - _relative_cost(1))
        chosen = [node for node in leaves if gain(node) > lost_for_one_more]
        del chosen[_MOST_EXPANDED_AT_ONCE:]
        if sum(map(gain, chosen)) < tokens_lost_in_a_step * _relative_cost(len(chosen)):
            return []
        return chosen

    def _check(self, nodes: list[Node]) -> torch.Tensor:
        """Run the model on the tree, and return the logits after each node.

        To verify a model, the root is run again behind the tree, and must give the same logits.
        """
        probe = [] if self.is_verified else [Node(self._ids[-1])]
        logits = self._cache.run(self._ids, nodes + probe)
        self._most_nodes = _MOST_LOGITS // logits.shape[1]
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


def _relative_cost(nodes: int) -> float:
    """The time of a step of the draft on so many nodes, in units of its fixed cost."""
    return 1 + nodes / 16
