"""OpenAI's Batch format: from a request to a row, and from its result to a line of output."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from layerfeed.batch.jobs.input import Line
from layerfeed.batch.rows import Row
from layerfeed.batch.sampling import Sampling, token_count
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import OptionError

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"
_DEFAULT_TOKENS = {_CHAT: 1024, _TEXT: 16}
_LIMITS = ("max_completion_tokens", "max_tokens")
_HONOURED = {*_LIMITS, "temperature", "top_p", "stop", "seed", "skip_special_tokens"}
_WITHOUT_EFFECT = {
    *("model", "user", "metadata", "store", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}
# Clients send these as a matter of course, with the values that ask for nothing.
_NEUTRAL: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "stream": False,
    "echo": False,
    "logit_bias": {},
    "tools": [],
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "top_logprobs": 0,
}


@dataclass(frozen=True, eq=False)
class Request:
    """One line of the input, with a row for each of its choices. It is the `key` of those rows."""

    line: Line
    url: str
    model: str
    rows: list[Row] = field(default_factory=list, repr=False)


def parse_request(encoder: PromptEncoder, line: Line, model_name: str) -> Request:
    """Turn a line of the input into rows to run, or raise `OptionError` if it is a bad one.

    The answer names the model as `model_name`, unless the request has a name for it.
    """
    if line.fault:
        raise OptionError(line.fault)
    if str(line.fields.get("method") or "POST").upper() != "POST":
        raise OptionError('"method" must be "POST".')
    body = line.fields.get("body")
    if not isinstance(body, dict):
        raise OptionError('"body" must be an object.')
    body = {name: value for name, value in body.items() if value is not None}
    url = _route(line.fields.get("url"), body)

    prompt = _take_messages(body) if url == _CHAT else _take_prompt(body)
    effort = _take_reasoning_effort(body) if url == _CHAT else None
    ids, is_chat = encoder.encode(prompt, reasoning_effort=effort)
    for name in sorted(body.keys() - _HONOURED - _WITHOUT_EFFECT):
        if not _asks_for_nothing(name, body[name]):
            raise OptionError(f"The field {name[:50]!r} is not supported. Remove it.")
    max_new_tokens = _token_limit(encoder.context, body, len(ids), _DEFAULT_TOKENS[url])
    request = Request(line, url, str(body.get("model", model_name)))
    request.rows.append(Row(request, ids, max_new_tokens, Sampling.parse(body), is_chat))
    return request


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


def _take_reasoning_effort(body: dict[str, Any]) -> str | None:
    effort = body.pop("reasoning_effort", None)
    if effort is None or (isinstance(effort, str) and effort.isalpha() and len(effort) < 20):
        return effort
    raise OptionError('"reasoning_effort" must be a word, such as "low", "medium" or "high".')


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


def _asks_for_nothing(name: str, value: object) -> bool:
    if name == "logprobs":  # For completions, 0 asks for those of the chosen tokens.
        return value is False
    if name == "tool_choice":  # There are no tools to choose from.
        return value in ("none", "auto")
    return name in _NEUTRAL and value == _NEUTRAL[name]


def _token_limit(
    context: int | None, body: dict[str, Any], prompt_tokens: int, default: int
) -> int:
    """The most tokens to generate. A given limit must fit the context, and the default is cut."""
    given = [name for name in _LIMITS if name in body]
    limit = token_count(body, given[0]) if given else default
    if not context:
        return limit
    room = context - prompt_tokens
    needed = limit if given else 1
    if needed > room:
        raise OptionError(
            f"{prompt_tokens} tokens of prompt and {needed} more exceed the model's context of "
            f"{context}. Shorten the prompt, or lower max_tokens."
        )
    return min(limit, room)


def answer(row_id: str, request: Request, completions: list[Completion]) -> bytes:
    """The line of output for a request, from a completion for each of its rows, in their order."""
    [row] = request.rows
    [completion] = completions
    reasoning = {"reasoning_content": completion.reasoning} if completion.reasoning else {}
    content: dict[str, object]
    if request.url == _CHAT:
        id_prefix = "chatcmpl-"
        kind = "chat.completion"
        content = {"message": {"role": "assistant", "content": completion.text, **reasoning}}
    else:
        id_prefix = "cmpl-"
        kind = "text_completion"
        content = {"text": completion.text, **reasoning}
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": completion.finish_reason}
    usage = {
        "prompt_tokens": len(row.ids),
        "completion_tokens": len(completion.token_ids),
        "total_tokens": len(row.ids) + len(completion.token_ids),
    }
    body = {
        "id": row_id.replace("batch_req_", id_prefix),
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
        "choices": [choice],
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
