"""Bad requests, the limits, and who may call."""

import json

import openai
import pytest
from openai.types import ErrorObject

from layerfeed.serving.http import address
from layerfeed.serving.http.admission import Limits
from tests.support.chats import user
from tests.support.serving import Gate, finish, serving

CHAT, TEXT, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HI = {"messages": [user("Hi")], "max_tokens": 1}
ONCE = {"prompt": "Once", "max_tokens": 1}


@pytest.fixture(scope="module")
def narrow(shared_model):
    limits = Limits(body=1000, rows=4, tokens=100, bytes=1500)
    with serving(shared_model, limits=limits) as endpoint:
        yield endpoint


def refusal(response):
    """The status and the message of a response that has OpenAI's shape of an error."""
    assert response.headers["Content-Type"] == "application/json"
    error = ErrorObject.model_validate(json.loads(response.data)["error"], strict=True)
    return f"{response.status} {error.message}"


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (TEXT, b"", "400 The body is not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', "400 The body is not valid JSON"),
        pytest.param(TEXT, b"[" * 100_000, "400 The body is not valid JSON", id="deep"),
        (TEXT, b"[]", "400 The body must be a JSON object"),
        (TEXT, {"prompt": []}, '400 "prompt" must be'),
        (TEXT, {"prompt": [[1], 2]}, '400 "prompt" must be'),
        (TEXT, {"prompt": [999]}, "400 It has a token id outside"),
        (TEXT, ONCE | {"\ud800": 1}, "400 The field '\\ud800' is not supported"),
        (TEXT, ONCE | {"max_tokens": 9999}, "400 4 tokens of prompt and 9999 more exceed"),
        (TEXT, ONCE | {"stream": "yes"}, '400 "stream" must be true or false'),
        (TEXT, ONCE | {"stream": True, "temperature": -1}, "400 temperature is '-1'"),
        (TEXT, ONCE | {"stream_options": True}, '400 "stream_options" must be an object'),
        (TEXT, ONCE | {"stream_options": {"other": 1}}, "400 'other' in stream_options"),
        (TEXT, ONCE | {"stop": ["a"] * 65}, '400 "stop" takes up to 64 strings'),
        (TEXT, ONCE | {"stop": "a" * 257}, '400 "stop" takes up to 64 strings'),
        (TEXT, ONCE | {"model": "m" * 1025}, '400 "model" has over 1,024'),
        (TEXT, {"prompt": ["a"] * 9999, "n": 1024}, "400 The request comes to 10,238,976 rows"),
        (CHAT, ONCE, '400 "messages" must be'),
        (EMBEDDINGS, {"input": "a", "stream": True}, "400 The field 'stream' is not supported"),
        ("/v1/responses", {}, "404 There is no route '/v1/responses'"),
        (f"{CHAT}/", HI, "404 There is no route"),
        (CHAT, None, "405 This route does not take GET. Use POST."),
        ("/health", {}, "405 This route does not take POST."),
    ],
)
def test_a_bad_request_is_told_why(served, path, body, expected, caplog):
    assert refusal(served.send(path, body)).startswith(expected)
    assert (served.metric("queue_rows"), served.metric("passes_total")) == (0, 0)
    assert not caplog.records


def test_a_request_cannot_name_anything_to_load(served, server, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ raise_exception('It was loaded.') }}")
    url = f"{server.url}/config.json"
    for fields in (
        {"chat_template": str(template)},
        {"chat_template_kwargs": {"chat_template": template.read_text()}},
        {"chat_template_kwargs": {"tokenizer_kwargs": {"truncation": True}}},
        {"messages": [user([{"type": "image_url", "image_url": {"url": url}}])]},
        {"messages": [user([{"type": "file", "file": {"filename": str(template)}}])]},
        {"guided_json": {"$ref": url}},
        {"guided_json": {"$ref": (server.folder / "config.json").as_uri()}},
        {"guided_json": str(server.folder / "config.json")},
    ):
        told = refusal(served.send(CHAT, HI | fields))
        assert told.startswith("400")
        assert "It was loaded" not in told
    assert json.loads(served.send(CHAT, HI | {"model": server.url}).data)["model"] == server.url
    assert server.requests == []


def test_the_labels_of_the_metrics_are_few(served):
    before = served.metric("requests_total", route="other")
    for path in ("/quokka", "/v1/models/quokka"):
        served.send(path)
    served.wait_for("requests_total", before + 2, route="other")
    assert b"quokka" not in served.send("/metrics").data


