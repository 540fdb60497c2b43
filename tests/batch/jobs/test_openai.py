"""Requests as OpenAI and other providers take them."""

import json

import pytest

from layerfeed.cli.main import main
from tests.support.chats import user

CHAT = {"messages": [user("Hi")], "max_tokens": 2}
TEXT = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture
def batch(copy, tmp_path):
    def run(*requests):
        lines = [json.dumps({"custom_id": n} | request) for n, request in enumerate(requests)]
        (tmp_path / "in").write_text("\n".join(lines))
        (tmp_path / "out").unlink(missing_ok=True)
        places = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
        assert main(["batch", str(copy), *places, "--device", "cpu"]) == 0
        rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
        return [row["response"]["body"] for row in sorted(rows, key=lambda row: row["custom_id"])]

    return run


def test_the_routes_of_other_providers(batch):
    chats = ["/chat/completions", "v4/chat/completions/", "/openai/v1/chat/completions?x=1", None]
    first, *others, text, bare, wrong = batch(
        {"method": "POST", "url": "/v1/chat/completions", "body": CHAT},
        {"body": CHAT},
        *({"method": "post", "url": url, "body": CHAT} for url in chats),
        {"url": "/completions", "body": TEXT},
        {"method": None, "body": TEXT},
        {"url": "/v1/responses", "body": CHAT},
    )
    assert [body["choices"] for body in others] == [first["choices"]] * 5
    assert (bare["object"], bare["choices"]) == ("text_completion", text["choices"])
    assert '"url" must be' in wrong["error"]["message"]
    assert wrong["error"]["type"] == "invalid_request_error"


def test_fields_that_ask_for_nothing(batch):
    idle = {
        "safety_identifier": "someone",
        "prompt_cache_key": "key",
        "service_tier": "flex",
        "tool_choice": "none",
        "parallel_tool_calls": True,
        "modalities": ["text"],
    }
    asking = [{"best_of": 2}, {"modalities": ["text", "audio"]}]
    plain, same, *refused = batch(*({"body": CHAT | more} for more in [{}, idle, *asking]))
    assert same["choices"] == plain["choices"]
    for body, name in zip(refused, ("best_of", "modalities"), strict=True):
        assert f"'{name}' is not supported" in body["error"]["message"]


def test_reasoning_effort_goes_to_a_template_that_has_it(batch, copy):
    requests = [{"body": CHAT | {"reasoning_effort": effort}} for effort in (None, "high", 3)]
    assert "template has no reasoning_effort" in batch(*requests)[1]["error"]["message"]
    (copy / "chat_template.jinja").write_text("{{ reasoning_effort or 'medium' }}")
    usual, high, bad = batch(*requests)
    assert [body["usage"]["prompt_tokens"] for body in (usual, high)] == [
        len("medium"),
        len("high"),
    ]
    assert "must be a word" in bad["error"]["message"]


def test_a_row_that_breaks_the_tokenizer_is_an_error_row(batch, copy):
    path = copy / "tokenizer.json"
    saved = json.loads(path.read_text("utf-8"))
    saved["model"] = {"type": "WordLevel", "vocab": {"Hi": 5}, "unk_token": "absent"}
    path.write_text(json.dumps(saved))
    bad, good = batch({"body": TEXT | {"prompt": "Unknown"}}, {"body": TEXT})
    assert "Missing [UNK] token" in bad["error"]["message"]
    assert good["usage"]["prompt_tokens"] == 1
