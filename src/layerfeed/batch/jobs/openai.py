"""OpenAI's Batch format: from a request to a row, and from its result to a line of output."""

import json
import time
from dataclasses import dataclass
from typing import Any

from layerfeed.batch.generation import Completion
from layerfeed.batch.jobs.input import Line
from layerfeed.batch.prompts import encode
from layerfeed.batch.rows import Row
from layerfeed.batch.sampling import Sampling, token_count
from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.traits import context_length

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"
_DEFAULT_TOKENS = {_CHAT: 1024, _TEXT: 16}
_LIMITS = ("max_completion_tokens", "max_tokens")
_HONOURED = {*_LIMITS, "temperature", "top_p", "stop", "seed"}
_WITHOUT_EFFECT = {"model", "user", "metadata", "store"}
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
}


@dataclass(frozen=True)
class _Request:
    """The key of a row: what its answer must repeat of the request."""

    line: Line
    url: str
    model: str


def parse_request(model: StreamedModel, line: Line) -> Row:
    """Turn a line of the input into a row to run, or raise `OptionError` if it is a bad one."""
    if line.fault:
        raise OptionError(line.fault)
    if line.fields.get("method", "POST") != "POST":
        raise OptionError('"method" must be "POST".')
    url = line.fields.get("url")
    if url not in (_CHAT, _TEXT):
        raise OptionError(f'"url" must be {_CHAT} or {_TEXT}.')
    body = line.fields.get("body")
    if not isinstance(body, dict):
        raise OptionError('"body" must be an object.')

    body = {name: value for name, value in body.items() if value is not None}
    prompt = _take_messages(body) if url == _CHAT else _take_prompt(body)
    ids = encode(model, prompt)
    for name in sorted(body.keys() - _HONOURED - _WITHOUT_EFFECT):
        if not _asks_for_nothing(name, body[name]):
            raise OptionError(f"The field {name[:50]!r} is not supported. Remove it.")
    max_new_tokens = _token_limit(model, body, len(ids), _DEFAULT_TOKENS[url])
    model_name = str(body.get("model", model.name_or_path))
    return Row(_Request(line, url, model_name), ids, max_new_tokens, Sampling.parse(body))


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
    return name in _NEUTRAL and value == _NEUTRAL[name]


def _token_limit(
    model: StreamedModel, body: dict[str, Any], prompt_tokens: int, default: int
) -> int:
    """The most tokens to generate. A given limit must fit the context, and the default is cut."""
    given = [name for name in _LIMITS if name in body]
    limit = token_count(body, given[0]) if given else default
    context = context_length(model)
    if not context or model.config.is_encoder_decoder:
        return limit
    room = context - prompt_tokens
    needed = limit if given else 1
    if needed > room:
        raise OptionError(
            f"{prompt_tokens} tokens of prompt and {needed} more exceed the model's context of "
            f"{context}. Shorten the prompt, or lower max_tokens."
        )
    return min(limit, room)


def answer(row_id: str, row: Row, completion: Completion) -> bytes:
    """The line of output for a row that was completed."""
    request: _Request = row.key
    content: dict[str, object]
    if request.url == _CHAT:
        id_prefix = "chatcmpl-"
        kind = "chat.completion"
        content = {"message": {"role": "assistant", "content": completion.text}}
    else:
        id_prefix = "cmpl-"
        kind = "text_completion"
        content = {"text": completion.text}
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
    return _output_line(row_id, request.line, 200, body, error=None)


def refusal(row_id: str, line: Line, error: Exception) -> bytes:
    """The line of output for a bad request, or for one on which the model failed."""
    if isinstance(error, OptionError):
        status = 400
        code = "invalid_request"
        reason = str(error)
    else:
        status = 500
        code = "model_error"
        reason = f"The model failed: {type(error).__name__}: {error}"
    about = {"code": code, "message": f"Input line {line.number}: {reason}", "line": line.number}
    return _output_line(row_id, line, status, {"error": about}, error=about)


def _output_line(row_id: str, line: Line, status: int, body: object, error: object) -> bytes:
    response = {"status_code": status, "request_id": row_id, "body": body}
    # The id comes first, so that even a row that was cut short names its job.
    row = {"id": row_id, "custom_id": line.custom_id, "response": response, "error": error}
    return json.dumps(row).encode() + b"\n"
