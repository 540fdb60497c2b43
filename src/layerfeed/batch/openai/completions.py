"""OpenAI's two routes that generate: from a body to rows, and from their results to a body."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerfeed.batch.openai.choices import chat_choice, text_choice
from layerfeed.batch.options.aliases import FORMAT_NAMES, with_own_names
from layerfeed.batch.options.asked import Asked, reply_count
from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.batch.tokens.replies import Completion
from layerfeed.batch.tokens.spelling import Spelling
from layerfeed.common.errors import OptionError

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
_PROMPT_FIELD = {CHAT: "messages", TEXT: "prompt"}
_DEFAULT_TOKENS = {CHAT: 1024, TEXT: 16}
_LIMITS = ("max_completion_tokens", "max_tokens")
_MOST_ALTERNATIVES = 20
_ON_BOTH_ROUTES = {
    *(*_LIMITS, *FORMAT_NAMES, "n", "stop", "skip_special_tokens", "separate_reasoning"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "logprobs", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_HONOURED = {
    CHAT: {*_ON_BOTH_ROUTES, "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"},
    TEXT: {*_ON_BOTH_ROUTES, "echo"},
}
_ALWAYS_TAKEN = {
    *("model", "user", "metadata", "store", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}
# Clients send these as a matter of course, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "stream": (False,),
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
}


@dataclass(frozen=True, eq=False)
class CompletionRequest:
    """A request with a row for each of its choices. The `n` rows of a prompt are side by side."""

    url: str
    model: str
    n: int
    spelling: Spelling | None = None  # For a request that asks for log-probabilities.
    rows: list[Row] = field(default_factory=list, repr=False)

    @property
    def is_chat(self) -> bool:
        return self.url == CHAT

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once for all its replies."""
        return sum(len(row.ids) for row in self.rows[:: self.n])

    def response(self, serial: str, completions: Sequence[Completion]) -> dict[str, Any]:
        """The body of the response, from a completion for each row. `serial` ends its id."""
        options = self.rows[0].options
        if self.is_chat:
            choices = [chat_choice(each, self.spelling) for each in completions]
        else:
            choices = [text_choice(each, self.spelling, options) for each in completions]
        return self.heading(serial) | {
            "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
            "usage": self.usage(completions),
        }

    def heading(self, serial: str) -> dict[str, Any]:
        """The fields that say what a response is."""
        return {
            "id": f"chatcmpl-{serial}" if self.is_chat else f"cmpl-{serial}",
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }

    def usage(self, completions: Sequence[Completion]) -> dict[str, Any]:
        echoed = sum(len(row.ids) for row in self.rows if row.options.echo)
        new_tokens = sum(len(each.token_ids) for each in completions) - echoed
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": self.prompt_tokens + new_tokens,
        }


def parse_request(
    encoder: PromptEncoder, url: str, body: Mapping[str, Any], model_name: str
) -> CompletionRequest:
    """Turn the fields of a body that are not null into rows, or raise `OptionError`.

    The response names the model as `model_name`, unless the request has a name for it.
    """
    prompts = prompts_of(url, body)
    fields = {name: value for name, value in body.items() if name != _PROMPT_FIELD[url]}
    for name in sorted(fields.keys() - _HONOURED[url] - _ALWAYS_TAKEN):
        if fields[name] not in _NEUTRAL.get(name, ()):
            raise OptionError(f"The field {name[:50]!r} is not supported on {url}. Remove it.")

    asked = Asked(encoder, with_own_names(fields), takes_defaults=False)
    alternatives = asked.sampling.logprobs
    if alternatives and alternatives > _MOST_ALTERNATIVES:
        raise OptionError(f"A row may ask for {_MOST_ALTERNATIVES} top logprobs. Ask for fewer.")
    spelling = None if alternatives is None else encoder.spelling
    request = CompletionRequest(url, str(body.get("model", model_name)), asked.n, spelling)
    for index, prompt in enumerate(prompts):
        try:
            encoded = encoder.encode(prompt, asked.variables)
            limit = _token_limit(
                encoder.context, asked, fields, len(encoded.ids), _DEFAULT_TOKENS[url]
            )
        except OptionError as error:
            place = f'Item {index} of "prompt": ' if len(prompts) > 1 else ""
            raise OptionError(f"{place}{error}") from None
        request.rows.extend(asked.rows(None, encoded, limit, index))
    return request


def row_count(url: str, body: Mapping[str, Any]) -> int:
    """How many rows `parse_request` would make. It tokenizes nothing."""
    return len(prompts_of(url, body)) * reply_count(body)


def prompts_of(url: str, body: Mapping[str, Any]) -> list[Any]:
    """The one chat of a body, or its texts and lists of token ids."""
    given = body.get(_PROMPT_FIELD[url])
    if url == CHAT:
        if isinstance(given, list) and given and isinstance(given[0], dict):
            return [given]
        raise OptionError('"messages" must be a list of one or more messages.')
    if is_one_prompt(given):
        return [given]
    if isinstance(given, list) and given and all(map(is_one_prompt, given)):
        return given
    raise OptionError('"prompt" must be a string, a list of token ids, or a list of either.')


def is_one_prompt(given: object) -> bool:
    """Whether it is one text, or one list of token ids."""
    return isinstance(given, str) or (isinstance(given, list) and set(map(type, given)) == {int})


def _token_limit(
    context: int | None, asked: Asked, body: dict[str, Any], prompt_tokens: int, default: int
) -> int:
    """The most tokens to generate. A given limit must fit the context, and the default is cut."""
    given = [name for name in _LIMITS if name in body]
    limit = asked.token_limit(body, given[0]) if given else default
    if not context:
        return limit
    room = context - prompt_tokens
    needed = limit if given else 1
    if needed > room:
        raise OptionError(
            f"{prompt_tokens} tokens of prompt and {needed} more exceed the model's context of "
            f"{context}. Shorten the prompt, or ask for fewer new tokens."
        )
    return min(limit, room)
