"""Pinned memory is never unmapped first, a refusal slows only its piece, and copies are proven."""

import gc
import itertools
import sys
import threading

import pytest
import torch

from layerfeed import AutoModel, LayerfeedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.pipeline.devices import host_memory, pinning
from layerfeed.pipeline.devices.cuda import CudaDevice, CudaPinner
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.queues import opening
from tests.support.checkpoints import IDS, assert_right, weight_bytes, write_llama

PIECE = 16 << 10
STREAMING = {"device": "cuda", "host_memory": "2MB", "device_memory": "200kB"}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pinning, "PIECE", PIECE)


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "layerfeed"]


def test_weights_leave_from_pinned_memory_and_nothing_is_said(on_gpu, tiny, caplog):
    # On the simulator, torch calls nothing pinned until it has pinned something itself.
    assert torch.empty(1, pin_memory=True).is_pinned()
    were_pinned = []

    class Watched(CudaDevice):
        def copy(self, copies):
            were_pinned.extend(source.is_pinned() for _, source in copies)
            return super().copy(copies)

    model = on_gpu(tiny, open_device=Watched, **STREAMING)
    were_pinned.clear()  # Those were the copies that check the device.
    assert_right(model, tiny)
    assert set(were_pinned) == {True}
    assert notices(caplog) == []


def test_memory_is_pinned_as_it_is_first_filled(on_gpu, tiny, simulator, small_pieces):
    model = on_gpu(tiny, **STREAMING)
    ring = runtime_of(model).pipeline.allocation.host.ring
    assert ring < simulator.state.registered <= ring + (256 << 10) + 2 * PIECE
    assert_right(model, tiny)
    assert 0.85 * weight_bytes(tiny) < simulator.state.registered <= model.feed.stats().host_bytes
    assert simulator.state.pageable_bytes_sent < 0.02 * simulator.state.pinned_bytes_sent


def test_a_refusal_slows_only_what_it_refuses(on_gpu, tiny, simulator, small_pieces, caplog):
    simulator.state.pinnable = int(0.8 * weight_bytes(tiny))
    model = on_gpu(tiny, **STREAMING)
    assert_right(model, tiny)
    simulator.state.pinned_bytes_sent = simulator.state.pageable_bytes_sent = 0
    model(input_ids=IDS.cuda())
    assert simulator.state.pinned_bytes_sent > simulator.state.pageable_bytes_sent > PIECE
    (notice,) = notices(caplog)
    assert "could not be pinned" in notice


def test_nothing_can_be_pinned(on_gpu, tiny, simulator, caplog):
    simulator.state.pinnable = 0
    assert_right(on_gpu(tiny, **STREAMING), tiny)
    assert len(notices(caplog)) == 1


def test_a_stale_registration_of_other_code_is_an_error_and_is_left_alone():
    memory, cudart = HostMemory(PIECE, CudaPinner(torch.device("cuda", 0))), torch.cuda.cudart()
    tensor = memory.tensor
    assert int(cudart.cudaHostRegister(tensor.data_ptr(), PIECE, 0)) == 0
    with pytest.raises(LayerfeedError, match=r"stale bytes.*Restart the process"):
        memory.pin(range(10))
    del memory
    assert int(cudart.cudaHostUnregister(tensor.data_ptr())) == 0


def test_an_open_that_runs_out_of_device_memory_leaves_nothing(on_gpu, tmp_path, simulator):
    """The dense ring, the experts' ring and the scratch memory each fail at some size."""
    folder = write_llama(tmp_path, kind="mixtral")
    options, refusals = {"dtype": "float16", "device_memory": 600_000}, []
    for free in range(0, 700_000, 20_000):
        simulator.leave_free(free)
        before = simulator.state.allocated
        try:
            on_gpu(folder, **options)
            break
        except LayerfeedError as error:
            refusals.append(error)  # As a notebook keeps it, with its traceback.
        assert (simulator.state.registered, simulator.state.allocated) == (0, before)
    assert 20 < len(refusals) < 35
    assert all("Pass a smaller device_memory" in str(error) for error in refusals)


def interrupting_line(number, *modules):
    lines, names = itertools.count(1), {module.__name__ for module in modules}

    def trace(frame, event, _):
        if frame.f_globals.get("__name__") not in names:
            return None
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return trace

    return trace


def test_ctrl_c_at_any_line_of_pinning(tiny, simulator, monkeypatch):
    """Whether it comes while opening or in a pass, nothing stays registered in the end."""
    monkeypatch.setattr(pinning, "PIECE", 128 << 10)
    outcomes = set()
    for number in range(1, 900, 13):
        model = None
        sys.settrace(interrupting_line(number, pinning, host_memory, opening))
        try:
            model = AutoModel.from_pretrained(tiny, **STREAMING)
            model(input_ids=IDS.cuda())
        except KeyboardInterrupt:
            outcomes.add("opening" if model is None else "running")
        finally:
            sys.settrace(None)
            torch.set_grad_enabled(True)
        if model is not None:
            assert_right(model, tiny)
            model.feed.close()
        assert simulator.take_problems() == []
    assert outcomes == {"opening", "running"}


@pytest.mark.parametrize("number", range(1, 30))
def test_ctrl_c_while_unpinning_leaves_the_memory_mapped(simulator, small_pieces, number):
    memory = HostMemory(4 * PIECE, CudaPinner(torch.device("cuda", 0)))
    memory.pin(range(4 * PIECE))
    sys.settrace(interrupting_line(number, pinning, host_memory))
    try:
        with pytest.raises(KeyboardInterrupt):
            memory.discard()
    finally:
        sys.settrace(None)
    del memory
    assert simulator.take_problems() == []


@pytest.mark.parametrize("thread", ["layerfeed-loop", "layerfeed-batch", "other"])
def test_collection_on_any_thread(tiny, simulator, thread):
    gc.collect()
    before = simulator.state.allocated
    gc.disable()
    try:
        model = AutoModel.from_pretrained(tiny, **STREAMING)
        model(input_ids=IDS.cuda())  # Copies for the next pass are in flight.
        assert simulator.state.registered
        del model
        for _ in range(2):  # The pipeline outlives the model by one collection.
            collector = threading.Thread(target=gc.collect, name=thread)
            collector.start()
            collector.join()
    finally:
        gc.enable()
    assert (simulator.state.registered, simulator.state.allocated) == (0, before)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("host_memory", ["min", "auto"])
def test_garbled_copies_give_way_to_blocking_ones(
    on_gpu, tmp_path, simulator, caplog, kind, host_memory
):
    folder = write_llama(tmp_path, kind=kind)
    simulator.state.garbles_pinned = True
    model = on_gpu(folder, host_memory=host_memory)
    assert simulator.state.registered == 0
    assert_right(model, folder)
    (notice,) = notices(caplog)
    assert "blocking copies are used" in notice


def test_a_device_that_garbles_every_copy_is_refused(on_gpu, tiny, simulator):
    simulator.state.garbles_pinned = simulator.state.garbles_pageable = True
    with pytest.raises(LayerfeedError, match=r'wrong numbers.*device="cpu"'):
        on_gpu(tiny)


def test_the_check_leaves_the_seed_alone(on_gpu, tiny):
    state = torch.get_rng_state()
    on_gpu(tiny)
    assert torch.equal(torch.get_rng_state(), state)
