"""Short runs of Trainer and of TRL's trainers, written as those libraries' manuals write them."""

import datasets
import peft
import torch
import transformers
import trl
from safetensors.torch import load_file

from layerfeed.weights.streamed import Streamed
from tests.support.checkpoints import reference, weight_bytes, write_llama, write_tokenizer
from tests.support.quantized import MOE, WIDE, write_bnb, write_compressed

WORDS = ["soup is hot", "the sky is blue today", "ice melts", "cats sleep a lot"] * 2
ROWS = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(3, 259, (8, 12), generator=torch.Generator().manual_seed(0)).tolist()
]
ARGUMENTS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,  # Or a gradient that is all rounding would make a full step.
    "bf16": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}
ADAPTER = "adapter_model.safetensors"
# PEFT warns of much that it does, and transformers is renaming its checkpointing.
USUAL_WARNINGS = ("ignore::UserWarning:peft", "ignore:.*gradient_checkpointing:FutureWarning")
datasets.disable_progress_bars()


class Bases:
    """A checkpoint of each kind, which is written when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, kind):
        folder = self.folder / kind
        if not folder.exists():
            write_tokenizer(self._write(kind, folder))
        return folder / "quantized" if kind in ("nf4", "int4") else folder

    def loaded(self, kind, streamed):
        """transformers' model. For a quantized one, it has the values that `streamed` expands."""
        if kind not in ("nf4", "int4"):
            return reference(self[kind], use_kernels=False).to(streamed.device)
        model = reference(self.folder / kind / "plain", use_kernels=False)
        model.load_state_dict({name: each.clone() for name, each in streamed.state_dict().items()})
        model.config.name_or_path = streamed.name_or_path  # TRL finds the tokenizer by it.
        return model.to(streamed.device)

    def compare(self, open_model, folder, kind, train, *, half=False, edits=False, **options):
        """Runs `train(model, folder)` on both models. Gives the streamed one's reads of it."""
        model = open_model(self[kind], **options)
        assert not getattr(model, "use_kernels", False)  # `train()` would fetch them from the Hub.
        expected = train(self.loaded(kind, open_model(self[kind])), folder / "loaded")
        before = recipes(model)
        found = train(model, folder / "streamed")
        assert_same(found, expected, half=half or kind == "bfloat16")
        assert edits or recipes(model) == before
        return model.feed.stats().bytes_read / weight_bytes(self[kind])

    def _write(self, kind, folder):
        if kind == "nf4":
            return write_bnb(folder, dtype=torch.float32)
        if kind == "int4":
            return write_compressed(folder, "W4A16")
        if kind == "mixture":
            return write_llama(folder, **MOE)
        return write_llama(folder, dtype=getattr(torch, kind), **WIDE)


def lora(**fields):
    usual = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"]}
    return peft.LoraConfig(**usual | fields)


def adapted(model, config=None):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config or lora())


def checkpointing(reentrant):
    return {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }


def trainer(model, folder, **options):
    usual = ARGUMENTS | {"use_cpu": model.device.type == "cpu"}
    arguments = transformers.TrainingArguments(folder, **usual | options)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:2])


def sft_trainer(model, folder, tokenizer=None, **options):
    usual = ARGUMENTS | {"use_cpu": model.device.type == "cpu"}
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, **usual | options),
        train_dataset=datasets.Dataset.from_dict({"text": WORDS}),
        processing_class=tokenizer,
        peft_config=lora(),
    )


def dpo_trainer(model, folder, **options):
    usual = ARGUMENTS | {"use_cpu": model.device.type == "cpu"}
    pairs = {"prompt": ["Say: "] * len(WORDS), "chosen": WORDS, "rejected": WORDS[::-1]}
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(folder, **usual | options),
        train_dataset=datasets.Dataset.from_dict(pairs),
        peft_config=lora(),
    )


# Each with the most reads of the model in its two steps. TRL's checkpointing reads a block again
# if it does not fit in the ring, and DPO has a pass for its reference.
TOOLS = {
    "Trainer": (lambda model, folder: trainer(adapted(model), folder), 4.5),
    "SFTTrainer": (sft_trainer, 6.5),
    "DPOTrainer": (dpo_trainer, 8.5),
}


def trained(trainer, **options):
    """The tensors of the adapter that it saves."""
    trainer.train(**options)
    trainer.save_model()
    return load_file(f"{trainer.args.output_dir}/{ADAPTER}")


def assert_same(found, expected, *, half=False):
    """`half` allows for 16 bits, and then compares the direction in which LoRA has moved."""
    assert found.keys() == expected.keys()
    moved = [name for name in expected if "lora_B" in name]
    assert all(expected[name].any() for name in moved)
    if not half:
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
        return
    ours, theirs = (torch.cat([each[n].flatten() for n in moved]) for each in (found, expected))
    assert (ours - theirs).norm() < 0.15 * theirs.norm()


def recipes(model):
    """They change if a weight is cast, replaced or edited, which would keep it in memory."""
    weights = [each for each in model.parameters() if isinstance(each, Streamed)]
    assert weights
    return {weight.state.name: id(weight.state.recipe) for weight in weights}
