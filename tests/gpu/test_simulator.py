"""The simulator finds each kind of fault that the other tests rely on it to find."""

import mmap
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tests.simulated_cuda import UnavailableError, build, device


@pytest.fixture
def pages():
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return memory, torch.frombuffer(memory, dtype=torch.uint8)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(simulator, other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


def test_memory_is_poisoned_and_finite(simulator):
    assert torch.empty(9, device="cuda").isnan().all()
    simulator.leave_free(4096)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(4097, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_that_does_not_wait_races(simulator, waits):
    tensor, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.add_(1)
    torch.cuda.synchronize()
    assert bool(simulator.take_faults()) is not waits


@pytest.mark.parametrize("recorded", [False, True])
def test_memory_that_is_freed_under_another_stream(simulator, recorded):
    tensor, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.add_(1)
    if recorded:
        tensor.record_stream(side)
    del tensor
    assert bool(simulator.take_faults()) is not recorded


def test_a_source_that_changes_under_its_copy(simulator):
    source = torch.zeros(8, pin_memory=True)
    source.to("cuda", non_blocking=True)
    source += 1
    torch.cuda.synchronize()
    assert simulator.take_faults() == ["race: the host changed the source of a copy in flight"]


def test_a_rare_fault_is_not_lost_behind_a_common_one(simulator):
    source = torch.zeros(8, pin_memory=True)
    for _ in range(200):
        source.to("cuda", non_blocking=True)
        source += 1
        torch.cuda.synchronize()
    tensor = torch.ones(2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)
    torch.cuda.synchronize()
    common, rare = simulator.take_faults()
    assert common == "race: the host changed the source of a copy in flight"
    assert rare.startswith("race: aten::add_")


def test_pinned_memory_that_loses_its_pages_or_stays_registered(simulator, pages):
    (memory, tensor), cudart = pages, torch.cuda.cudart()
    assert cudart.cudaHostRegister(tensor.data_ptr(), len(tensor), 0) == 0
    assert simulator.take_problems() == [f"{len(tensor)} bytes are still registered"]
    memory.madvise(mmap.MADV_DONTNEED)
    assert cudart.cudaHostUnregister(tensor.data_ptr()) == 0
    assert simulator.take_problems() == ["stale pinning: registered memory lost its pages"]


def test_the_drivers_refusals(simulator, pages):
    (_, tensor), cudart = pages, torch.cuda.cudart()
    assert cudart.cudaHostRegister(tensor.data_ptr(), mmap.PAGESIZE, 0) == 0
    with pytest.raises(RuntimeError, match="invalid argument"):
        tensor.cuda()
    assert cudart.cudaHostRegister(tensor.data_ptr(), len(tensor), 0) == 712
    with pytest.raises(RuntimeError, match="712"):
        torch.ones(1, device="cuda")
    assert torch.ones(1, device="cuda").item() == 1
    assert cudart.cudaHostUnregister(tensor.data_ptr()) == 0


def leaf(*shape):
    return torch.randn(shape, device="cuda", requires_grad=True)


@pytest.mark.parametrize("strays", [False, True])
def test_backward_has_its_own_thread_whose_streams_are_checked(simulator, strays):
    values, side, threads = leaf(3), torch.cuda.Stream(), []

    def hook(gradient):
        threads.append(threading.current_thread())
        assert torch.cuda.current_stream() == side
        with torch.cuda.stream(torch.cuda.Stream() if strays else side):
            gradient.sum()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = values.sin().cos()
    torch.cuda.current_stream().wait_stream(side)
    values.register_hook(hook)
    result.sum().backward()
    torch.cuda.synchronize()
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    assert bool(simulator.take_faults()) is strays


@pytest.mark.parametrize("kernel", ["efficient", "flash"])
def test_fused_attention_is_differentiated_with_no_memory_for_pairs(simulator, kernel):
    tokens, is_flash = 256, kernel == "flash"
    simulator.capability = device.H100
    heads = 2 if is_flash else 4
    inputs = [leaf(1, 4, tokens, 8), leaf(1, heads, tokens, 8), leaf(1, heads, tokens, 8)]
    inputs += [] if is_flash else [leaf(1, 1, 1, tokens)]
    on_cpu = [each.detach().cpu().requires_grad_() for each in inputs]
    options = {"is_causal": is_flash, "enable_gqa": is_flash}
    simulator.leave_free(4 * tokens * tokens)
    with torch.autocast("cuda", torch.float16, enabled=is_flash):
        result = scaled_dot_product_attention(*inputs, **options)
    assert result.dtype == (torch.float16 if is_flash else torch.float32)
    result.sin().sum().backward()
    scaled_dot_product_attention(*on_cpu, **options).sin().sum().backward()
    assert simulator.math_attention == 0
    for ours, theirs in zip(inputs, on_cpu, strict=True):
        tolerance = 1e-2 if is_flash else 1e-4
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=tolerance, rtol=tolerance)


def test_attention_drops_the_same_pairs_in_both_passes(simulator):
    query = leaf(1, 1, 8, 8)
    identity = torch.eye(8, device="cuda")[None, None].requires_grad_()
    shares = scaled_dot_product_attention(query, query, identity, dropout_p=0.5)
    whole = scaled_dot_product_attention(query, query, identity.detach())
    assert 0 < (shares == 0).sum() < 64
    gradients = torch.autograd.grad(shares.square().sum(), [query, identity])
    by_hand = whole * (shares != 0) * 2 @ identity
    expected = torch.autograd.grad(by_hand.square().sum(), [query, identity])
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize("draw", [torch.rand_like, dropout])
def test_the_device_has_a_generator_of_its_own(draw):
    ones = torch.ones(64, device="cuda")
    torch.cuda.manual_seed(1)
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        first = draw(ones)
        assert torch.get_rng_state().equal(on_cpu)
    assert draw(ones).equal(first)
    assert not draw(ones).equal(first)
    torch.cuda.set_rng_state(on_device)
    assert draw(ones).equal(first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant):
    values = leaf(64)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        result = checkpoint(dropout, values, use_reentrant=reentrant)
    result.sum().backward()
    assert values.grad.equal(2.0 * (result != 0))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_in_mixed_precision_is_that_of_the_cpu(kind):
    def step(place):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3, groups=4), torch.nn.Linear(6, 2))
        optimizer = torch.optim.AdamW(model.to(place).parameters(), **{kind: True})
        scaler = torch.amp.GradScaler(place, init_scale=8)
        with torch.autocast(place, torch.float16):
            result = model(torch.randn(3, 4, 8).to(place))
        assert result.dtype == torch.float16
        scaler.scale(result.float().square().sum()).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        return norm, model.state_dict()

    torch.testing.assert_close(step("cuda"), step("cpu"), check_device=False, atol=1e-4, rtol=1e-2)


def test_a_fault_fails_a_program(simulator):
    program = "from tests import simulated_cuda; simulated_cuda.load_for_a_program()\n"
    program += "import torch; ones = torch.ones(2, device='cuda')\n"
    program += "with torch.cuda.stream(torch.cuda.Stream()): ones += 1"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 1
    assert "race: aten::add_" in done.stderr


@pytest.mark.parametrize(
    ("about", "compiler", "reason"),
    [
        ({"__version__": "2.13.0+cu130", "cuda": "13.0"}, "g++", "CPU-only build"),
        ({"__version__": "2.11.0+cpu"}, "g++", "needs torch 2.13, and this is 2.11"),
        ({"__version__": "2.13.0+cpu"}, "no-such-compiler", "no-such-compiler is not on PATH"),
    ],
)
def test_it_says_why_it_cannot_be_built(about, compiler, reason):
    with pytest.raises(UnavailableError, match=reason):
        build.check_can_build(about, compiler)
