"""The decoding loop that checks a tree of candidates in each pass.

The model chooses every token as it would alone, from its own logits. The tree only saves the
passes that would have computed them, so greedy text and the distribution of samples are unchanged.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from layerfeed.models.speculation.costs import PassCosts
from layerfeed.models.speculation.drafters import Drafter
from layerfeed.models.speculation.tree import Node, TreeCache

_WIDTH, _MOST_DEPTH, _LEAST_ODDS = 32, 64, 2e-4
_PASSED_ON = 0.8  # Of a node's odds, about this much goes to children that make the cut.
_MOST_LOGITS = 1 << 26
_TRIAL_PASSES, _LEAST_GAIN, _LONGEST_REST = 4, 1.03, 128


class IgnoresTreesError(Exception):
    """The model did not obey the mask or the positions. No token has been given out."""


@dataclass
class DraftBackoff:
    """What outlasts a call: the time of a drafting step, and the rests of a poor draft."""

    on_rest: Callable[[], None] | None
    step_seconds: float = 0
    is_checked: bool = False
    resting: int = 0
    _next_rest: int = 8
    _trial: list[tuple[int, float]] = field(default_factory=list)

    def time_step(self, seconds: float) -> None:
        self.step_seconds = 0.7 * (self.step_seconds or seconds) + 0.3 * seconds

    def judge(self, tokens: int, seconds: float, plain_seconds: float) -> None:
        self._trial.append((tokens, seconds))
        if self.on_rest is None or len(self._trial) < _TRIAL_PASSES:
            return
        all_tokens, all_seconds = map(sum, zip(*self._trial, strict=True))
        del self._trial[: -2 * _TRIAL_PASSES]
        if all_tokens * plain_seconds < _LEAST_GAIN * all_seconds:
            self.resting, self._trial = self._next_rest, []
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
            self.on_rest()


@dataclass
class Rules:
    """What `generate` has prepared."""

    process: Any
    should_stop: Any
    config: Any
    streamer: Any


class TreeDecoder:
    def __init__(
        self, context: TreeCache, drafter: Drafter, costs: PassCosts, pace: DraftBackoff
    ) -> None:
        self._context, self._drafter, self._costs, self._pace = context, drafter, costs, pace
        self._most_nodes = 256
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []

    def decode(self, sequence: torch.Tensor, rules: Rules) -> torch.Tensor:
        ids, pace, is_over = sequence[0].tolist(), self._pace, False
        self._context.catch_up(ids)
        while not is_over:
            began, extra, rests = time.perf_counter(), self._context.pending(ids), pace.resting > 0
            pace.resting -= rests
            depth = min(rules.config.max_length - len(ids) - 1, self._context.depth_left(ids))
            nodes = self._grow(ids, 0 if rests else min(depth, _MOST_DEPTH), extra)
            with self._costs.timing(extra + len(nodes)):
                logits = self._check(ids, nodes)
            seconds = time.perf_counter() - began
            rows = {node: row for row, node in enumerate(nodes)}
            path, start, node = [], len(ids), nodes[0]
            while node in rows and not is_over:
                path.append(node)
                sequence, is_over = self._choose(sequence, logits[rows[node]], rules)
                ids.append(token := int(sequence[0, -1]))
                node = node.children.get(token) or Node(token)
            self._context.keep(path)
            self._drafter.learn(path, ids[start:])
            if not (rests or extra or is_over):
                pace.judge(len(path), seconds, self._costs.seconds(1))
        return sequence

    def _grow(self, ids: list[int], most_depth: int, extra: int) -> list[Node]:
        """Expand the likeliest nodes for as long as that raises the expected tokens a second."""
        began, pace = time.perf_counter(), self._pace
        nodes, size = [Node(ids[-1])], 1
        expanded: set[Node] = set()
        batch = nodes[:] if most_depth > 0 else []
        while batch:
            step_began = time.perf_counter()
            for node, children in zip(batch, self._drafter.propose(ids, batch), strict=True):
                nodes += [node.add(*each) for each in children if node.odds * each[1] > _LEAST_ODDS]
            if expanded:  # The first step also takes in the new context.
                pace.time_step((time.perf_counter() - step_began) / _relative_cost(len(batch)))
            expanded.update(batch)
            # A child's odds are below its parent's, so the first so many always form a tree.
            nodes.sort(key=lambda node: -node.odds)
            del nodes[self._most_nodes :]
            odds = [node.odds for node in nodes]
            size, rate = self._costs.best_size(odds, time.perf_counter() - began, extra)
            cut = odds[size] if size < len(odds) else 0
            fresh = (n for n in nodes[:size] if n not in expanded and n.depth < most_depth)
            worth = rate * pace.step_seconds * (_relative_cost(2) - _relative_cost(1))
            batch = [node for node in fresh if node.odds * _PASSED_ON - cut > worth][:_WIDTH]
            gain = sum(node.odds * _PASSED_ON - cut for node in batch)
            if gain < rate * pace.step_seconds * _relative_cost(len(batch)):
                break
        return nodes[:size]

    def _check(self, ids: list[int], nodes: list[Node]) -> torch.Tensor:
        """The first time, the root is run again behind the tree, and must give the same logits."""
        logits = self._context.run(ids, nodes if self._pace.is_checked else [*nodes, Node(ids[-1])])
        self._most_nodes = _MOST_LOGITS // logits.shape[1]
        if not self._pace.is_checked:
            first, again = logits[[0, -1]].float().nan_to_num(0, 0, 0)
            tolerance = (1e-3 if logits.dtype.itemsize > 2 else 5e-2) * first.abs().max()
            if (first - again).abs().max() > tolerance:
                raise IgnoresTreesError
            self._pace.is_checked = True
        return logits

    def _choose(
        self, sequence: torch.Tensor, logits: torch.Tensor, rules: Rules
    ) -> tuple[torch.Tensor, bool]:
        config = rules.config
        logits = logits[None].to(copy=True, dtype=torch.float32, device=sequence.device)
        scores = rules.process(sequence, logits)
        self.scores += [scores] if config.return_dict_in_generate and config.output_scores else []
        self.logits += [logits] if config.return_dict_in_generate and config.output_logits else []
        token = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        sequence = torch.cat([sequence, token[:, None]], -1)
        if rules.streamer is not None:
            rules.streamer.put(token.cpu())
        return sequence, bool(rules.should_stop(sequence, tuple(self.scores) or None).all())


def _relative_cost(nodes: int) -> float:
    return 1 + nodes / 16
