"""PEFT with gradient checkpointing in a plain loop, on a loaded, offloaded or streamed model."""

import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks import harness
from benchmarks.finetuning.recorder import Record, Recorder, bytes_from_disk
from benchmarks.finetuning.workload import (
    ALPHA,
    LEARNING_RATE,
    MAX_GRADIENT_NORM,
    RANK,
    TARGETS,
    Workload,
    draw_adapter,
)


def in_ram(workload: Workload, rows_at_once: int) -> Record:
    from transformers import AutoModelForCausalLM

    model = _with_adapter(AutoModelForCausalLM.from_pretrained(workload["folder"]))
    return _train(model, workload, rows_at_once, Recorder(lambda: 0))


def streamed(workload: Workload, budget: str, rows_at_once: int) -> Record:
    from layerfeed import AutoModel

    def forget() -> None:
        harness.empty_page_cache(workload["folder"])

    base = AutoModel.from_pretrained(workload["folder"], device="cpu", host_memory=budget)
    recorder = Recorder(lambda: base.feed.stats().bytes_read)
    return _train(_with_adapter(base), workload, rows_at_once, recorder, forget)


def offloaded(workload: Workload, budget: str, rows_at_once: int, repair: bool) -> Record:
    """Over accelerate's disk offload.

    The page cache is emptied before each pass, or it would hold the model beyond the budget. Pages
    that the process keeps mapped stay, so they count in its RSS and not in its reads.
    """
    from transformers import AutoModelForCausalLM

    def forget() -> None:
        harness.empty_page_cache(workload["folder"], work)

    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        base = AutoModelForCausalLM.from_pretrained(
            workload["folder"], device_map="auto", max_memory={"cpu": budget}, offload_folder=work
        )
        if "disk" not in base.hf_device_map.values():
            raise RuntimeError("accelerate offloaded nothing.")
        model = _with_adapter(base)
        if repair:
            _keep_adapter_in_ram(model)
        return _train(model, workload, rows_at_once, Recorder(bytes_from_disk), forget)


def _keep_adapter_in_ram(model: Any) -> None:
    """PEFT puts the adapter of an offloaded layer on the meta device, where it cannot train."""
    from accelerate.hooks import remove_hook_from_module
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for matrices in (layer.lora_A, layer.lora_B):
                remove_hook_from_module(matrices, recurse=True)
                matrices.to_empty(device="cpu")


def _with_adapter(base: Any) -> Any:
    import peft

    base.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        r=RANK, lora_alpha=ALPHA, target_modules=TARGETS, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(base, config).train()


def _train(
    model: Any,
    workload: Workload,
    rows_at_once: int,
    recorder: Recorder,
    before_pass: Callable[[], None] = lambda: None,
) -> Record:
    import torch

    draw_adapter(model)
    rows = torch.tensor(workload["rows"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, workload["steps"])
    recorder.start()
    for _ in range(workload["steps"]):
        for ids in rows.split(rows_at_once):
            before_pass()
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss * len(ids) / len(rows)
            before_pass()
            loss.backward()
            recorder.add_loss(loss.item())
        torch.nn.utils.clip_grad_norm_(trained, MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return recorder.record(workload["steps"])
