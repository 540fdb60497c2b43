"""torch's random generators, which all threads share, as if each micro-batch had its own."""

import contextlib
from collections.abc import Iterator

import torch


class RandomState:
    """The present state of the generators from which a computation on this device draws."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._of_host = torch.get_rng_state()
        if device.type != "cpu":
            self._of_device = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self._of_host)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._of_device, self._device)


@contextlib.contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    before = RandomState(device)
    try:
        yield
    finally:
        before.restore()


def reseed(device: torch.device, seed: int) -> None:
    """Seed those generators and no others. The device must be the current one."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
