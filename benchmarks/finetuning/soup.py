"""Soup's command line, with its layers streamed from the disk, and with its steps watched."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.finetuning.recorder import Record, Recorder, bytes_from_disk
from benchmarks.finetuning.workload import (
    ALPHA,
    LEARNING_RATE,
    MAX_GRADIENT_NORM,
    RANK,
    SEED,
    TARGETS,
    Workload,
    draw_adapter,
)

VERSION = "0.77.0"


def python() -> str:
    """Soup needs an older TRL than the tests do, so it has an environment of its own."""
    return harness.peer_python("soup", f"soup-cli[train]=={VERSION}")


def train(workload: Workload, rows_at_once: int, in_bf16: bool) -> Record:
    """On a CPU, Soup converts the model to float32. No option stops that, so `in_bf16` patches it.

    The time of that conversion is not counted.
    """
    with tempfile.TemporaryDirectory(dir=harness.WORK) as work, contextlib.chdir(work):
        # It keeps its copy of the model, and a log of its runs, in the home folder.
        os.environ.update(HOME=work, HF_HUB_OFFLINE="1")
        from soup_cli.cli import app
        from soup_cli.utils import layer_stream

        if in_bf16:
            layer_stream.resolve_stream_dtype = lambda *_: "bfloat16"
        recorder = _watch_trainer(work)
        _write_job(workload, rows_at_once)
        app(["--no-telemetry", "train", "--config", "soup.yaml", "--yes"], standalone_mode=False)
        return recorder.record(workload["steps"])


def _watch_trainer(work: str) -> Recorder:
    from transformers import Trainer

    recorder = Recorder(bytes_from_disk)
    run, training_step = Trainer.train, Trainer.training_step

    def run_from_our_start(self: Trainer, *arguments: Any, **options: Any) -> Any:
        draw_adapter(self.model)
        return run(self, *arguments, **options)

    def watched_step(*arguments: Any, **options: Any) -> Any:
        recorder.start()
        harness.empty_page_cache(work)
        loss = training_step(*arguments, **options)
        recorder.add_loss(loss.item())
        return loss

    Trainer.train = run_from_our_start
    Trainer.training_step = watched_step
    return recorder


def _write_job(workload: Workload, rows_at_once: int) -> None:
    """It is given tokens, since it fine-tunes only on chats and not on plain text."""
    from datasets import Dataset

    rows = workload["rows"]
    columns = {"input_ids": rows, "labels": rows, "attention_mask": [[1] * len(r) for r in rows]}
    Dataset.from_dict(columns).save_to_disk("tokens")
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    data = {
        "train": "rows.jsonl",
        "format": "pre_tokenized",
        "tokenized_path": "tokens",
        "val_split": 0,
        "max_length": max(64, len(rows[0])),  # It accepts no lower limit.
    }
    training = {
        "stream_layers": True,
        "stream_source": "disk",
        "stream_disk_kind": "nvme",  # Otherwise it refuses a disk that it finds too slow.
        "quantization": "none",
        "lora": {"r": RANK, "alpha": ALPHA, "dropout": 0, "target_modules": TARGETS},
        "epochs": workload["steps"],
        "batch_size": rows_at_once,
        "gradient_accumulation_steps": len(rows) // rows_at_once,
        "lr": LEARNING_RATE,
        "scheduler": "linear",
        "warmup_ratio": 0,
        "weight_decay": 0,
        "max_grad_norm": MAX_GRADIENT_NORM,
        "seed": SEED,
    }
    job = {"base": workload["folder"], "task": "sft", "data": data, "training": training}
    Path("soup.yaml").write_text(json.dumps(job | {"output": "adapter"}))  # JSON is also YAML.
