"""The batch engine, on SmolLM2-360M from the local disk in 100 MB unless a part says otherwise.

`python -m benchmarks.engine [NAME ...]` runs the parts that are named, or else all of `PARTS`.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import batch, earlier_commit, engine_kill, engine_peers, harness
from benchmarks.engine_rows import (
    WARM_UP_PROMPTS,
    Rows,
    open_model,
    prefixed_rows,
    ragged_rows,
    watched,
    with_one_limit,
    with_own_limits,
)
from benchmarks.harness import report, run_apart

EARLIER_COMMIT = "ae5d6c3"  # It ran each micro-batch as a `generate` of its own.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "kind": {"enum": ["place", "food", "plant", "object", "game"]},
        "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["name", "kind", "rating"],
    "additionalProperties": False,
}
SCHEMA_LIMIT = 64
NARROW_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
CHUNK = 256


def distinct_tokens(prompts: list[list[int]], replies: list[list[int]]) -> int:
    """The fewest tokens that must be computed. No row's last token goes through the model."""
    nodes: dict[tuple[int, int], int] = {}  # A trie, from a node and a token to the next node.
    for prompt, reply in zip(prompts, replies, strict=True):
        node = -1
        for token in prompt + reply[:-1]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def tokens_in(calls: list[list[int]]) -> int:
    return sum(map(sum, calls))


def run_prefixed(name: str, source: Path, folder: Path, rows: Rows) -> dict[str, Any]:
    setup = earlier_commit.importing_from(source)
    run = run_apart(with_one_limit, folder, rows.prompts, rows.limits[0], setup=setup)
    rows.check(name, run["replies"])
    figure = f"{run['seconds']:.1f} s, {run['passes']} passes, {tokens_in(run['calls']):,} tokens"
    report(f"{len(rows.prompts)} rows with one prefix, {name}", figure)
    return run


def shared_prefix(size: str = "360M", count: int = 256) -> None:
    """This checkout runs on both sides of the earlier commit, since the machine's speed drifts."""
    folder = harness.smollm(size)
    rows = prefixed_rows(folder, count)
    first = run_prefixed("now", harness.ROOT / "src", folder, rows)
    distinct = distinct_tokens(rows.prompts, first["replies"])
    ratio = tokens_in(first["calls"]) / distinct
    report(f"  against {distinct:,} distinct tokens", f"{ratio:.3f}x", "1.25x", ratio <= 1.25)

    with tempfile.TemporaryDirectory() as work:
        source = earlier_commit.export(EARLIER_COMMIT, Path(work))
        earlier = run_prefixed(f"at {EARLIER_COMMIT}", source, folder, rows)
    second = run_prefixed("now", harness.ROOT / "src", folder, rows)
    gain = earlier["seconds"] / statistics.mean([first["seconds"], second["seconds"]])
    report(f"  speed against {EARLIER_COMMIT}", f"{gain:.1f}x", "5x", gain >= 5)


def ragged_endings(size: str = "360M", count: int = 256, longest: int = 64) -> None:
    """Every pass but the first counts as decoding, so a late prefill counts against the engine."""
    folder = harness.smollm(size)
    rows = ragged_rows(folder, count, longest)
    run = run_apart(with_own_limits, folder, *rows)
    rows.check("layerfeed", run["replies"])
    figure = f"{run['seconds']:.1f} s, {run['passes']} passes"
    report(f"{count} rows that end after {min(rows.limits)} to {max(rows.limits)} tokens", figure)

    decoding = run["calls"][1:]
    decoded = count + tokens_in(decoding)  # The prefill gives each row its first token.
    kept = sum(rows.limits)
    name = f"  {decoded:,} tokens decoded, against {kept:,} kept"
    report(name, f"{decoded / kept:.3f}x", "1.1x", decoded <= 1.1 * kept)
    most_calls = max(map(len, decoding))
    report("  most calls of a layer in a decoding pass", str(most_calls), "2", most_calls <= 2)


def with_schema(folder: str, prompts: list[list[int]]) -> dict[str, Any]:
    from layerfeed import generate_batch

    model = open_model(folder)
    generate_batch(model, WARM_UP_PROMPTS, max_new_tokens=2, json_schema={"type": "object"})
    options = {"max_new_tokens": SCHEMA_LIMIT, "json_schema": SCHEMA}
    return watched(model, lambda: generate_batch(model, prompts, **options))