def test_a_large_body_is_refused_before_it_has_come(narrow):
    stated = narrow.send(TEXT, b"", {"Content-Length": "1001"})
    chunked = narrow.connect()
    chunked.putrequest("POST", TEXT)
    chunked.putheader("Transfer-Encoding", "chunked")
    chunked.endheaders((b"200\r\n" + b" " * 0x200 + b"\r\n") * 2)  # It never ends.
    for response in (stated, finish(chunked)):
        assert refusal(response).startswith("413 The body is over the limit of 1 kB")
    assert narrow.send(TEXT, json.dumps(ONCE).ljust(1000)).status == 200
    with pytest.raises(openai.APIStatusError, match="413"):  # It sends all before it reads.
        narrow.client.completions.create(model="any", prompt="a" * 10_000_000)
    assert narrow.client.completions.create(model="any", **ONCE).choices


@pytest.mark.parametrize(
    ("body", "rows", "unit"),
    [
        (ONCE | {"n": 4}, 4, "4 rows"),
        (ONCE | {"prompt": ["a", "b", "c"]}, 3, "4 rows"),
        (ONCE | {"max_tokens": 47}, 1, "100 tokens"),
        (ONCE | {"max_tokens": 3, "logprobs": 20}, 1, "100 tokens"),
        (ONCE | {"user": "u" * 800}, 1, "1,500 bytes"),
    ],
)
def test_a_full_queue_refuses_without_waiting_for_a_pass(narrow, shared_model, body, rows, unit):
    with Gate(shared_model):
        first = narrow.begin(TEXT, body)
        narrow.wait_for("active_rows", rows)
        response = narrow.send(TEXT, body)
    assert refusal(response).startswith(f"429 The queue is full: it takes {unit}")
    assert response.headers["Retry-After"] == "1"
    assert finish(first).status == narrow.send(TEXT, body).status == 200


def test_a_request_that_could_never_fit_the_queue_is_a_bad_one(narrow):
    too_long = narrow.send(TEXT, ONCE | {"max_tokens": 97})
    assert refusal(too_long).startswith("400 The request comes to 101 tokens")
    too_many = narrow.send(EMBEDDINGS, {"input": ["a"] * 5})
    assert refusal(too_many).startswith("400 The request comes to 5 rows")


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("localhost", "LOCALHOST:1", "[::1]:80", "127.0.0.2")),
        *(("Host", host, 403) for host in ("site.test", "localhost.site.test", "[", "")),
        ("Origin", "http://localhost:3000", 200),
        *(("Origin", origin, 403) for origin in ("http://127.0.0.1.site.test", "null")),
    ],
)
def test_on_loopback_a_foreign_host_or_origin_is_refused(served, header, value, status):
    response = served.send("/v1/models", headers={header: value})
    assert response.status == status
    assert status == 200 or "Host or Origin" in refusal(response)


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://site.test"])
def test_only_a_local_page_passes_its_browsers_preflight(shared_model, origin):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    with serving(shared_model, api_key="sesame") as served:
        connection = served.connect()
        connection.request("OPTIONS", TEXT, headers=asking)
        responses = [finish(connection), served.send(TEXT, ONCE, {"Origin": origin})]
    for response in responses:
        allowed = response.getheader("Access-Control-Allow-Origin")
        assert (response.status == 200, allowed == origin) == ("localhost" in origin,) * 2


def test_the_key_is_needed_for_all_but_health(shared_model):
    with serving(shared_model, api_key="sesame") as served:
        assert served.client.completions.create(model="any", **ONCE).choices
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="sesam").models.list()
        for given in ("", "sesame", "Basic sesame", "Bearer sesamé"):
            headers = {"Authorization": given}
            for path, body in ((TEXT, ONCE), ("/metrics", None), ("/other", None)):
                told = refusal(served.send(path, body, headers))
                assert told.startswith("401")
                assert "sesame" not in told
            assert served.send("/health", headers=headers).status == 200


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [
        *((host, None, True) for host in ("0.0.0.0", "::", "192.0.2.1")),
        *((host, None, False) for host in ("127.0.0.1", "::1")),
        ("0.0.0.0", "sesame", False),
    ],
)
def test_any_other_address_without_a_key_is_warned_of(host, key, warns, caplog):
    address.warn_if_open_to_all(host, key)
    assert ("there is no key" in caplog.text) == warns
