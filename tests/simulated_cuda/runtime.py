"""The part of `torch.cuda` that a CPU-only build lacks, on top of torch's generic interface."""

import contextlib
import importlib
import sys
import warnings
from types import SimpleNamespace

import torch

from tests.simulated_cuda import attention, randomness

_kernels = torch.library.Library("aten", "IMPL")
_bnb_kernels = torch.library.Library("bitsandbytes", "IMPL")


def install(simulator):
    # At import these would look for a driver or for compiled CUDA code.
    for name in ("torch._dynamo", "transformers.modeling_utils", "bitsandbytes"):
        with contextlib.suppress(ModuleNotFoundError), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)
    attention.install(simulator)
    randomness.install(simulator)
    simulator.native.simulated_register_operators()
    _kernels.impl("mm.dtype", _mm_with_wider_result, "CUDA")
    _kernels.impl("addmm.dtype_out", _addmm_into_wider_result, "CUDA")
    if "bitsandbytes" in sys.modules:
        _bnb_kernels.impl("dequantize_4bit.out", _dequantize_4bit_into, "CUDA")
    vars(torch.cuda).update(
        _devices(simulator) | _streams(simulator) | _memory(simulator) | _description(simulator)
    )
    for name in ("current_device", "device_count"):  # It imported them by name.
        setattr(torch.cuda.random, name, getattr(torch.cuda, name))
    torch.backends.cudnn.enabled = False
    torch.UntypedStorage.clone = _clone_storage
    vars(torch._C).update(_scatter=_scatter, _gather=_gather)


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def _use(simulator, device):
    """Real CUDA would make a context on it, which takes hundreds of megabytes."""
    simulator.state.devices_used |= 1 << _index(device)
    return _index(device)


def _devices(simulator):
    def switch(index):
        before = _index()
        if index >= 0:
            torch._C._accelerator_setDeviceIndex(index)
        return before

    return {
        "_initialized": True,  # Or checkpointing would not save the generators' state.
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": _index,
        "set_device": lambda device: switch(_use(simulator, device)),
        "_exchange_device": lambda index: switch(index if index < 0 else _use(simulator, index)),
        "_maybe_exchange_device": switch,
    }


def _streams(simulator):
    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return torch.Stream(torch.device("cuda", _index(device)))

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False):
            return torch.Event("cuda", enable_timing=enable_timing, blocking=blocking)

    def default_stream(device=None):
        return torch.Stream(stream_id=0, device_index=_index(device), device_type=1)

    def set_stream(stream):
        _use(simulator, stream.device)
        torch._C._accelerator_setStream(stream)

    return {
        "Stream": Stream,
        "Event": Event,
        "default_stream": default_stream,
        "set_stream": set_stream,
        "current_stream": lambda device=None: torch._C._accelerator_getStream(_index(device)),
        "synchronize": lambda device=None: torch._C._accelerator_synchronizeDevice(_index(device)),
        "is_current_stream_capturing": lambda: False,
        "_sleep": lambda cycles: None,
    }


def _memory(simulator):
    state, native = simulator.state, simulator.native
    cudart = SimpleNamespace(
        cudaHostRegister=lambda start, size, flags: native.simulated_host_register(start, size),
        cudaHostUnregister=native.simulated_host_unregister,
    )

    def mem_get_info(device=None):
        _use(simulator, device)
        return max(0, state.capacity - state.allocated), state.capacity

    return {
        "cudart": lambda: cudart,
        "mem_get_info": mem_get_info,
        "memory_allocated": lambda device=None: state.allocated,
        "memory_reserved": lambda device=None: state.allocated,
        "max_memory_allocated": lambda device=None: state.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.allocated),
        "empty_cache": lambda: None,
    }


def _description(simulator):
    def get_device_properties(device=None):
        major, minor = simulator.capability
        return SimpleNamespace(
            name="Simulated GPU",
            major=major,
            minor=minor,
            total_memory=simulator.state.capacity,
            multi_processor_count=40,
            memory_clock_rate=5_001_000,
            memory_bus_width=256,
        )

    return {"get_device_properties": get_device_properties}


def _mm_with_wider_result(left, right, out_dtype):
    """It has no CPU kernel to borrow."""
    return left.to(out_dtype) @ right.to(out_dtype)


def _addmm_into_wider_result(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    return out.copy_(beta * total + alpha * _mm_with_wider_result(left, right, out_dtype))


def _scatter(tensor, devices, sizes, dim, streams):
    """For DataParallel, as is `_gather`."""
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(f"cuda:{index}") for part, index in zip(parts, devices, strict=False)]


def _gather(tensors, dim, index):
    return torch.cat([each.to("cpu" if index == -1 else f"cuda:{index}") for each in tensors], dim)


def _dequantize_4bit_into(*arguments):
    """bitsandbytes has this form for CUDA, but not for the CPU."""
    *inputs, out = arguments
    out.copy_(torch.ops.bitsandbytes.dequantize_4bit(*inputs).view_as(out))


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. A CPU-only build cannot construct a CUDA storage directly."""
    if not storage.is_cuda:
        return clone(storage)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.clone().untyped_storage()
