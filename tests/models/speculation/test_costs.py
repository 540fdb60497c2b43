"""The real cost model and backoff, given the timings of known machines."""

import pytest

from layerfeed.models.speculation.backoff import DraftBackoff
from layerfeed.models.speculation.costs import SIZES, CostModel, Timing
from layerfeed.models.speculation.pass_bytes import Link, PassBytes

# A tree of n nodes gives about ln(n) tokens.
PROBABILITIES = [1 / rank for rank in range(1, 513)]


def settle(costs, reading, per_token):
    """Let it choose each pass on a machine where reading and computing overlap.

    Returns the share of the best possible speed that its last choice has.
    """

    def seconds(size):
        return max(reading, per_token * size)

    def rate(size):
        return sum(PROBABILITIES[:size]) / seconds(size)

    for _ in range(12):
        size, _ = costs.best_size(PROBABILITIES, 0, 0)
        costs.record(Timing(size, seconds(size), per_token * size, reading))
    return rate(size) / max(map(rate, SIZES))


@pytest.mark.parametrize("link", [Link.DISK, Link.NETWORK])
@pytest.mark.parametrize("reading", [0, 0.05, 0.5, 3, 30])
def test_it_finds_a_size_near_the_best_whatever_it_first_guessed(reading, link):
    costs = CostModel.guess(PassBytes(link, 3 * 10**9))
    assert settle(costs, reading, per_token=0.02) > 0.85


def test_a_tree_grows_by_steps_and_a_long_prompt_does_not_count():
    costs = CostModel(100, most_tokens=8)
    assert costs.best_size(PROBABILITIES, 0, 0)[0] == 8
    costs.record(Timing(2000, 100, 1, 100))
    assert costs.best_size(PROBABILITIES, 0, 0)[0] == 32


def test_each_cooldown_is_twice_as_long_up_to_a_limit():
    told, lengths = [], []
    backoff = DraftBackoff(lambda: told.append(0))
    for _ in range(6):
        for _ in range(4):
            assert not backoff.skips_this_pass()
            backoff.judge(tokens=1, seconds=1.2, plain_seconds=1)
        lengths.append(sum(1 for _ in iter(backoff.skips_this_pass, False)))
    assert lengths == [8, 16, 32, 64, 128, 128]
    assert len(told) == 6


def test_a_draft_that_pays_has_no_cooldown():
    backoff = DraftBackoff(pytest.fail)
    for _ in range(20):
        backoff.judge(tokens=2, seconds=1.2, plain_seconds=1)
        assert not backoff.skips_this_pass()
