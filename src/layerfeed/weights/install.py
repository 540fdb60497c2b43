"""Putting tensors in the place of a model's placeholders."""

from collections.abc import Callable
from functools import partial

import torch

from layerfeed.weights import short_way
from layerfeed.weights.autograd import untracked
from layerfeed.weights.copying import UnlessCopied
from layerfeed.weights.partition import Partition
from layerfeed.weights.provider import WeightProvider
from layerfeed.weights.recipes.recording import Placeholder
from layerfeed.weights.specs import Piece, WeightSpec, tensor_slots
from layerfeed.weights.state import WeightState
from layerfeed.weights.streamed import Streamed


def install_streamed(
    model: torch.nn.Module,
    weights: dict[int, WeightSpec],
    partition: Partition,
    provider: WeightProvider,
) -> None:
    """Make each of the weights a `Streamed` tensor."""

    def streamed(spec: WeightSpec) -> torch.Tensor:
        pieces = partition.pieces.get(spec) or [Piece(spec.recipe)]
        return Streamed.of(WeightState(provider, spec, pieces))

    replace_placeholders(model, weights, streamed, provider.device)
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            short_way.install(module)
    for name, piece in partition.entries.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, torch.nn.ModuleList):
            hook = UnlessCopied(partial(_wait_before_block, provider, piece))
            model.get_submodule(name).register_forward_pre_hook(hook)


def _wait_before_block(provider: WeightProvider, first: Piece, *_: object) -> None:
    """Requests that wait at the start of a block hold fewer activations than those inside it."""
    scheduler = provider.pipeline.scheduler
    if not (scheduler.is_shared and scheduler.in_pass()):
        return
    # Once its unit is converted there is nothing to wait for, and an edit may replace the piece.
    residency = provider.pipeline.residency
    if first.unit and residency.converts(first.unit) and first.unit in residency:
        return
    with untracked():
        if first.blocks:
            provider.borrow_blocks(first, first.blocks)  # `borrow` would expand it.
        else:
            provider.borrow(first)


def replace_placeholders(
    model: torch.nn.Module,
    weights: dict[int, WeightSpec],
    make: Callable[[WeightSpec], torch.Tensor],
    device: torch.device,
) -> None:
    """Replace each weight by what `make` gives, and move the other tensors to the device."""

    def replacement(old: torch.Tensor) -> torch.Tensor:
        new = old.detach()
        if spec := weights.get(id(old)):
            new = make(spec).t() if spec.is_transposed else make(spec)
        elif not new.is_meta:
            new = new.to(device)
        if isinstance(old, torch.nn.Parameter):
            return torch.nn.Parameter(new, requires_grad=False)
        return new

    replacements: dict[int, torch.Tensor] = {}
    originals = []  # Holding them keeps their ids from being reused.
    for module in model.modules():
        for table, name, old in tensor_slots(module):
            if id(old) not in replacements:
                originals.append(old)
                replacements[id(old)] = replacement(old)
            table[name] = replacements[id(old)]

    # A plain attribute may be a weight's second name, or be derived from one while loading.
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Placeholder):
                known = replacements.get(id(value))
                vars(module)[name] = value.read().to(device) if known is None else known
