"""OpenAI's `/v1/embeddings`: from a request to rows, and from their vectors to a line of output."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerfeed.batch.embedding import Embedding
from layerfeed.batch.jobs.input import Line
from layerfeed.batch.jobs.openai import body_of, output_line
from layerfeed.batch.rows import Row
from layerfeed.batch.sentences.layers import normalize
from layerfeed.common.errors import OptionError

_KNOWN_FIELDS = {"input", "model", "encoding_format", "dimensions", "user"}
_FORMATS = ("float", "base64")


@dataclass(eq=False, kw_only=True)
class EmbeddingRequest:
    """One line of the input, with a row for each of its texts. It is the key of those rows.

    Vectors are cut to `dimensions` if that is set, and then made of unit length if `normalizes`.
    """

    line: Line
    model: str
    is_base64: bool
    dimensions: int | None
    normalizes: bool
    rows: list[Row] = field(default_factory=list, repr=False)


def parse_request(embedding: Embedding, line: Line, model_name: str) -> EmbeddingRequest:
    """Turn a line of the input into rows to run, or raise `OptionError` if it is a bad one.

    The answer names the model as `model_name`, unless the request has a name for it.
    """
    body = _checked_body(line)
    encoding = body.get("encoding_format", "float")
    if encoding not in _FORMATS:
        raise OptionError('"encoding_format" must be "float" or "base64".')
    request = EmbeddingRequest(
        line=line,
        model=str(body.get("model", model_name)),
        is_base64=encoding == "base64",
        dimensions=_dimensions(body.get("dimensions"), embedding.recipe.width),
        normalizes=embedding.recipe.normalizes,
    )
    for number, text in enumerate(_texts(body.get("input"))):
        try:
            request.rows.append(embedding.row(request, text))
        except OptionError as error:
            raise OptionError(f'Item {number} of "input": {error}') from None
    return request


def _checked_body(line: Line) -> dict[str, Any]:
    body = body_of(line)
    for name in sorted(body.keys() - _KNOWN_FIELDS):
        raise OptionError(f"The field {name[:50]!r} is not supported. Remove it.")
    return body


def _texts(given: object) -> list[object]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise OptionError('"input" must be a string, a list of token ids, or a list of either.')
    is_one_text = type(given[0]) is int
    return [given] if is_one_text else given


def _dimensions(given: object, width: int) -> int | None:
    if given is None or (type(given) is int and 1 <= given <= width):
        return given
    raise OptionError(f'"dimensions" must be a whole number from 1 to {width}.')


def answer(row_id: str, request: EmbeddingRequest, vectors: Sequence[Tensor]) -> bytes:
    """The line of output for a request, given a vector for each of its rows in their order."""
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, request)}
        for index, vector in enumerate(vectors)
    ]
    tokens = sum(len(row.ids) for row in request.rows)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "data": data, "model": request.model, "usage": usage}
    return output_line(row_id, request.line, 200, body, error=None)


def _encoded(vector: Tensor, request: EmbeddingRequest) -> list[float] | str:
    if request.dimensions:
        vector = vector[: request.dimensions]
        if request.normalizes:
            vector = normalize(vector)
    if request.is_base64:
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return vector.tolist()
