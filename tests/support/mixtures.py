"""A tiny mixture whose picks can be guessed, and ways to guess whatever the machine's speed."""

from layerfeed.pipeline import guessing
from tests.support.checkpoints import edit_tensors, write_llama, write_tokenizer

EXPERT = 3 * 64 * 96 * 4
_FIELDS = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def write_predictable(folder, change=0.01, **fields):
    """`change` scales what each layer adds to the hidden states, and so spoils the guesses."""
    write_tokenizer(write_llama(folder, kind="qwen3_moe", **_FIELDS | fields))

    def scale(tensors):
        for name, tensor in tensors.items():
            if "o_proj" in name or "down_proj" in name:
                tensor.mul_(change)
        return tensors

    edit_tensors(folder / "model.safetensors", scale)
    return folder


def always_waiting(monkeypatch):
    """Any read is slow enough to be worth hiding."""
    monkeypatch.setattr(guessing, "_LEAST_SECONDS_A_LAYER", 0)
    monkeypatch.setattr(guessing, "_LEAST_SHARE_OF_TIME", 0)


def trusting_all(monkeypatch):
    """Any guess is good enough to be read."""
    monkeypatch.setattr(guessing, "_FEWEST_TRIALS", 0)
    monkeypatch.setattr(guessing, "_LUCKY_HITS", 0)
    for distance in guessing.LEAST_HIT_RATES:
        monkeypatch.setitem(guessing.LEAST_HIT_RATES, distance, 0)
