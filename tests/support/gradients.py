"""LoRA on any model, and the comparison of its gradients."""

import copy
import re
import zlib

import peft
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.training.example import Example
from layerfeed.training.step.backprop import Backprop
from layerfeed.training.targets import names_for_peft
from tests.support.checkpoints import IDS

# A Llama that is nearly all blocks, and the bytes of one of them.
DEEP = {"num_hidden_layers": 32, "vocab_size": 32}
BLOCK = (3 * 160 + 3 * 64) * 64 * 4
# PEFT refuses these in Mamba's layers, which use their weights without calling them.
_NEVER_CALLED = re.compile(r"(mixer|mamba)\.(out_proj|dt_proj)$")


def add_lora(model, dropout=0.0, only="."):
    """Adapt each linear layer but the head. Its numbers follow from its name, and are not zero."""
    head = model.get_output_embeddings()
    names = [
        name
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
        if module is not head and re.search(only, name) and not _NEVER_CALLED.search(name)
    ]
    config = peft.LoraConfig(r=2, lora_dropout=dropout, target_modules=names_for_peft(model, names))
    peft.inject_adapter_in_model(config, model)
    for name, weight in trainable(model).items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        weight.data = (torch.randn(weight.shape, generator=generator) * 0.05).to(weight.device)
    return model


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def take_gradients(model):
    found = {
        name: each.grad.cpu() for name, each in trainable(model).items() if each.grad is not None
    }
    model.zero_grad()
    return found


def loss_of(model, ids=IDS, reduction="mean"):
    ids = ids.to(model.device)
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1].flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction=reduction)


def gradients_of(model, ids=IDS, seed=0):
    torch.manual_seed(seed)
    loss_of(model, ids).backward()
    return take_gradients(model)


def assert_same_gradients(found, expected, share=1e-4):
    """Each is compared at its own scale, unless it is so small that it is only rounding."""
    assert found.keys() == expected.keys()
    largest = max(each.abs().max().item() for each in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        scale = max(gradient.abs().max().item(), largest / 100)
        torch.testing.assert_close(
            found[name],
            gradient,
            rtol=0,
            atol=share * scale,
            msg=lambda why, name=name: f"{name}: {why}",
        )


def checkpoint(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    return model.train()


def note_reads_on_demand(monkeypatch):
    """A list that gets the name of each unit that is asked for before its read has been started."""
    names, get = [], HostQueue.get

    def noting(queue, unit, *others):
        if unit not in queue._reads:
            names.append(unit.name)
        return get(queue, unit, *others)

    monkeypatch.setattr(HostQueue, "get", noting)
    return names


def examples(rows):
    """Rows of ids, of which each but the first is a target."""
    return [Example(ids, torch.arange(len(ids)) > 0) for ids in rows]


def step_of(model, rows, tokens_at_once=None, seed=0):
    """The mean loss and the gradients of a step of `finetune`."""
    step = Backprop(model)
    step.tokens_at_once = tokens_at_once or step.tokens_at_once
    targets = sum(int(row.is_target.sum()) for row in rows)
    loss = step.accumulate(rows, scale=1 / targets, seed=seed)
    return loss / targets, take_gradients(model)


def plain_step_of(loaded, rows):
    """The same from one row at a time, with all of its logits."""
    targets = sum(int(row.is_target.sum()) for row in rows)
    total = 0.0
    for ids, is_target in rows:
        loss = loss_of(loaded, ids[None], "none")[is_target[1:].to(loaded.device)].sum() / targets
        loss.backward()
        total += loss.item()
    return total, take_gradients(loaded)


def assert_same_step(found, expected, share=1e-4):
    assert found[0] == pytest.approx(expected[0], rel=share)
    assert_same_gradients(found[1], expected[1], share)


def ragged(*lengths):
    """Rows of these lengths, with a few tokens here and there that are not targets."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 250, (length,), generator=generator) for length in lengths]
    return [Example(ids, torch.arange(len(ids)) % 4 > 0) for ids in rows]


@torch.no_grad()
def expanded(model):
    """A loaded float32 model that holds the values of a streamed model's weights."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    plain = type(model).__base__(config).float().eval()
    plain.load_state_dict({name: each.clone().cpu() for name, each in model.state_dict().items()})
    return plain
