"""OpenAI's Batch format: from a request to a row, and from its result to a line of output."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from layerfeed.batch.jobs.choices import chat_choice, text_choice
from layerfeed.batch.jobs.input import Line
from layerfeed.batch.options.aliases import FORMAT_NAMES, with_own_names
from layerfeed.batch.options.asked import Asked
from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.batch.tokens.replies import Completion
from layerfeed.batch.tokens.spelling import Spelling
from layerfeed.common.errors import OptionError

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"
_DEFAULT_TOKENS = {_CHAT: 1024, _TEXT: 16}
_LIMITS = ("max_completion_tokens", "max_tokens")
_MOST_ALTERNATIVES = 20
_ON_BOTH_ROUTES = {
    *(*_LIMITS, *FORMAT_NAMES, "n", "stop", "skip_special_tokens", "separate_reasoning"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "logprobs", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_HONOURED = {
    _CHAT: {*_ON_BOTH_ROUTES, "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"},
    _TEXT: {*_ON_BOTH_ROUTES, "echo"},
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
class Request:
    """One line of the input, with a row for each of its choices. It is the `key` of those rows."""

    line: Line
    url: str
    model: str
    spelling: Spelling | None = None  # For a request that asks for log-probabilities.
    rows: list[Row] = field(default_factory=list, repr=False)


def parse_request(encoder: PromptEncoder, line: Line, model_name: str) -> Request:
    """Turn a line of the input into rows to run, or raise `OptionError` if it is a bad one.

    The answer names the model as `model_name`, unless the request has a name for it.
    """
    body = body_of(line)
    url = _route(line.fields.get("url"), body)

    prompt = _take_messages(body) if url == _CHAT else _take_prompt(body)
    for name in sorted(body.keys() - _HONOURED[url] - _ALWAYS_TAKEN):
        if body[name] not in _NEUTRAL.get(name, ()):
            raise OptionError(f"The field {name[:50]!r} is not supported on {url}. Remove it.")

    asked = Asked(encoder, with_own_names(body), takes_defaults=False)
    alternatives = asked.sampling.logprobs
    if alternatives and alternatives > _MOST_ALTERNATIVES:
        raise OptionError(f"A row may ask for {_MOST_ALTERNATIVES} top logprobs. Ask for fewer.")
    encoded = encoder.encode(prompt, asked.variables)
    limit = _token_limit(encoder.context, asked, body, len(encoded.ids), _DEFAULT_TOKENS[url])
    spelling = None if alternatives is None else encoder.spelling
    request = Request(line, url, str(body.get("model", model_name)), spelling)
    request.rows.extend(asked.rows(request, encoded, limit))
    return request


def body_of(line: Line) -> dict[str, Any]:
    """The fields of a request that are not null."""
    if line.fault:
        raise OptionError(line.fault)
    if str(line.fields.get("method") or "POST").upper() != "POST":
        raise OptionError('"method" must be "POST".')
    body = line.fields.get("body")
    if not isinstance(body, dict):
        raise OptionError('"body" must be an object.')
    return {name: value for name, value in body.items() if value is not None}


def _route(url: object, body: dict[str, Any]) -> str:
    """OpenAI's name for the route that a row asks for. Without a `url`, its body tells."""
    if not url:
        return _TEXT if "prompt" in body and "messages" not in body else _CHAT
    path = str(url).partition("?")[0]
    steps = path.strip("/").split("/")
    if steps[-1] != "completions":
        raise OptionError(f'"url" must be {_CHAT}, {_TEXT} or /v1/embeddings.')
    # Other providers leave out the version, or have a prefix of their own.
    return _CHAT if steps[-2:-1] == ["chat"] else _TEXT


def _take_messages(body: dict[str, Any]) -> list[Any]:
    messages = body.pop("messages", None)
    if isinstance(messages, list) and messages and isinstance(messages[0], dict):
        return messages
    raise OptionError('"messages" must be a list of one or more messages.')


def _take_prompt(body: dict[str, Any]) -> str | list[int]:
    prompt = body.pop("prompt", None)
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # OpenAI takes a list of prompts.
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and {type(item) for item in prompt} == {int}:
        return prompt
    raise OptionError('"prompt" must be one string, or one list of token ids.')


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


def answer(row_id: str, request: Request, completions: list[Completion]) -> bytes:
    """The line of output for a request, from a completion for each of its rows, in their order."""
    row = request.rows[0]
    options = row.options
    if request.url == _CHAT:
        id_prefix = "chatcmpl-"
        kind = "chat.completion"
        choices = [chat_choice(each, request.spelling) for each in completions]
    else:
        id_prefix = "cmpl-"
        kind = "text_completion"
        skips = options.skip_special_tokens
        choices = [
            text_choice(each, request.spelling, has_echo=options.echo, skips_special=skips)
            for each in completions
        ]
    echoed = len(row.ids) if options.echo else 0
    new_tokens = sum(len(each.token_ids) - echoed for each in completions)
    usage = {
        "prompt_tokens": len(row.ids),
        "completion_tokens": new_tokens,
        "total_tokens": len(row.ids) + new_tokens,
    }
    body = {
        "id": row_id.replace("batch_req_", id_prefix),
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": usage,
    }
    return output_line(row_id, request.line, 200, body, error=None)


def refusal(row_id: str, line: Line, error: Exception) -> bytes:
    """The line of output for a bad request, or for one on which the model failed."""
    if isinstance(error, OptionError):
        status = 400
        kind = "invalid_request_error"
        code = "invalid_request"
        reason = str(error)
    else:
        status = 500
        kind = "server_error"
        code = "model_error"
        reason = f"The model failed: {type(error).__name__}: {error}"
    about = {"code": code, "message": f"Input {line.place}: {reason}", "line": line.number}
    if line.file:
        about["file"] = line.file
    body = {"error": about | {"type": kind, "param": None}}
    # OpenAI leaves the row's own `error` null here. Programs that read our output rely on it.
    return output_line(row_id, line, status, body, error=about)


def output_line(row_id: str, line: Line, status: int, body: object, error: object) -> bytes:
    """A response's `body` in the envelope that every line of the output has."""
    response = {"status_code": status, "request_id": row_id, "body": body}
    # The id comes first, so that even a row that was cut short names its job.
    row = {"id": row_id, "custom_id": line.custom_id, "response": response, "error": error}
    return json.dumps(row).encode() + b"\n"
