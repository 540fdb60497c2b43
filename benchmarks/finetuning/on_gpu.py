"""Steps of LoRA on a CUDA device, streamed and loaded, for `benchmarks.gpu`.

The GPU machine may lack PEFT, which `layerfeed.finetune` needs. So both sides get the same few
lines of LoRA, and layerfeed's side is the `Backprop` that runs the steps of `finetune`.
"""

import gc
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.finetuning.workload import ALPHA, LEARNING_RATE, RANK, SEED, TARGETS
from layerfeed.api.options import parse_options
from layerfeed.training.example import Example
from layerfeed.training.step.backprop import Backprop
from layerfeed.training.step.opening import open_for_training

STEPS = 2
LOSS_TOLERANCE = 0.02
Figures = dict[str, Any]


class Lora(nn.Module):
    """What PEFT computes for a float32 adapter without dropout."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False).cuda()
        self.up = nn.Linear(RANK, base.out_features, bias=False).cuda()
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        change = self.up(self.down(inputs.float())) * (ALPHA / RANK)
        return (self.base(inputs) + change).to(inputs.dtype)


def add_lora(model: nn.Module) -> list[nn.Parameter]:
    torch.manual_seed(SEED)
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in TARGETS:
            model.set_submodule(name, Lora(module))
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def take_steps(trained: list[nn.Parameter], backward: Callable[[], float]) -> Figures:
    """The time is that of the last step. `backward` returns the mean loss."""
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0)
    losses = []
    for _ in range(STEPS):
        began = time.perf_counter()
        losses.append(backward())
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "losses": losses, "peak": torch.cuda.max_memory_allocated()}


def streamed(folder: str, ids: Tensor, host_memory: int, device_memory: int) -> Figures:
    options = {"device": "cuda", "host_memory": host_memory, "device_memory": device_memory}
    model = open_for_training(*parse_options(folder, options))
    rows = [Example(row, torch.arange(len(row)) > 0) for row in ids]
    targets = ids[:, 1:].numel()
    read_before = []

    def backward() -> float:
        harness.empty_page_cache(folder)
        read_before.append(model.feed.stats().bytes_read)
        return backprop.accumulate(rows, scale=1 / targets, seed=SEED) / targets

    with model.feed:
        trained = add_lora(model)
        backprop = Backprop(model, reserved=3 * sum(each.nbytes for each in trained))
        figures = take_steps(trained, backward)
        return figures | {"bytes_read": model.feed.stats().bytes_read - read_before[-1]}


def loaded(folder: str, ids: Tensor) -> Figures:
    """With gradient checkpointing, and all the rows in one batch."""
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False).cuda().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = ids.cuda()

    def backward() -> float:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.item()

    return take_steps(add_lora(model), backward)


def compare(
    folder: str, weights: int, memory: int, shape: tuple[int, int]
) -> dict[str, Figures | str]:
    """Each side's figures, or the reason why this machine cannot run it."""
    ids = torch.randint(3, 320, shape, generator=torch.Generator().manual_seed(SEED))

    def in_ram() -> Figures | str:
        if psutil.virtual_memory().available < weights + 2 * memory:
            return f"it needs {(weights + 2 * memory) / 1e9:.0f} GB of free RAM"
        return streamed(folder, ids, weights + memory, memory)

    def on_the_device() -> Figures | str:
        try:
            return loaded(folder, ids)
        except torch.OutOfMemoryError:
            return "it does not fit on the device"

    sides = {
        "loaded": on_the_device,
        "RAM": in_ram,
        "disk": lambda: streamed(folder, ids, memory, memory),
    }
    results = {}
    for name, side in sides.items():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        results[name] = side()
    _check_losses({name: each["losses"] for name, each in results.items() if type(each) is dict})
    return results


def _check_losses(losses: dict[str, list[float]]) -> None:
    table = torch.tensor(list(losses.values()))
    if not torch.allclose(table, table[0], rtol=LOSS_TOLERANCE):
        raise SystemExit(f"The sides' losses differ: {losses}")
    if not (table[:, -1] < table[:, 0]).all():
        raise SystemExit(f"A loss did not fall: {losses}")
