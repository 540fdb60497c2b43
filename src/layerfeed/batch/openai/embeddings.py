"""OpenAI's `/v1/embeddings`: from a body to rows, and from their vectors to a body."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerfeed.batch.embedding import Embedding
from layerfeed.batch.rows import Row
from layerfeed.batch.sentences.layers import normalize
from layerfeed.common.errors import OptionError

EMBEDDINGS = "/v1/embeddings"
_KNOWN_FIELDS = {"input", "model", "encoding_format", "dimensions", "user"}
_FORMATS = ("float", "base64")


@dataclass(eq=False, kw_only=True)
class EmbeddingRequest:
    """A request with a row for each of its texts.

    Vectors are cut to `dimensions` if that is set, and then made of unit length if `normalizes`.
    """

    model: str
    is_base64: bool
    dimensions: int | None
    normalizes: bool
    rows: list[Row] = field(default_factory=list, repr=False)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)

    def response(self, serial: str, vectors: Sequence[Tensor]) -> dict[str, Any]:
        """The body of the response, from a vector for each row. It has no id for `serial`."""
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, self)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}


def parse_request(
    embedding: Embedding, body: Mapping[str, Any], model_name: str
) -> EmbeddingRequest:
    """Turn the fields of a body that are not null into rows, or raise `OptionError`.

    The response names the model as `model_name`, unless the request has a name for it.
    """
    for name in sorted(body.keys() - _KNOWN_FIELDS):
        raise OptionError(f"The field {name[:50]!r} is not supported. Remove it.")
    encoding = body.get("encoding_format", "float")
    if encoding not in _FORMATS:
        raise OptionError('"encoding_format" must be "float" or "base64".')
    request = EmbeddingRequest(
        model=str(body.get("model", model_name)),
        is_base64=encoding == "base64",
        dimensions=_dimensions(body.get("dimensions"), embedding.recipe.width),
        normalizes=embedding.recipe.normalizes,
    )
    for number, text in enumerate(_texts(body.get("input"))):
        try:
            request.rows.append(embedding.row(None, text))
        except OptionError as error:
            raise OptionError(f'Item {number} of "input": {error}') from None
    return request


def row_count(body: Mapping[str, Any]) -> int:
    """How many rows `parse_request` would make. It tokenizes nothing."""
    return len(_texts(body.get("input")))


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


def _encoded(vector: Tensor, request: EmbeddingRequest) -> list[float] | str:
    if request.dimensions:
        vector = vector[: request.dimensions]
        if request.normalizes:
            vector = normalize(vector)
    if request.is_base64:
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return vector.tolist()
