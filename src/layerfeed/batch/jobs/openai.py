"""OpenAI's Batch format: from a line of input to a request, and from results to one of output."""

import json
from collections.abc import Sequence
from typing import Any

from layerfeed.batch.embedding import Embedding
from layerfeed.batch.jobs.flight import Request
from layerfeed.batch.jobs.input import Line
from layerfeed.batch.openai import completions, embeddings, errors
from layerfeed.batch.openai.completions import CHAT, TEXT
from layerfeed.batch.openai.embeddings import EMBEDDINGS
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.common.errors import OptionError


def parse_request(encoder: PromptEncoder, line: Line, model_name: str) -> Request:
    """Turn a line that generates into rows to run, or raise `OptionError` if it is a bad one."""
    body = _body_of(line)
    url = _route(line.fields.get("url"), body)
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # OpenAI takes a list of prompts.
    if url == TEXT and not completions.is_one_prompt(prompt):
        raise OptionError('"prompt" must be one string, or one list of token ids.')
    return Request(line, completions.parse_request(encoder, url, body, model_name))


def parse_embedding_request(embedding: Embedding, line: Line, model_name: str) -> Request:
    """Do as `parse_request` does, for a line that asks for embeddings."""
    return Request(line, embeddings.parse_request(embedding, _body_of(line), model_name))


def _body_of(line: Line) -> dict[str, Any]:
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
        return TEXT if "prompt" in body and "messages" not in body else CHAT
    path = str(url).partition("?")[0]
    steps = path.strip("/").split("/")
    if steps[-1] != "completions":
        raise OptionError(f'"url" must be {CHAT}, {TEXT} or {EMBEDDINGS}.')
    # Other providers leave out the version, or have a prefix of their own.
    return CHAT if steps[-2:-1] == ["chat"] else TEXT


def answer(row_id: str, request: Request, results: Sequence[Any]) -> bytes:
    """The line of output for a request, from a result for each of its rows, in their order."""
    body = request.asked.response(row_id.removeprefix("batch_req_"), results)
    return _output_line(row_id, request.line, 200, body, error=None)


def refusal(row_id: str, line: Line, error: Exception) -> bytes:
    """The line of output for a bad request, or for one on which the model failed."""
    status, code, reason = errors.describe(error)
    about = {"code": code, "message": f"Input {line.place}: {reason}", "line": line.number}
    if line.file:
        about["file"] = line.file
    # OpenAI leaves the row's own `error` null here. Programs that read our output rely on it.
    return _output_line(row_id, line, status, errors.error_body(status, about), error=about)


def _output_line(row_id: str, line: Line, status: int, body: object, error: object) -> bytes:
    """A response's `body` in the envelope that every line of the output has."""
    response = {"status_code": status, "request_id": row_id, "body": body}
    # The id comes first, so that even a row that was cut short names its job.
    row = {"id": row_id, "custom_id": line.custom_id, "response": response, "error": error}
    return json.dumps(row).encode() + b"\n"
