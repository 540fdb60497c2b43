"""Continuing many prompts: `layerfeed.generate_batch`."""

from collections.abc import Iterable, Mapping
from typing import Any

from layerfeed.batch.generating import Generating
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.options.asked import NAMES, Asked
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel

# These go on to transformers, and hold for each row as they would for that row alone.
_SHARED_OPTIONS = (
    "eos_token_id",
    "min_new_tokens",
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
        **sampling: It is greedy unless `do_sample`, `temperature`, `top_p`, `top_k` or `min_p` is
            given. Completion i draws from `seed + i`. With `n`, each prompt has that many, side by
            side. `stop` is a string or a list of them.

            One of `json_schema` (a dict, JSON text or a pydantic class), `regex` and `choices`
            holds the answer to a form. `logprobs` is the number of alternatives to report for each
            token, and may be 0. `echo=True` puts the prompt first. `skip_special_tokens=False`
            keeps those in the text, and `separate_reasoning=True` takes a `<think>` out of it.

            `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning_effort`, `logit_bias`,
            `presence_penalty` and `frequency_penalty` are as at OpenAI. `chat_template_kwargs` go
            to the chat template. `eos_token_id`, `min_new_tokens`, `repetition_penalty`,
            `bad_words_ids`, `sequence_bias` and `suppress_tokens` are as in transformers.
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
    shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
    work = Generating(model, shared)
    encoder = PromptEncoder(model)
    asked = Asked(encoder, options, end_ids=set(work.decoder.end_ids))
    limit = asked.token_limit({"max_new_tokens": max_new_tokens}, "max_new_tokens")
    rows = []
    for index, prompt in enumerate(encoder.encode_each(prompts, "prompts", asked.variables)):
        rows += asked.rows(index, prompt, limit, index)
    encoder.warn_past_context(rows)
    return run_in_order(model, work, rows, memory)


def _check_names(options: Mapping[str, Any]) -> None:
    known = (*NAMES, *_SHARED_OPTIONS)
    unknown = options.keys() - known
    if unknown:
        raise OptionError(
            f"generate_batch does not take {min(unknown)!r}. It takes: {', '.join(known)}."
        )
