"""Cost models under which a draft behaves the same on every machine.

Use them as `stream(folder, draft=..., draft_policy=slow_link())`.
"""

from typing import NamedTuple

import torch

from layerfeed.models.running.feed import runtime_of
from layerfeed.models.speculation.costs import CostModel
from layerfeed.models.speculation.drafters import Calibration
from layerfeed.models.speculation.pass_bytes import PassBytes
from layerfeed.models.speculation.policy import DraftPolicy


class LinearCosts(CostModel):
    """A pass takes a fixed time, and some more for each token, whatever is measured."""

    def __init__(self, fixed, per_token, most_tokens=48):
        super().__init__(fixed, most_tokens)
        self.fixed, self.per_token = fixed, per_token

    def seconds(self, tokens):
        return self.fixed + self.per_token * tokens


class TwoBranches(Calibration):
    """Trusts a draft's two best tokens, although a random model is sure of nothing."""

    def probabilities(self, logits):
        return torch.tensor([0.8, 0.1]).expand(len(logits), 2)


def slow_link(per_token=5, **fields):
    """Passes are so slow that any likely guess is worth checking."""
    return DraftPolicy(cost_model=LinearCosts(1000, per_token), **fields)


def forced_trees():
    """Even a random model, as its own draft, gets a deep tree with branches."""
    return DraftPolicy(cost_model=LinearCosts(1e4, 1, most_tokens=8), calibration=TwoBranches)


class Pass(NamedTuple):
    tokens: int
    predicted: float
    moved: int


def timed_by_bytes(model, *, counts_experts=True):
    """Make the model's own cost model believe in a link so slow that only bytes matter.

    Returns a list that gets each pass after the first. Unless it `counts_experts`, the cost model
    takes a pass to read the same for any number of tokens.
    """
    costs, passes = speculator_of(model).costs, []
    record = costs.record
    if not counts_experts:
        costs.pass_bytes = PassBytes(costs.pass_bytes.link, costs.pass_bytes.predict(1))

    def a_second_a_byte(timing):
        predicted = costs.pass_bytes.predict(timing.tokens)
        seconds = predicted if timing.moved is None else timing.moved
        record(timing._replace(seconds=seconds, reading=seconds, computing=timing.tokens))
        if timing.moved is not None:
            passes.append(Pass(timing.tokens, predicted, timing.moved))

    costs.record = a_second_a_byte
    return passes


def speculator_of(model):
    return runtime_of(model).speculator


def notices(caplog):
    """What has been logged about going without the draft."""
    return [r.getMessage() for r in caplog.records if "without the draft" in r.getMessage()]
