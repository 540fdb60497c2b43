"""Fixtures for the tests on `cuda`. This file may be read before the simulator is, so no torch."""

import pytest

from tests.simulated_cuda import device


@pytest.fixture(autouse=True)
def no_fault_and_nothing_left_registered():
    """It is set up first, so it ends after the test's models have been closed."""
    if device.simulator:
        device.simulator.reset()
    yield
    if device.simulator:
        assert device.simulator.take_problems() == []


@pytest.fixture
def simulator():
    """For a test that sets up or counts what a real card does not let it."""
    return device.simulator or pytest.skip("it needs the simulated device")


@pytest.fixture
def on_gpu(stream):
    """Opens a model on `cuda` at the least memory."""

    def open_model(source, **options):
        return stream(source, **{"device": "cuda", "device_memory": "min"} | options)

    return open_model
