"""What drafts and `plan` take a pass on a GPU to cost, by the simulator's virtual clock."""

import pytest
import torch
import transformers

from layerfeed import plan
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.speculation.costs import CostModel
from layerfeed.models.speculation.policy import DraftPolicy
from tests.models.speculation.test_speculator import ONE, assert_same
from tests.support.checkpoints import greedy, reference, weight_bytes

LINK = 200_000  # Bytes a second, at which a pass over the tiny model takes seconds.
ALL_IN_RAM = {"host_memory": "auto", "device_memory": "150kB"}


@pytest.fixture
def clock(simulator, monkeypatch):
    """Time passes only while the host waits for the device, and by a tick when it is read."""

    def now():
        simulator.state.now += 1e-7
        return simulator.state.now

    simulator.state.link_bytes_per_second, simulator.state.kernel_seconds = LINK, 1e-4
    monkeypatch.setattr("time.perf_counter", now)
    return simulator.state


class Recorded(CostModel):
    """The real cost model, from the guess that a pass takes no time. It keeps every timing."""

    def __init__(self):
        super().__init__(1e-5, most_tokens=4)
        self.timings = []

    def record(self, timing):
        self.timings.append(timing)
        super().record(timing)


@pytest.mark.parametrize("trees", [True, False])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_slow_link_counts_as_reading(on_gpu, target, draft, clock, trees, blocking):
    clock.garbles_pinned = blocking
    policy = DraftPolicy(cost_model=Recorded(), trees=trees)
    model = on_gpu(target, draft=draft, draft_policy=policy, **ALL_IN_RAM)
    timings = policy.cost_model.timings
    assert_same(model, reference(target).cuda())
    transfer = runtime_of(model).pipeline.metrics.transferred_bytes / LINK
    assert transfer > 0.7 * weight_bytes(target) / LINK
    # On a link this slow, the mask of a wider tree would take seconds too.
    narrow = [timing for timing in timings[1:] if timing.tokens <= 128]
    assert narrow
    for timing in narrow:
        assert timing.seconds == pytest.approx(transfer, rel=0.2)
        assert timing.reading == pytest.approx(transfer, rel=0.2)
        assert timing.computing < 0.2 * transfer
    assert max(timing.tokens for timing in timings) >= (64 if trees else 8)


def test_the_clock_stops_when_the_kernels_have_run(on_gpu, target, clock):
    clock.link_bytes_per_second, clock.kernel_seconds = 10**12, 0.01
    policy = DraftPolicy(cost_model=Recorded())
    model = on_gpu(target, draft="lookup", draft_policy=policy, device_memory="auto")
    timings = policy.cost_model.timings
    launches = []
    model.register_forward_pre_hook(lambda *_: launches.append(-clock.launches))
    model.register_forward_hook(lambda *_: launches.append(launches.pop() + clock.launches))
    greedy(model, ONE, 6)
    for timing, count in zip(timings[1:], launches[1:], strict=True):
        assert timing.computing == pytest.approx(count * 0.01, rel=0.1)


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_plan_times_the_device_that_computes(on_gpu, target, clock, device):
    planned = plan(target, device=device, **ALL_IN_RAM)
    model = on_gpu(target, device=device, **ALL_IN_RAM)
    greedy(model, ONE, 2)
    began = clock.now
    greedy(model, ONE, 10)
    assert planned.seconds_per_token == pytest.approx((clock.now - began) / 10, rel=0.1)
    assert planned.bottleneck == "transfer"

    clock.kernel_seconds = 0.01
    resident = plan(target, device=device)
    assert resident.bottleneck == "compute"
    assert resident.seconds_per_token > 1  # Hundreds of kernels.


@pytest.mark.parametrize("source", ["model", "lookup"])
@pytest.mark.parametrize("how", ["tree", "chain", "exact"])
@pytest.mark.filterwarnings("ignore")
def test_a_draft_takes_inputs_that_are_on_the_cpu(on_gpu, target, draft, caplog, source, how):
    model = on_gpu(
        target,
        draft=draft if source == "model" else source,
        exact=how == "exact",
        draft_policy=DraftPolicy(trees=how == "tree"),
    )
    options = {"attention_mask": torch.ones_like(ONE), "max_new_tokens": 12, "min_new_tokens": 9}
    assert torch.equal(model.generate(ONE, **options), reference(target).generate(ONE, **options))
    assert "without the draft" not in caplog.text.replace("draft: it does not pay", "")


@pytest.mark.filterwarnings("ignore")
def test_a_rule_of_the_callers_stays_with_its_prompt(on_gpu, target, draft, caplog):
    rules = [transformers.SuppressTokensLogitsProcessor([*range(100)], device="cpu")]
    found, expected = (
        each.generate(ONE, max_new_tokens=5, logits_processor=rules)
        for each in (on_gpu(target, draft=draft, exact=True), reference(target))
    )
    assert torch.equal(found, expected)
    assert "not on the model's device" in caplog.text
