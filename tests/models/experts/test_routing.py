"""Experts are read by routing."""

import threading

import pytest
import torch
from safetensors.torch import save_file

from layerfeed import plan
from layerfeed.models import compat
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.recipes.evaluation import Evaluator
from tests.support.checkpoints import (
    IDS,
    bytes_per_pass,
    greedy,
    reference,
    weight_bytes,
    write_llama,
)
from tests.support.file_server import FileServer

LAYERS, EXPERT = 4, 3 * 64 * 96 * 4
MOE = {"kind": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 2}
CROWD = torch.arange(3, 303).view(4, 75)


@pytest.fixture(scope="module", params=["per-expert", "fused"])
def moe(request, tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("moe"), moe_intermediate_size=96, **MOE)
    if request.param == "fused":
        tensors = {name: value.clone() for name, value in reference(folder).state_dict().items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def dense_bytes(folder):
    return weight_bytes(folder) - LAYERS * 32 * EXPERT


@pytest.mark.parametrize("budget", ["min", "500KB", "2MB", "6MB", "auto"])
@torch.no_grad()
def test_the_numbers_are_those_of_eager_experts(stream, moe, budget):
    loaded = reference(moe, experts_implementation="eager")
    model = stream(moe, host_memory=budget, exact=True)
    for ids in (IDS, CROWD, CROWD, IDS[:1, :1], CROWD, IDS):
        assert torch.equal(model(input_ids=ids).logits, loaded(input_ids=ids).logits)
    assert torch.equal(greedy(model, count=20), greedy(loaded, count=20))
    if budget not in ("min", "auto"):
        assert model.feed.stats().host_bytes <= float(budget[:-2]) * (1e3 if "K" in budget else 1e6)


def test_only_the_picked_experts_are_read(stream, moe, s3):
    model, needed = stream(s3.upload(moe)), dense_bytes(moe) + LAYERS * 2 * EXPERT
    assert model.feed.stats().host_bytes < 4 * EXPERT
    assert LAYERS * 2 * EXPERT < bytes_per_pass(model) <= needed
    assert 0.8 * needed < plan(moe, device="cpu", host_memory="min").bytes_per_token <= needed


def test_a_kernel_for_all_experts_streams_whole_layers(stream, moe):
    model = stream(moe, experts_implementation="batched_mm")
    expected = reference(moe)(input_ids=IDS).logits
    torch.testing.assert_close(model(input_ids=IDS).logits, expected)
    assert bytes_per_pass(model) > LAYERS * 32 * EXPERT


def test_hot_experts_take_the_place_of_cold_ones(stream, moe):
    model = stream(moe, host_memory=dense_bytes(moe) + 16 * EXPERT)
    model(input_ids=IDS)  # This fills the spare memory from the first layer.
    for token in (7, 250):
        for _ in range(80):
            model(input_ids=torch.tensor([[token]]))
        assert bytes_per_pass(model, input_ids=torch.tensor([[token]])) <= 64 * 4


def test_a_scan_of_all_experts_keeps_some_and_reads_none_twice(stream, moe):
    model = stream(moe, host_memory=dense_bytes(moe) + 70 * EXPERT)
    assert bytes_per_pass(model, input_ids=CROWD) < (LAYERS * 32 - 50) * EXPERT


def first_read_after_routing(stream, moe, ids):
    """The experts' bytes that were asked for before the second layer's router ran."""
    model = stream(moe, host_memory=dense_bytes(moe) + 100 * EXPERT)
    asked = []
    router = model.model.layers[1].mlp.gate
    router.register_forward_pre_hook(lambda *_: asked.append(settled_bytes(model)))
    model(input_ids=ids)
    return (asked[0] - dense_bytes(moe)) / EXPERT


def settled_bytes(model):
    reader = runtime_of(model).pipeline.reader
    runtime_of(model).pipeline.source.loop.run(_nothing())
    for read in list(reader._reads):
        read.done.wait()
    return model.feed.stats().bytes_read


async def _nothing():
    pass


def test_a_crowded_layer_has_the_next_read_ahead(stream, moe):
    assert first_read_after_routing(stream, moe, CROWD) > 50
    assert first_read_after_routing(stream, moe, IDS[:1, :1]) <= 2


def test_the_picked_experts_are_all_asked_for_at_once(stream, moe):
    with FileServer(moe) as server:
        model = stream(server.url, host_memory=dense_bytes(moe) + 5 * EXPERT)
        greedy(model, IDS[:1, :1], count=2)
        asked, experts = [], model.model.layers[3].mlp.experts
        experts.register_forward_pre_hook(lambda *_: asked.append(settled_bytes(model)))
        experts.act_fn.register_forward_hook(lambda *_: asked.append(settled_bytes(model)))
        model(input_ids=torch.tensor([[99]]))
    assert asked[1] - asked[0] == 2 * EXPERT


@torch.no_grad()
def test_experts_that_are_here_go_first_and_the_sum_stays_the_same(stream, tmp_path):
    fields = MOE | {"num_experts_per_tok": 8, "moe_intermediate_size": 96}
    folder = write_llama(tmp_path, dtype=torch.bfloat16, **fields)
    model = stream(folder, host_memory=weight_bytes(folder) // 2, upcast_is_faster=lambda *_: False)
    queue, used = runtime_of(model).pipeline.lender.experts, []
    act = model.model.layers[3].mlp.experts.act_fn
    act.register_forward_hook(lambda *_: used.append(int(queue.lent.name[:-1].partition("[")[2])))
    in_order = stream(folder, upcast_is_faster=lambda *_: False, prefetching=False)
    states = torch.linspace(-9, 9, 64, dtype=torch.bfloat16)[None]
    weights = torch.linspace(0.1, 1, 8, dtype=torch.bfloat16)[None]
    model.model.layers[3].mlp.experts(states, torch.arange(16, 24)[None], weights)

    # No read begins until an expert has been computed.
    computed = threading.Event()
    runtime_of(model).pipeline.source.loop.call_soon(lambda: computed.wait(30))
    act.register_forward_hook(lambda *_: computed.set())
    routing = states, torch.arange(12, 20)[None], weights
    found, expected = (each.model.layers[3].mlp.experts(*routing) for each in (model, in_order))
    assert used[8] == 16
    assert torch.equal(found, expected)


def test_experts_that_compute_in_float32_keep_their_own_code():
    module = pytest.importorskip(
        "transformers.models.openai_privacy_filter.modeling_openai_privacy_filter"
    )
    config = module.OpenAIPrivacyFilterConfig()
    with torch.device("meta"):
        assert compat.experts_layout(module.OpenAIPrivacyFilterExperts(config)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_gate_and_an_up_that_are_stored_apart_are_not_joined(
    stream, tmp_path, monkeypatch, dtype
):
    fields = MOE | {"num_experts": 4, "num_hidden_layers": 1, "hidden_size": 256}
    folder = write_llama(tmp_path, dtype=dtype, moe_intermediate_size=256, **fields)
    model, loaded = stream(folder), reference(folder, experts_implementation="eager")
    made, run_op = [], Evaluator._run_op
    monkeypatch.setattr(Evaluator, "_run_op", lambda *args: made.append(args) or run_op(*args))
    routing = torch.randn(3, 256), torch.tensor([[0, 1], [3, 1], [2, 0]]), torch.rand(3, 2)
    routing = [each.to(dtype) if each.is_floating_point() else each for each in routing]
    found, expected = (each.model.layers[0].mlp.experts(*routing) for each in (model, loaded))
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert not made
    weights = (each.model.layers[0].mlp.experts.gate_up_proj[2] for each in (model, loaded))
    assert torch.equal(*(weight.clone() for weight in weights))
    assert made
