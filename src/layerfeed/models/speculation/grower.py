"""Growing the tree of guesses for each pass, as large as pays."""

import time
from contextlib import AbstractContextManager

from layerfeed.models.speculation.backoff import DraftBackoff
from layerfeed.models.speculation.chain_limit import ChainLimit
from layerfeed.models.speculation.drafters import Drafter
from layerfeed.models.speculation.timer import PassTimer
from layerfeed.models.speculation.tree import Node

_MOST_EXPANDED_AT_ONCE = 32
_MOST_DEPTH = 64
_LEAST_PROBABILITY = 2e-4
_PASSED_ON = 0.8  # Of a node's probability, about this much goes to children that make the cut.


class TreeGrower:
    """Guesses for one sequence. For each pass, `grow` a tree, check it in `timing`, and `learn`.

    With a `chain_limit`, every tree has one branch, and its nodes come in the order of the text.
    """

    def __init__(
        self,
        drafter: Drafter,
        timer: PassTimer,
        backoff: DraftBackoff,
        most_nodes: int,
        chain_limit: ChainLimit | None = None,
    ) -> None:
        self._chain_limit = chain_limit
        self._drafter = drafter
        self._timer = timer
        self._backoff = backoff
        self._most_nodes = most_nodes
        self._began: float | None = None  # Of a pass that can tell whether drafting pays.

    def grow(self, ids: list[int], most_depth: int, pending: int) -> list[Node]:
        """A tree whose root is the last of `ids`. A node comes after its parent.

        The pass also takes in the `pending` tokens before the root.
        """
        if self._chain_limit:
            most_depth = min(most_depth, self._chain_limit.most_guesses(len(ids), pending))
        is_skipped = self._backoff.skips_this_pass()
        self._began = None if is_skipped or pending else time.perf_counter()
        return self._grow(ids, 0 if is_skipped else min(most_depth, _MOST_DEPTH), pending)

    def timing(self, tokens: int) -> AbstractContextManager[None]:
        return self._timer.timing(tokens)

    def learn(self, path: list[Node], tokens: list[int], *, is_last: bool) -> None:
        """Note the token that the model chose after each node of the path."""
        self._drafter.learn(path, tokens)
        if self._began is not None and not is_last:
            seconds = time.perf_counter() - self._began
            self._backoff.judge(len(path), seconds, self._timer.costs.seconds(1))

    def restart(self, ids: list[int]) -> None:
        """Turn to a later sequence, or back to this one after a pass that failed.

        The draft keeps its cache of the tokens that both share. Recurrent layers keep theirs only
        if the new sequence goes on from all of the old one.
        """
        self._drafter.restart(ids)
        self._began = None

    def _grow(self, ids: list[int], most_depth: int, pending: int) -> list[Node]:
        """Expand the likeliest nodes for as long as that raises the expected tokens a second."""
        began = time.perf_counter()
        nodes = [Node(ids[-1])]
        size = 1
        expanded: set[Node] = set()
        parents = nodes[:] if most_depth > 0 else []
        while parents:
            # The first step also takes in the new context, so its time says little.
            nodes += self._expand(ids, parents, is_timed=bool(expanded))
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

    def _expand(self, ids: list[int], parents: list[Node], *, is_timed: bool) -> list[Node]:
        began = time.perf_counter()
        children = []
        proposals = self._drafter.propose(ids, parents)
        for parent, guesses in zip(parents, proposals, strict=True):
            for token, probability in guesses[:1] if self._chain_limit else guesses:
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


def _relative_cost(nodes: int) -> float:
    """The time of a step of the draft on so many nodes, in units of its fixed cost."""
    return 1 + nodes / 16
