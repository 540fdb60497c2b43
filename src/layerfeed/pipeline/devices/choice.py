"""Which device computes, and what it lacks."""

import functools
import logging

import torch

from layerfeed.common.errors import OptionError
from layerfeed.pipeline.devices.blocking import BlockingDevice
from layerfeed.pipeline.devices.cuda import CudaDevice
from layerfeed.pipeline.devices.interface import Device

log = logging.getLogger("layerfeed")


def open_device(device: torch.device) -> Device | None:
    """What copies weights to the device. None for the CPU, which computes on host memory."""
    if device.type == "cpu":
        return None
    return CudaDevice(device) if device.type == "cuda" else BlockingDevice(device)


def choose_device(wanted: str | int | torch.device | None) -> torch.device:
    """The device that a user's `device=` means, with its index."""
    if str(wanted).removeprefix("-").isdecimal():  # As in transformers' pipelines, -1 is the CPU.
        wanted = "cpu" if str(wanted) == "-1" else f"cuda:{wanted}"
    if wanted is None or wanted == "auto":
        wanted = _accelerator() or "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise OptionError(f'device={wanted!r} is no device. Try "auto", "cpu" or "cuda".') from None
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if device.type == _accelerator() else 0
    if (device.index or 0) >= count:
        raise OptionError(
            f"device={wanted!r}, but torch {torch.__version__} finds {count or 'no'} "
            f'{device.type.upper()} device(s) here. Pass device="auto" or "cpu".'
        )
    return torch.empty(0, device=device).device


def _accelerator() -> str | None:
    """The type of the accelerator that is present. A build of torch drives one type at most."""
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return device.type if device else None


@functools.cache
def has_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device can read values of this type. Apple's GPUs have no FP8 or float64."""
    if device.type == "cpu":
        return True
    memory = torch.zeros(dtype.itemsize, dtype=torch.uint8, device=device)
    try:
        memory.view(dtype).to(torch.float32)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return True


def warn_of_slow_bfloat16(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return
    with torch.cuda.device(device):
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return
    log.warning(
        "%s has no native bfloat16, so prompts and batches will compute several times more slowly "
        'than they could. Pass dtype="float16". For a model that overflows float16, as Gemma 3 and '
        'gpt-oss do, pass dtype="float32". Neither reads any more bytes.',
        torch.cuda.get_device_name(device),
    )