def schema_prompts(folder: Path, count: int) -> list[list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    things = batch.THINGS
    texts = [f"Item {n} is {things[n % len(things)]}. In JSON:\n" for n in range(count)]
    return [tokenizer.encode(text).ids for text in texts]


def is_valid(text: str) -> bool:
    import jsonschema

    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def report_validity(run: dict[str, Any]) -> None:
    endings = zip(run["texts"], run["reasons"], strict=True)
    finished = [text for text, reason in endings if reason == "stop"]
    valid = sum(map(is_valid, finished))
    name = f"  valid, of the {len(finished)} rows that finished"
    report(name, str(valid), "all", 0 < valid == len(finished))


def report_token_time(name: str, run: dict[str, Any]) -> None:
    tokens = sum(map(len, run["replies"]))
    report(name, f"{1000 * run['seconds'] / tokens:.2f} ms/token, {run['passes']} passes")


def schema(size: str = "360M", count: int = 200, rounds: int = 2) -> None:
    """Each row of free text has the prompt and the number of tokens of one with the schema."""
    folder = harness.smollm(size)
    prompts = schema_prompts(folder, count)
    constrained_runs = []
    free_runs = []
    for _ in range(rounds):
        constrained = run_apart(with_schema, folder, prompts)
        report_token_time(f"{count} rows with a schema", constrained)
        report_validity(constrained)
        constrained_runs.append(constrained)

        rows = Rows(prompts, [len(reply) for reply in constrained["replies"]])
        free = run_apart(with_own_limits, folder, *rows)
        rows.check("Free text", free["replies"])
        report_token_time(f"free text, with as many tokens ({sum(rows.limits):,})", free)
        free_runs.append(free)

    # The prefill costs both the same, and so could hide some of the difference.
    for name, key in (("in all", "seconds"), ("after the prefill", "decoding_seconds")):
        ratio = sum(run[key] for run in constrained_runs) / sum(run[key] for run in free_runs)
        report(f"  time against free text, {name}", f"{ratio:.2f}x", "1.1x", ratio <= 1.1)


def write_narrow_model(folder: str, tokenizer_folder: str, positions: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": positions}
    config = AutoConfig.for_model("llama", **NARROW_SHAPE, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)


def first_token(folder: str, length: int, chunk: int | None) -> dict[str, Any]:
    """Prefill through `generate` in chunks of this size, or with None through `generate_batch`."""
    import torch

    from layerfeed import AutoModel, generate_batch

    options = {"device": "cpu", "host_memory": "min", "attn_implementation": "eager"}
    model = AutoModel.from_pretrained(folder, **options)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, model.config.vocab_size, (1, length), generator=generator)
    began = time.perf_counter()
    if chunk:
        sequences = model.generate(ids, max_new_tokens=1, do_sample=False, prefill_chunk_size=chunk)
        token = int(sequences[0, -1])
    else:
        [completion] = generate_batch(model, ids.tolist(), max_new_tokens=1)
        [token] = completion.token_ids
    return {
        "seconds": time.perf_counter() - began,
        "passes": model.feed.stats().passes,
        "peak": harness.peak_rss(),
        "token": token,
    }


def long_prompt(length: int = 32_000) -> None:
    """The peak is that of the whole process, with its imports."""
    tokens = set()
    tokenizer_folder = harness.smollm("135M")
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        run_apart(write_narrow_model, folder, tokenizer_folder, length + 1)
        for name, chunk in (("generate_batch", None), (f"generate in chunks of {CHUNK}", CHUNK)):
            run = run_apart(first_token, folder, length, chunk)
            report(f"{length:,} tokens by {name}", f"{run['seconds']:.1f} s")
            report("  passes", str(run["passes"]), "1", run["passes"] == 1)
            report("  peak RSS", f"{run['peak'] / 1e9:.2f} GB", "1.5 GB", run["peak"] < 1.5e9)
            tokens.add(run["token"])
    report("  the same token from both", str(len(tokens) == 1))


def tenfold_input() -> None:
    batch.compare_tenfold(harness.smollm("135M"))


PARTS: dict[str, Callable[..., None]] = {
    "prefix": shared_prefix,
    "ragged": ragged_endings,
    "transformers": partial(engine_peers.compare, "transformers"),
    "accelerate": partial(engine_peers.compare, "accelerate"),
    "llama.cpp": engine_peers.try_llama_cpp,
    "continuous": engine_peers.try_continuous,
    "schema": schema,
    "long": long_prompt,
    "kill": engine_kill.compare,
    "tenfold": tenfold_input,
}


def main() -> None:
    unknown = [name for name in sys.argv[1:] if name not in PARTS]
    if unknown:
        raise SystemExit(f"There is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")
    harness.describe_machine()
    harness.run_parts(PARTS)


if __name__ == "__main__":
    main()
