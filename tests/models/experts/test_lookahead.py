"""The picks of later layers are guessed, and read before their routers run."""

import gc
import weakref
from functools import partial
from itertools import pairwise

import pytest
import torch

from layerfeed import AutoModel, generate_batch
from layerfeed.models.running.feed import runtime_of
from layerfeed.pipeline import guessing
from tests.support.checkpoints import IDS, edit_tensors, greedy, reference, weight_bytes
from tests.support.file_server import FileServer
from tests.support.mixtures import EXPERT, always_waiting, trusting_all, write_predictable
from tests.support.reads import watch_reads
from tests.support.threads import at_once
from tests.support.zoo import write_shrunken

ONE = IDS[:1, :1]
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
pytestmark = pytest.mark.usefixtures("waits")


@pytest.fixture
def waits(monkeypatch):
    always_waiting(monkeypatch)


@pytest.fixture(scope="module")
def moe(ram):
    return write_predictable(ram / "predictable")


@pytest.fixture
def roomy(stream, moe):
    return partial(stream, moe, host_memory=30 * EXPERT)


def walk(model, tokens=range(10, 30)):
    return torch.cat([model(input_ids=torch.tensor([[token]])).logits for token in tokens])


def without_guesses(model):
    runtime_of(model).pipeline.guessing.give_up("off")
    return model


@pytest.mark.parametrize("exact", [True, False])
@torch.no_grad()
def test_guesses_are_read_and_change_no_number(roomy, moe, exact):
    model = roomy(exact=exact)
    logits = walk(model)
    assert torch.equal(logits, walk(without_guesses(roomy(exact=exact))))
    expected = walk(reference(moe, experts_implementation="eager"))
    torch.testing.assert_close(logits, expected, **({"rtol": 0, "atol": 0} if exact else {}))
    stats = model.feed.stats()
    assert stats.guessing == "on"
    assert stats.guess_hits > 40
    assert stats.guess_wasted_bytes <= (stats.guesses - stats.guess_hits) * EXPERT
    assert f"{stats.guess_hits} of {stats.guesses} guesses right" in str(stats)
    assert stats.host_bytes <= 30 * EXPERT


def test_an_expert_is_asked_for_before_its_router_runs(stream, moe):
    with FileServer(moe) as server:
        model = stream(server.url, host_memory=30 * EXPERT)
        walk(model)
        pipeline, counts = runtime_of(model).pipeline, []

        def count_requests(*_):
            pipeline.source.loop.run(nothing())
            for read in list(pipeline.reader._reads):
                read.done.wait()
            counts.append(model.feed.stats().bytes_read)

        for layer in model.model.layers[0], model.model.layers[-1]:
            layer.mlp.register_forward_pre_hook(count_requests)
            layer.mlp.register_forward_hook(count_requests)
        walk(model, [99])
    assert counts[1] - counts[0] > 2 * EXPERT  # More than the first layer's own picks.
    assert counts[3] == counts[2]


async def nothing():
    pass


def test_the_model_sees_no_trace_of_a_guess(roomy):
    def observe(model):
        calls = []
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda *_: calls.append(1))
        state = torch.get_rng_state()
        walk(model)
        assert torch.equal(state, torch.get_rng_state())
        recorded = model(input_ids=ONE, output_router_logits=True).router_logits
        uses = runtime_of(model).pipeline.lender.experts._queue._experts._uses
        frequencies = {unit.name: count for unit, count in uses.items() if count}
        return len(calls), torch.cat(recorded).tolist(), frequencies

    model = roomy()
    assert observe(model) == observe(without_guesses(roomy()))
    assert model.feed.stats().guesses


@pytest.mark.parametrize("fault", [lambda x: x + 0 * torch.rand_like(x), lambda x: x.missing])
def test_a_router_that_draws_or_fails_is_not_run_early(roomy, monkeypatch, fault):
    model = roomy()
    real = [layer.mlp.gate for layer in model.model.layers]
    forward = type(real[0]).forward
    monkeypatch.setattr(
        type(real[0]), "forward", lambda self, x: forward(self, x if self in real else fault(x))
    )
    state = torch.get_rng_state()
    walk(model, range(4))
    assert torch.equal(state, torch.get_rng_state())
    assert model.feed.stats().guessing == guessing.NO_ROUTER


def test_streamed_routers_are_not_read_out_of_order(stream, ram_path):
    folder = write_predictable(ram_path, num_hidden_layers=8, head_dim=32, vocab_size=4000)
    model = stream(folder, host_memory=24 * EXPERT)
    pipeline = runtime_of(model).pipeline
    streamed = pipeline.allocation.streamed(pipeline.units)
    assert any(
        layer.mlp.gate.weight.state.pieces[0].unit in streamed for layer in model.model.layers
    )

    def dense_reads(model):
        names = watch_reads(model)
        walk(model, range(10, 20))
        return [name for name in names if "experts[" not in name and name != "on demand"]

    plain = without_guesses(stream(folder, host_memory=24 * EXPERT))
    assert dense_reads(model) == dense_reads(plain)
    assert model.feed.stats().guess_hits
    assert model.feed.stats().host_bytes <= 24 * EXPERT


