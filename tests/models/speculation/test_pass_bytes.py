"""In a mixture a wider tree reads more experts, and the cost model counts them."""

import statistics

import pytest

from layerfeed import plan
from layerfeed.models.speculation.costs import CostModel, Timing, usual_gain
from layerfeed.models.speculation.pass_bytes import Link, PassBytes
from tests.support.checkpoints import IDS, greedy, write_confident
from tests.support.drafts import speculator_of, timed_by_bytes
from tests.support.file_server import FileServer

MANY_EXPERTS = {"kind": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 2}
MANY_EXPERTS |= {"moe_intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
PROBABILITIES = [1 / rank for rank in range(1, 513)]


def dense():
    return PassBytes(Link.NETWORK, 3e9)


def mixture():
    """One token reads as much as in the dense model."""
    return PassBytes(Link.NETWORK, 2e9, 32e9, 1 / 32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    draft = write_confident(root / "draft", 0.02, **MANY_EXPERTS)
    return write_confident(root / "target", **MANY_EXPERTS), draft


def test_the_first_tree_is_narrower_unless_the_prompt_reads_the_experts_anyway():
    def first_size(pass_bytes, pending):
        return CostModel.guess(pass_bytes).best_size(PROBABILITIES, 0, pending)[0]

    assert first_size(dense(), 0) == 96
    assert 1 < first_size(mixture(), 0) < 16
    assert first_size(mixture(), 1000) == 96


@pytest.mark.parametrize(("scale", "exponent"), [(1, 1), (1, 0.3), (0.3, 0.8)])
def test_it_learns_how_alike_tokens_pick(scale, exponent):
    def real(tokens):
        return 2e9 + 32e9 * (1 - (31 / 32) ** (scale * tokens**exponent))

    costs = CostModel.guess(mixture())
    for tokens in (8, 2, 8, 4):
        seconds = real(tokens) / 1e8
        costs.record(Timing(tokens, seconds, 0.01, seconds, real(tokens)))
    for tokens in (1, 16, 32):  # A tree grows at most fourfold in a step.
        assert costs.seconds(tokens) == pytest.approx(real(tokens) / 1e8, rel=0.2)


def test_predictions_follow_the_real_bytes_and_a_narrower_tree_reads_less(stream, folders):
    runs = []
    for counts_experts in (True, False):
        model = stream(folders[0], draft=folders[1])
        runs.append(timed_by_bytes(model, counts_experts=counts_experts))
        greedy(model, IDS[:1], 24)
    errors = [statistics.mean(abs(p.predicted / p.moved - 1) for p in run) for run in runs]
    sizes = [statistics.mean(p.tokens for p in run) for run in runs]
    moved = [sum(p.moved for p in run) for run in runs]
    assert errors[0] < 0.2 < 0.5 < errors[1]
    assert 1 < sizes[0] < sizes[1] / 3
    assert moved[0] < 0.9 * moved[1]


def test_the_usual_gain_counts_the_experts_too():
    plain = Timing(1, 10, 0.01, 10)
    wide, narrow = (usual_gain(plain, each, 1e-3, 1e-3) for each in (dense(), mixture()))
    assert 1 < narrow.size < 16 < wide.size
    assert narrow.seconds == pytest.approx(10 * mixture().growth(narrow.size), rel=0.01)


def test_a_plan_reads_what_the_cost_model_expects(stream, folders, monkeypatch):
    gains = []

    def on_a_slow_link(plain, *others):
        gains.append(usual_gain(Timing(1, 1e4, plain.computing, 1e4), *others))
        return gains[-1]

    monkeypatch.setattr("layerfeed.planning.estimate.usual_gain", on_a_slow_link)
    with FileServer(folders[0]) as server:
        planned = plan(server.url, device="cpu", host_memory="min", draft=folders[1])
        pass_bytes = speculator_of(stream(server.url, draft=folders[1])).costs.pass_bytes
    (gain,) = gains
    assert pass_bytes.link is Link.NETWORK
    assert 1 < gain.size < 32
    per_pass = planned.bytes_per_token * planned.tokens_per_pass
    assert per_pass == pytest.approx(pass_bytes.predict(gain.size), rel=1e-3)
