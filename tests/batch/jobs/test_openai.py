"""Requests as OpenAI and other providers take them."""

import json
import math

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from layerfeed.batch.openai.choices import chat_choice
from layerfeed.batch.tokens import replies
from layerfeed.batch.tokens.spelling import Spelling
from layerfeed.cli.main import main
from tests.support.chats import HERMES, tool_template, user

CHAT = {"messages": [user("Hi")], "max_tokens": 2}
TEXT = {"prompt": "Hi", "max_tokens": 2}
CLOSING_BRACE = "95"
TYPES = {"chat.completion": ChatCompletion, "text_completion": Completion}


@pytest.fixture
def batch(copy, tmp_path):
    def run(*requests):
        lines = [json.dumps({"custom_id": n} | request) for n, request in enumerate(requests)]
        (tmp_path / "in").write_text("\n".join(lines))
        (tmp_path / "out").unlink(missing_ok=True)
        places = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
        assert main(["batch", str(copy), *places, "--device", "cpu"]) == 0
        lines = (tmp_path / "out").read_text().splitlines()
        rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
        bodies = [row["response"]["body"] for row in sorted(rows, key=lambda row: row["custom_id"])]
        for body in bodies:
            if "error" in body:
                ErrorObject.model_validate(body["error"], strict=True)
            else:
                TYPES[body["object"]].model_validate(body, strict=True)
        return bodies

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


def test_each_way_to_give_the_form_of_an_answer(batch):
    schema = {"const": [1, "a"]}
    forms = [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": schema},
            }
        },
        {"structured_outputs": {"json": json.dumps(schema), "regex": None}},
        {"structured_outputs": {"regex": r'\[1, "a"\]'}},
        {"structured_outputs": {"choice": ['[1, "a"]']}},
        {"guided_json": schema, "response_format": {"type": "text"}},
        {"guided_regex": r'\[1, "a"\]'},
        {"guided_choice": ['[1, "a"]']},
        {"response_format": {"type": "json_object"}, "logit_bias": {CLOSING_BRACE: 100}},
    ]
    bodies = batch(*({"body": CHAT | form | {"max_tokens": 20}} for form in forms))
    contents = [body["choices"][0]["message"]["content"] for body in bodies]
    assert contents == ['[1, "a"]'] * 7 + ["{}"]


def test_the_logprobs_of_a_chat(batch):
    asking = {"guided_choice": ["é"], "max_tokens": 5, "logprobs": True}
    bare, full = batch({"body": CHAT | asking}, {"body": CHAT | asking | {"top_logprobs": 3}})
    content = full["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in content] == [r"\xc3", r"\xa9", "</s>"]
    assert bytes(content[0]["bytes"] + content[1]["bytes"]).decode() == "é"
    for entry, alone in zip(content, bare["choices"][0]["logprobs"]["content"], strict=True):
        best, second, third = (each["logprob"] for each in entry["top_logprobs"])
        assert 0 > best >= second >= third
        assert (alone["logprob"], alone["top_logprobs"]) == (pytest.approx(entry["logprob"]), [])


def test_an_impossible_token_has_a_logprob_that_json_can_hold(tiny):
    completion = replies.Completion(
        text="",
        token_ids=[5],
        finish_reason="length",
        logprobs=[math.nan],
        top_logprobs=[{6: -math.inf}],
    )
    choice = chat_choice(completion, Spelling(AutoTokenizer.from_pretrained(tiny)))
    (entry,) = choice["logprobs"]["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999


def test_the_logprobs_of_an_echo(batch):
    asking = {"prompt": "aéb", "echo": True, "logprobs": 1}
    prompt, both = batch(
        {"body": asking | {"max_tokens": 0}}, {"body": asking | {"guided_choice": ["cd"]}}
    )
    assert prompt["choices"][0]["text"] == "aéb"
    assert prompt["usage"] == {"prompt_tokens": 4, "completion_tokens": 0, "total_tokens": 4}
    (choice,) = both["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], both["usage"]["completion_tokens"]) == ("aébcd", 3)
    assert logprobs["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "b", "c", "d", "</s>"]
    assert logprobs["text_offset"] == [0, 1, 1, 2, 3, 4, 5]
    assert logprobs["token_logprobs"][0] == 0 > max(logprobs["token_logprobs"][1:])
    for place, top in enumerate(logprobs["top_logprobs"]):
        assert top[logprobs["tokens"][place]] == logprobs["token_logprobs"][place]


def test_several_choices(batch):
    drawn = CHAT | {"top_k": 200, "guided_regex": "[a-z]{4}", "max_tokens": 9}
    both, second = batch({"body": drawn | {"n": 2, "seed": 1}}, {"body": drawn | {"seed": 2}})
    assert [choice["index"] for choice in both["choices"]] == [0, 1]
    first_message, second_message = (choice["message"] for choice in both["choices"])
    assert first_message != second_message == second["choices"][0]["message"]
    assert both["usage"]["completion_tokens"] == 10
    assert both["usage"]["prompt_tokens"] == second["usage"]["prompt_tokens"]


def test_a_tool_call(batch, copy):
    (copy / "chat_template.jinja").write_text(tool_template(HERMES))
    parameters = {"properties": {"city": {"const": "Łódź"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "rain", "parameters": parameters}}
    (body,) = batch({"body": CHAT | {"tools": [tool], "tool_choice": tool, "max_tokens": 99}})
    (choice,) = body["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "rain", "arguments": '{"city": "Łódź"}'}


def test_bad_fields(batch):
    cases = [
        (CHAT | {"response_format": {"type": "yaml"}}, 'must have the "type"'),
        (CHAT | {"response_format": {"type": "json_schema"}}, "has no schema"),
        (CHAT | {"structured_outputs": {"grammar": "x"}}, "Remove 'grammar'"),
        (CHAT | {"guided_regex": "a", "guided_choice": ["a"]}, "only one schema"),
        (CHAT | {"top_logprobs": 2}, 'needs "logprobs": true'),
        (CHAT | {"logprobs": True, "top_logprobs": 21}, "may ask for 20"),
        (CHAT | {"echo": True}, "'echo' is not supported on /v1/chat/completions"),
        (CHAT | {"repetition_penalty": 0}, "above 0"),
        (TEXT | {"tools": [{"name": "now"}]}, "'tools' is not supported on /v1/completions"),
        (TEXT | {"max_tokens": 0, "logprobs": 0}, "above 0"),
    ]
    *refused, _ = batch(*({"body": body} for body, _ in cases), {"body": TEXT})
    for body, (_, message) in zip(refused, cases, strict=True):
        assert message in body["error"]["message"]
