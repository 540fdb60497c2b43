"""The rows of OpenAI's Batch format."""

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
from layerfeed.models.traits import context_length

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_DEFAULT_TOKENS = {_CHAT: 1024, _TEXT: 16}
_LIMITS = ("max_completion_tokens", "max_tokens")
_HONOURED = {*_LIMITS, "temperature", "top_p", "stop", "seed"}
_WITHOUT_EFFECT = {"model", "user", "metadata", "store"}
# Clients send these as a matter of course, with the values that ask for nothing.
_NEUTRAL: dict[str, Any] = {"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0}
_NEUTRAL |= {"stream": False, "echo": False, "logprobs": False, "logit_bias": {}, "tools": []}
_NEUTRAL |= {"response_format": {"type": "text"}}


@dataclass(frozen=True)
class _Request:
    line: Line
    url: str
    model: str


def parse_request(model: Any, line: Line) -> Row:
    """Raises `OptionError` for a bad row."""
    if line.fault:
        raise OptionError(line.fault)
    url, body = line.fields.get("url"), line.fields.get("body")
    if line.fields.get("method", "POST") != "POST":
        raise OptionError('"method" must be "POST".')
    if url not in (_CHAT, _TEXT):
        raise OptionError(f'"url" must be {_CHAT} or {_TEXT}.')
    if not isinstance(body, dict):
        raise OptionError('"body" must be an object.')
    body = {name: value for name, value in body.items() if value is not None}
    ids = encode(model, _take_prompt(body, url))
    for name in sorted(body.keys() - _HONOURED - _WITHOUT_EFFECT):
        # For completions, logprobs=0 asks for those of the chosen tokens.
        is_neutral = name in _NEUTRAL and body[name] == _NEUTRAL[name]
        if not is_neutral or (name == "logprobs" and body[name] is not False):
            raise OptionError(f"The field {name[:50]!r} is not supported. Remove it.")

    asked = next((token_count(body, name) for name in _LIMITS if name in body), None)
    count = asked or _DEFAULT_TOKENS[url]
    if (context := context_length(model)) and not model.config.is_encoder_decoder:
        if len(ids) + (asked or 1) > context:
            raise OptionError(
                f"{len(ids)} tokens of prompt and {asked or 1} more exceed the model's context of "
                f"{context}. Shorten the prompt, or lower max_tokens."
            )
        count = min(count, context - len(ids))
    request = _Request(line, url, str(body.get("model", model.name_or_path)))
    return Row(request, ids, count, Sampling.parse(body))


def _take_prompt(body: dict[str, Any], url: str) -> Any:
    if url == _CHAT:
        messages = body.pop("messages", None)
        if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
            raise OptionError('"messages" must be a list of one or more messages.')
        return messages
    prompt = body.pop("prompt", None)
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} == {int}):
        return prompt
    raise OptionError('"prompt" must be one string, or one list of token ids.')


def answer(row_id: str, row: Row, completion: Completion) -> bytes:
    request: _Request = row.key
    choice: dict[str, Any] = {"text": completion.text}
    if request.url == _CHAT:
        choice = {"message": {"role": "assistant", "content": completion.text}}
    prompt, new = len(row.ids), len(completion.token_ids)
    body = {
        "id": row_id.replace("batch_req_", "chatcmpl-" if request.url == _CHAT else "cmpl-"),
        "object": "chat.completion" if request.url == _CHAT else "text_completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [
            {"index": 0, **choice, "logprobs": None, "finish_reason": completion.finish_reason}
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new},
    }
    return _output_row(row_id, request.line, 200, body, None)


def refusal(row_id: str, line: Line, error: Exception) -> bytes:
    is_request = isinstance(error, OptionError)
    reason = str(error) if is_request else f"The model failed: {type(error).__name__}: {error}"
    about = {
        "code": "invalid_request" if is_request else "model_error",
        "message": f"Input line {line.number}: {reason}",
        "line": line.number,
    }
    return _output_row(row_id, line, 400 if is_request else 500, {"error": about}, about)


def _output_row(row_id: str, line: Line, status: int, body: Any, error: Any) -> bytes:
    response = {"status_code": status, "request_id": row_id, "body": body}
    # The id comes first, so that even a row that was cut short names its job.
    row = {"id": row_id, "custom_id": line.custom_id, "response": response, "error": error}
    return json.dumps(row).encode() + b"\n"
