"""Small fine-tuning jobs, and ways to watch and to stop them."""

import contextlib
import itertools
import json

import peft
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import layerfeed
from tests.support.checkpoints import IDS, reference, write_llama, write_tokenizer

TEXTS = [f"Row {number} says {'la' * number}." for number in range(5)]
# Six steps, of which every third has one row.
OPTIONS = {"rank": 4, "learning_rate": 1e-2, "epochs": 2, "rows_per_step": 2, "dropout": 0.1}
FINISHED = ["adapter_config.json", "adapter_model.safetensors", "layerfeed-finetune.json"]


def write_small(folder, **fields):
    write_tokenizer(write_llama(folder, **{"num_hidden_layers": 2} | fields))
    return folder


def write_rows(path, texts=TEXTS):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def train(source, data, output, **options):
    layerfeed.finetune(source, data, output, **{"device": "cpu"} | OPTIONS | options)
    return output


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def weights_of(adapter):
    return load_file(adapter / "adapter_model.safetensors")


def config_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


def assert_same(adapter, other):
    torch.testing.assert_close(weights_of(adapter), weights_of(other), rtol=0, atol=0)


@torch.no_grad()
def logits_with(adapter, base):
    """Those of plain transformers and PEFT."""
    return peft.PeftModel.from_pretrained(reference(base), adapter)(input_ids=IDS).logits


def stop():
    raise KeyboardInterrupt


@contextlib.contextmanager
def at_update(number, action):
    """Call `action` at the end of the optimizer's update of this number, which counts from 1."""
    numbers = itertools.count(1)

    def hook(*_):
        if next(numbers) == number:
            action()

    with register_optimizer_step_post_hook(hook):
        yield


@contextlib.contextmanager
def during_step(number, action):
    """Call `action` once, while the step of this number computes. It cannot be the first."""
    is_due = []

    def hook(*_):
        if is_due and is_due.pop():
            action()

    with (
        at_update(number - 1, lambda: is_due.append(True)),
        torch.nn.modules.module.register_module_forward_hook(hook),
    ):
        yield
