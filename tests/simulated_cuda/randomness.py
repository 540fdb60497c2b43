"""A random generator for each device, so that code which saves only the CPU's state goes wrong."""

import torch

_generators = (torch.Generator(), torch.Generator())
_kernels = torch.library.Library("aten", "IMPL")
_library = torch.library.Library("simulated", "FRAGMENT")


def install(simulator):
    torch.cuda.default_generators = _generators
    for index, generator in enumerate(_generators):
        simulator.native.simulated_set_generator(index, generator._cdata)
    _library.define("dropout(Tensor values, float share, int seed) -> (Tensor, Tensor)")
    _library.impl("dropout", _drop, "CPU")
    _kernels.impl("native_dropout", _native_dropout, "CUDA")


def draw_seed(device):
    """For a kernel that takes no generator. It advances that of the device."""
    return torch.randint(2**31, (), generator=_generators[device.index], device="cpu").item()


def kept(shape, share, seed):
    """The mask of a dropout, on the CPU."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu") >= share


def _native_dropout(values, share, train):
    share = 0.0 if train is False else share
    return torch.ops.simulated.dropout(values, share, draw_seed(values.device))


def _drop(values, share, seed):
    mask = kept(values.shape, share, seed)
    return values * mask * (1 / (1 - share) if share < 1 else 0), mask
