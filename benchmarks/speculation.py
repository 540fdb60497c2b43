"""SmolLM2-1.7B in float32 with SmolLM2-135M as its draft, and a mixture with lookup."""

import statistics
import time
from typing import Any

from benchmarks import harness
from benchmarks.experts import granite
from benchmarks.harness import report, run_apart

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Write a short poem about autumn.",
    "What were the main causes of the First World War?",
    "Give me a simple recipe for pancakes.",
    "A train travels 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write a polite email asking my landlord to fix the heating.",
    "What is the difference between TCP and UDP?",
    "Plan a weekend in Rome for a family with two children.",
    "Tell me a story about a robot who learns to paint.",
)
TO_EDIT = (
    "Copy this text word for word, but write fox for cat: The cat sat on the mat, and the dog "
    "slept by the door. When the sun went down, the cat walked to the door and the dog walked to "
    "the mat. Then the cat slept by the door, and the dog sat on the mat."
)
TOKENS, RATE, BUDGET = 64, 200e6, "700MB"


def chat(model: Any, tokenizer: Any, prompt: str, count: int, **options: Any) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def ours(source: str, draft: str | None, prompts: list[str], count: int, options: Any) -> Any:
    from layerfeed import AutoModel

    pass_seconds = options.pop("pass_seconds", None)
    if pass_seconds:
        model = _open_as_if_slow(source, pass_seconds, device="cpu", draft=draft, **options)
    else:
        model = AutoModel.from_pretrained(source, device="cpu", draft=draft, **options)
    tokenizer, began = model.tokenizer, time.perf_counter()
    texts = [chat(model, tokenizer, prompt, count) for prompt in prompts]
    seconds, stats = time.perf_counter() - began, model.feed.stats()
    return {"texts": texts, "speed": stats.tokens / seconds, "per_pass": stats.tokens_per_pass}


def _open_as_if_slow(source: str, seconds: float, **options: Any) -> Any:
    """The cost model is told that each pass waited for its reads until this time was up."""
    from layerfeed.api.options import parse_options
    from layerfeed.models.open import open_model
    from layerfeed.models.speculation.costs import CostModel, Timing
    from layerfeed.models.speculation.pass_bytes import Link, PassBytes
    from layerfeed.models.speculation.policy import DraftPolicy

    class SlowLink(CostModel):
        def record(self, timing: Timing) -> None:
            super().record(timing._replace(seconds=max(seconds, timing.computing), reading=seconds))

    remote = CostModel.guess(PassBytes(Link.NETWORK, 0))
    policy = DraftPolicy(cost_model=SlowLink(seconds, remote.most_tokens))
    return open_model(*parse_options(source, options), draft_policy=policy)


def assisted(folder: str, draft: str) -> Any:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, assistant = (
        AutoModelForCausalLM.from_pretrained(f, dtype="float32") for f in (folder, draft)
    )
    tokenizer, passes = AutoTokenizer.from_pretrained(folder), []
    model.register_forward_hook(lambda *_: passes.append(0))
    texts = [chat(model, tokenizer, p, TOKENS, assistant_model=assistant) for p in PROMPTS]
    return {"texts": texts, "per_pass": sum(map(len, texts)) / len(passes)}


def per_pass(folder: str, draft: str) -> None:
    options = {"dtype": "float32", "host_memory": BUDGET, "pass_seconds": 3.0e9 / RATE}
    run, theirs = (
        run_apart(ours, folder, draft, PROMPTS, TOKENS, options),
        run_apart(assisted, folder, draft),
    )
    report(
        "tokens a pass, at the pass time of 200 MB/s",
        f"{run['per_pass']:.2f}",
        "5",
        run["per_pass"] >= 5,
    )
    report("  transformers' assisted decoding", f"{theirs['per_pass']:.2f}")
    same = sum(a == b for a, b in zip(run["texts"], theirs["texts"], strict=True))
    report(
        "  texts equal to transformers'", f"{same} of {len(PROMPTS)}", "all", same == len(PROMPTS)
    )


def compare(name: str, plain: Any, drafted: Any, target: float) -> None:
    gain = drafted["speed"] / plain["speed"]
    report(f"{name}, without a draft", f"{plain['speed']:.3g} tokens/s")
    figure = f"{drafted['speed']:.3g} tokens/s, {gain:.2f}x"
    report(
        f"  with it, at {drafted['per_pass']:.1f} tokens a pass",
        figure,
        f"{target}x",
        gain >= target,
    )


def link(folder: str, draft: str) -> None:
    options = {"dtype": "float32", "host_memory": BUDGET}
    with harness.minio() as server:
        url = server.upload(folder)
        with harness.shaped(server, RATE):
            # Every token without a draft costs the same, so a few suffice.
            plain = run_apart(ours, url, None, PROMPTS[:1], 4, options)
            compare(
                "200 MB/s", plain, run_apart(ours, url, draft, PROMPTS[:2], TOKENS, options), 3.5
            )


def disk(folder: str, draft: str) -> None:
    for name, dtype, budget in (
        ("disk", "bfloat16", BUDGET),
        ("disk", "float32", BUDGET),
        ("RAM", "bfloat16", "5GB"),
    ):
        options = {"dtype": dtype, "host_memory": budget}
        runs = [run_apart(ours, folder, each, PROMPTS[2:4], 32, options) for each in (None, draft)]
        compare(f"{name}, {dtype}", *runs, 0.9)


def bytes_of_passes(folder: str, counts_experts: bool) -> Any:
    from layerfeed import AutoModel
    from tests.support.drafts import timed_by_bytes

    model = AutoModel.from_pretrained(folder, device="cpu", draft="lookup", host_memory="667MB")
    passes = timed_by_bytes(model, counts_experts=counts_experts)
    text = chat(model, model.tokenizer, TO_EDIT, 48)
    return {"tokens": len(text) - 1, "passes": [list(each) for each in passes]}


def experts(*_: str) -> None:
    """Granite with lookup, on a link so slow that only bytes matter. No time is measured."""
    for name, counts in (("without counting experts", False), ("counting them", True)):
        run = run_apart(bytes_of_passes, str(granite()), counts)
        sizes, predicted, moved = zip(*run["passes"], strict=True)
        errors = [abs(guess / real - 1) for guess, real in zip(predicted, moved, strict=True)]
        report(f"granite in 667 MB, {name}", f"{sum(moved) / run['tokens'] / 1e6:.0f} MB a token")
        report("  tokens checked in a pass", f"{statistics.mean(sizes):.1f}")
        report("  mean error of the predicted bytes", f"{statistics.mean(errors):.0%}")


def main() -> None:
    harness.describe_machine()
    models = harness.smollm("1.7B"), harness.smollm("135M")
    parts = {"per-pass": per_pass, "link": link, "disk": disk, "experts": experts}
    harness.run_parts(parts, *models)


if __name__ == "__main__":
    main()
