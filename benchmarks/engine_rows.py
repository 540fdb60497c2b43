"""The rows of the engine's benchmarks, and layerfeed's run of them, watched from one layer."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.harness import PROMPT_IDS, empty_page_cache

if TYPE_CHECKING:  # An earlier commit runs this file too, and lacks some of these.
    import torch

    from layerfeed import Completion
    from layerfeed.models.running.streamed_model import StreamedModel

BUDGET = "100MB"
# SmolLM2 never writes `<empty_output>`. As the only end token, it lets each row reach its limit.
UNUSED_TOKEN = 16
WARM_UP_PROMPTS = [[*PROMPT_IDS, token] for token in range(1000, 1008)]


class Rows(NamedTuple):
    """Prompts, and the number of tokens that each must be given."""

    prompts: list[list[int]]
    limits: list[int]

    def part(self, start: int, count: int) -> "Rows":
        return Rows(self.prompts[start : start + count], self.limits[start : start + count])

    def check(self, side: str, replies: list[list[int]]) -> None:
        """End the benchmark if a side has done other work than it was asked to."""
        if [len(reply) for reply in replies] != self.limits:
            raise SystemExit(f"{side} did not give each row its number of tokens.")


def passages(folder: Path, lengths: Sequence[int]) -> list[list[int]]:
    """Successive pieces of Newton's Opticks, with these numbers of tokens."""
    from tokenizers import Tokenizer

    text = Path(__file__).with_name("opticks.txt").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if sum(lengths) > len(ids):
        raise SystemExit(f"The text has only {len(ids):,} tokens. Ask for fewer rows.")
    pieces = []
    for length in lengths:
        pieces.append(ids[:length])
        del ids[:length]
    return pieces


def prefixed_rows(folder: Path, count: int) -> Rows:
    """Each has the same 350 tokens, then 20 of its own, and gets 8 new ones."""
    prefix, *endings = passages(folder, [350] + [20] * count)
    return Rows([prefix + ending for ending in endings], [8] * count)


def ragged_rows(folder: Path, count: int, longest: int) -> Rows:
    """Each has a prompt of 8 to 16 tokens, and ends after 4 to `longest` new ones."""
    generator = random.Random(0)
    lengths = [generator.randint(8, 16) for _ in range(count)]
    limits = [generator.randint(4, longest) for _ in range(count)]
    return Rows(passages(folder, lengths), limits)


class LayerWatch:
    """Counts what goes into one decoder layer, padding included, for each pass that reaches it."""

    def __init__(self, model: "StreamedModel") -> None:
        self.tokens_by_pass: dict[int, list[int]] = {}
        self.arrivals: list[float] = []
        self._feed = model.feed
        layers = model.model.layers
        # At either end of the model, a call might be counted with the neighbouring pass.
        middle = layers[len(layers) // 2]
        self.hook = middle.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, _: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        number = self._feed.stats().passes
        if number not in self.tokens_by_pass:
            self.tokens_by_pass[number] = []
            self.arrivals.append(time.perf_counter())
        self.tokens_by_pass[number].append(hidden.shape[:-1].numel())


def open_model(folder: str) -> "StreamedModel":
    """Open it in the budget, and do the imports and the compiling that a first call would."""
    from layerfeed import AutoModel, generate_batch

    empty_page_cache(folder)
    model = AutoModel.from_pretrained(folder, device="cpu", host_memory=BUDGET)
    generate_batch(model, WARM_UP_PROMPTS, max_new_tokens=2)
    return model


def watched(model: "StreamedModel", work: Callable[[], list["Completion"]]) -> dict[str, Any]:
    """Time the work. `calls` in the result lists, for each pass, the tokens of each call."""
    watch = LayerWatch(model)
    passes_before = model.feed.stats().passes
    began = time.perf_counter()
    completions = work()
    ended = time.perf_counter()
    watch.hook.remove()
    second_pass = watch.arrivals[1] if watch.arrivals[1:] else ended
    return {
        "seconds": ended - began,
        "decoding_seconds": ended - second_pass,
        "passes": model.feed.stats().passes - passes_before,
        "calls": list(watch.tokens_by_pass.values()),
        "replies": [completion.token_ids for completion in completions],
        "texts": [completion.text for completion in completions],
        "reasons": [completion.finish_reason for completion in completions],
    }


def with_one_limit(folder: str, prompts: list[list[int]], limit: int) -> dict[str, Any]:
    """Run rows through the public interface alone, so that an earlier commit can too."""
    from layerfeed import generate_batch

    model = open_model(folder)
    options = {"max_new_tokens": limit, "eos_token_id": UNUSED_TOKEN}
    return watched(model, lambda: generate_batch(model, prompts, **options))


def with_own_limits(folder: str, prompts: list[list[int]], limits: list[int]) -> dict[str, Any]:
    """Run rows as `generate_batch` does, but with a limit for each, as in a job."""
    from layerfeed.batch.generating import Generating
    from layerfeed.batch.options.sampling import Sampling
    from layerfeed.batch.rows import Row
    from layerfeed.batch.runner import run_in_order

    model = open_model(folder)
    greedy = Sampling.parse({})
    rows = [Row(index, ids, limits[index], greedy) for index, ids in enumerate(prompts)]
    shared = {"eos_token_id": UNUSED_TOKEN}
    return watched(model, lambda: run_in_order(model, Generating(model, shared), rows))
