"""Rows for an engine, what it computes, and whether its numbers are transformers'."""

import random
from collections import defaultdict
from dataclasses import replace

import torch

from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.options.sampling import Sampling
from layerfeed.batch.rows import Row
from tests.support.prompts import GPT_OSS
from tests.support.quantized import MOE

# With this, a reply ends only at its limit.
ENDLESS = {"eos_token_id": []}
GATED_DELTA = {"kind": "qwen3_5_text", "head_dim": 16, "linear_key_head_dim": 8}
GATED_DELTA |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
KINDS_OF_ATTENTION = {
    "full": {},
    "sliding": {"kind": "mistral", "sliding_window": 9},
    "mixed and capped": {"kind": "gemma2", "sliding_window": 9, "head_dim": 16},
    "sinks and experts": GPT_OSS | {"sliding_window": 9},
    "experts": MOE,
    "latent": {
        "kind": "deepseek_v3",
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "v_head_dim": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "first_k_dense_replace": 4,
    },
}


def with_room(model, **fields):
    """The memory that a batch would find, with these fields of its `Room` changed."""
    memory = MemoryEstimate.of(model)
    return replace(memory, room=replace(memory.room, **fields))


def row(ids, limit, key=None, **options):
    return Row(key, ids, limit, Sampling.parse({"logprobs": 0} | options))


def branching(count, shared, own, seed=0):
    """Prompts that all begin with `shared` tokens, and of which every second shares five more."""
    chance = random.Random(seed)

    def tokens(length):
        return [chance.randrange(3, 259) for _ in range(length)]

    trunk, branch = tokens(shared), tokens(5)
    return [trunk + branch * (n % 2) + tokens(chance.randint(1, own)) for n in range(count)]


def distinct_tokens(prompts):
    return len({tuple(ids[:end]) for ids in prompts for end in range(1, len(ids) + 1)})


def watch_calls(model):
    """For each pass, the number of tokens in each call of the first block, with any padding."""
    calls = defaultdict(list)

    def note(_, inputs):
        calls[model.feed.stats().passes].append(inputs[0].shape[:2].numel())

    model.model.layers[0].register_forward_pre_hook(note)
    return calls


@torch.no_grad()
def assert_greedy(completions, loaded, prompts, tolerance=1e-4):
    """Each token is the likeliest, and has the log-probability that transformers gives it."""
    for completion, ids in zip(completions, prompts, strict=True):
        whole = torch.tensor([ids + completion.token_ids], device=loaded.device)
        logits = loaded(input_ids=whole).logits[0, len(ids) - 1 : -1].cpu()
        best, tokens = logits.float().log_softmax(-1).max(-1)
        assert completion.token_ids == tokens.tolist()
        torch.testing.assert_close(torch.tensor(completion.logprobs), best, rtol=0, atol=tolerance)
