"""Rows for `/v1/embeddings`, against the openai package's types."""

import base64
import json

import numpy as np
import pytest
import torch
from openai.types import CreateEmbeddingResponse

from layerfeed import AutoModel, embed
from layerfeed.batch.embedding import Embedding
from layerfeed.batch.jobs.input import Line, is_embedding
from layerfeed.batch.jobs.openai import answer, parse_embedding_request
from layerfeed.batch.runner import run_in_order
from layerfeed.common.errors import OptionError
from tests.support.sentences import write_backbone, write_old_files


@pytest.fixture(scope="module")
def model(ram):
    folder = write_old_files(write_backbone(ram / "embedding-rows"), later=["Normalize"])
    model = AutoModel.from_pretrained(folder, device="cpu")
    with model.feed:
        yield model


def line_of(body, url="/v1/embeddings"):
    return Line(0, 1, "row", {"url": url, "body": body})


def respond(model, **body):
    embedding = Embedding(model)
    request = parse_embedding_request(embedding, line_of(body), "tiny")
    assert all(row.key is request for row in request.rows)
    vectors = run_in_order(model, embedding, request.rows)
    return json.loads(answer("batch_req_1", request, vectors))["response"]["body"]


@pytest.mark.parametrize(
    ("given", "texts", "tokens"),
    [
        ("one", ["one"], 5),
        (["one", "three"], ["one", "three"], 12),
        ([5, 6], [[5, 6]], 2),
        ([[5, 6], [7]], [[5, 6], [7]], 3),
    ],
)
def test_each_form_of_input(model, given, texts, tokens):
    body = respond(model, input=given, user="someone", dimensions=None)
    response = CreateEmbeddingResponse.model_validate(body, strict=True)
    assert [item.index for item in response.data] == list(range(len(texts)))
    assert (response.model, response.usage.prompt_tokens) == ("tiny", tokens)
    vectors = torch.tensor([item.embedding for item in response.data])
    torch.testing.assert_close(vectors, embed(model, texts))


def test_fewer_dimensions_are_normalised_again_and_may_be_base64(model):
    body = respond(model, input="one", dimensions=8, encoding_format="base64")
    vector = np.frombuffer(base64.b64decode(body["data"][0]["embedding"]), "<f4")
    start = embed(model, ["one"])[0, :8]
    torch.testing.assert_close(torch.tensor(vector), start / start.norm())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, '"input" must be'),
        ({"input": []}, '"input" must be'),
        ({"input": ["one", 5]}, 'Item 1 of "input"'),
        ({"input": [5, True]}, "Give a string or a list of token ids"),
        ({"input": "one", "dimensions": 65}, "from 1 to 64"),
        ({"input": "one", "dimensions": True}, "from 1 to 64"),
        ({"input": "one", "encoding_format": "hex"}, '"encoding_format" must be'),
        ({"input": "one", "temperature": 0}, "'temperature' is not supported"),
        ("one", '"body" must be an object'),
    ],
)
def test_a_bad_row(model, body, message):
    with pytest.raises(OptionError, match=message):
        parse_embedding_request(Embedding(model), line_of(body), "tiny")


def test_which_lines_ask_for_embeddings():
    assert is_embedding(line_of({}, "/openai/v1/embeddings/?api-version=1"))
    assert is_embedding(line_of({"input": "one"}, None))
    assert not is_embedding(line_of({"input": "one"}, "/v1/responses"))
    assert not is_embedding(line_of({"prompt": "one"}, None))
    assert not is_embedding(Line(0, 1, fault="It is not JSON."))
