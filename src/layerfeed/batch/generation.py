"""Continuing many prompts: `layerfeed.generate_batch`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from layerfeed.batch.generating import Generating
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Row
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.sampling import NAMES, Sampling, token_count
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel

# These go on to transformers, and hold for each row as they would for that row alone.
_SHARED_OPTIONS = (
    "eos_token_id",
    "min_new_tokens",
    "repetition_penalty",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
)


def generate_batch(
    model: StreamedModel, prompts: Iterable[Any], *, max_new_tokens: int, **sampling: Any
) -> list[Completion]:
    """Continue many prompts with shared passes over the weights, and return them in order.

    Args:
        model: From `AutoModel.from_pretrained`.
        prompts: Strings, lists of chat messages, or lists of token ids.
        max_new_tokens: For each prompt.
        **sampling: It is greedy unless `do_sample`, `temperature`, `top_p` or `top_k` is given.
            Prompt i draws from `seed + i`. `stop` is a string or a list of them.
            `skip_special_tokens=False` keeps them in the text. `eos_token_id`, `min_new_tokens`,
            `repetition_penalty`, `bad_words_ids`, `sequence_bias` and `suppress_tokens` are as in
            transformers.
    """
    return generate_within(model, prompts, max_new_tokens, sampling, memory=None)


def generate_within(
    model: StreamedModel,
    prompts: Iterable[Any],
    max_new_tokens: int,
    options: Mapping[str, Any],
    memory: MemoryEstimate | None,
) -> list[Completion]:
    """Do as `generate_batch` does, within the given memory. With None, the memory is measured."""
    check_model(model)
    _check_names(options)
    limit = token_count({"max_new_tokens": max_new_tokens}, "max_new_tokens")
    sampling = Sampling.parse(options, model.generation_config)
    encoder = PromptEncoder(model)
    rows = [
        Row(index, ids, limit, replace(sampling, seed=sampling.seed + index), is_chat)
        for index, (ids, is_chat) in enumerate(encoder.encode_each(prompts, "prompts"))
    ]
    encoder.warn_past_context(rows)
    shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
    return run_in_order(model, Generating(model, shared), rows, memory)


def _check_names(options: Mapping[str, Any]) -> None:
    known = (*NAMES, *_SHARED_OPTIONS)
    unknown = options.keys() - known
    if unknown:
        raise OptionError(
            f"generate_batch does not take {min(unknown)!r}. It takes: {', '.join(known)}."
        )
