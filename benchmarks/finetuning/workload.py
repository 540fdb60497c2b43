"""The work that every side does: the same rows in each step, and the same adapter and optimizer."""

import math
from pathlib import Path
from typing import Any, TypedDict

from benchmarks import harness

RANK = 16
ALPHA = 32
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LEARNING_RATE = 2e-4  # It falls in a line. layerfeed would warm up only in a far longer job.
MAX_GRADIENT_NORM = 1.0
SEED = 0


class Workload(TypedDict):
    """`rows` are the `texts` as tokens, each with the end token. `folder` has the model."""

    folder: str
    texts: list[str]
    rows: list[list[int]]
    steps: int


def from_opticks(folder: Path, rows: int, row_tokens: int, steps: int) -> Workload:
    """Passages of Newton's Opticks with exactly this many tokens, so that no side has to pad."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    book = (harness.ROOT / "benchmarks" / "opticks.txt").read_text(encoding="utf-8")
    ids = tokenizer.encode(book, verbose=False)
    workload = Workload(folder=str(folder), texts=[], rows=[], steps=steps)
    start = 0
    while len(workload["rows"]) < rows:
        passage = ids[start : start + row_tokens - 1]
        if len(passage) < row_tokens - 1:
            raise SystemExit(f"The book is too short for {rows} rows of {row_tokens} tokens.")
        text = tokenizer.decode(passage)
        if tokenizer.encode(text) == passage:
            workload["texts"].append(text)
            workload["rows"].append([*passage, tokenizer.eos_token_id])
            start += len(passage)
        else:  # Cut at this place, the text is split into other tokens.
            start += 1
    return workload


def draw_adapter(model: Any) -> None:
    """Give a peer's adapter the first weights that layerfeed draws, so that the losses agree."""
    import torch

    generator = torch.Generator().manual_seed(SEED)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            torch.nn.init.kaiming_uniform_(parameter, math.sqrt(5), generator=generator)
        elif ".lora_B." in name:
            torch.nn.init.zeros_(parameter)


def step_tokens(workload: Workload) -> int:
    return sum(map(len, workload["rows"]))


def step_targets(workload: Workload) -> int:
    """Every token but the first of each row is predicted."""
    return step_tokens(workload) - len(workload["rows"])