def test_in_a_crowded_layer_the_experts_that_were_not_guessed_come_last(stream, ram_path):
    def same_norms(tensors):  # Every router then gets the same input, so all guesses are right.
        return {name: t.fill_(1) if "norm" in name else t for name, t in tensors.items()}

    edit_tensors(write_predictable(ram_path, change=0) / "model.safetensors", same_norms)
    model, ids = stream(ram_path, host_memory=30 * EXPERT), torch.arange(3, 43)[None]
    for _ in range(2):
        model(input_ids=ids)
    queue, calls = runtime_of(model).pipeline.lender.experts, []
    expect = queue.expect
    queue.expect = lambda *experts: calls.append(experts) or expect(*experts)
    model(input_ids=ids)
    layers = [(likely, picked) for (_, likely, _), (picked, _, _) in pairwise(calls) if likely]
    assert any(len(picked) < len(likely) for likely, picked in layers)
    assert all(likely[: len(picked)] == picked for likely, picked in layers)


def test_poor_guesses_are_not_read(stream, ram_path):
    folder = write_predictable(ram_path, change=30)
    model = stream(folder, host_memory=30 * EXPERT)
    states = {walk(model, [token]) is None or model.feed.stats().guessing for token in range(20)}
    assert guessing.OFTEN_WRONG in states
    assert model.feed.stats().guesses < 5  # A short run of luck may earn a little trust.


def test_wrong_guesses_are_counted(stream, ram_path, monkeypatch):
    trusting_all(monkeypatch)
    folder = write_predictable(ram_path, change=30)
    model = stream(folder, host_memory=30 * EXPERT, exact=True)
    with torch.no_grad():
        assert torch.equal(walk(model), walk(reference(folder, experts_implementation="eager")))
    stats = model.feed.stats()
    assert stats.guess_hits < stats.guesses / 2
    assert 0 < stats.guess_wasted_bytes <= (stats.guesses - stats.guess_hits) * EXPERT


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"host_memory": "min"}, guessing.NO_ROOM),
        ({"prefetching": False}, guessing.NO_READING_AHEAD),
        ({"host_memory": "auto"}, guessing.NO_EXPERTS),
    ],
)
def test_the_statistics_say_why_nothing_is_guessed(roomy, options, reason):
    model = roomy(**options)
    walk(model, range(5))
    assert (model.feed.stats().guessing, model.feed.stats().guesses) == (reason, 0)
    assert runtime_of(model).pipeline.allocation.routers == 0


@torch.no_grad()
def test_requests_batches_and_drafts_guess_too(roomy, moe):
    loaded = reference(moe, experts_implementation="eager")
    prompts = [IDS[:1, :2], IDS[1:, :1], IDS[:1, 4:7]]
    expected = [greedy(loaded, ids, 8) for ids in prompts]

    model = roomy()
    futures = at_once(model, [partial(greedy, model, ids, 8) for ids in prompts])
    assert all(torch.equal(each.result(), ids) for each, ids in zip(futures, expected, strict=True))
    batched = roomy()
    lists = [ids[0].tolist() for ids in prompts]
    completions = generate_batch(batched, lists, max_new_tokens=8, min_new_tokens=8)
    assert [each.token_ids for each in completions] == [ids[0, -8:].tolist() for ids in expected]
    drafted = roomy(draft="lookup")
    assert torch.equal(greedy(drafted, prompts[0], 16), greedy(loaded, prompts[0], 16))
    assert all(each.feed.stats().guess_hits for each in (model, batched, drafted))


def test_guessing_goes_on_after_ctrl_c(roomy):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = roomy()
    expected = walk(model)
    for part in (model.model.layers[1].mlp.experts.act_fn, model.model.layers[2].mlp.gate):
        with part.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            walk(model, [77])
    hits = model.feed.stats().guess_hits
    assert torch.equal(walk(model), expected)
    assert model.feed.stats().guess_hits > hits


def test_a_model_that_guesses_is_still_collected(moe):
    model = AutoModel.from_pretrained(moe, device="cpu", host_memory=30 * EXPERT)
    walk(model, range(3))
    pipeline, alive = runtime_of(model).pipeline, weakref.ref(model)
    assert pipeline.guessing.has_begun
    del model
    gc.collect()
    assert alive() is None
    assert pipeline.source.loop.closed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3", "gpt_oss", "granitemoe", "minimax_m2"])
@torch.no_grad()
def test_other_architectures(stream, ram_path, monkeypatch, kind):
    trusting_all(monkeypatch)
    folder = write_shrunken(kind, ram_path)
    model = stream(folder, host_memory=int(0.7 * weight_bytes(folder)))
    found = greedy(model, ONE, 8, **WITH_LOGITS)
    expected = greedy(reference(folder, experts_implementation="eager"), ONE, 8, **WITH_LOGITS)
    torch.testing.assert_close(found.logits, expected.logits)
    assert model.feed.stats().guess_hits
