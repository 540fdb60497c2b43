"""Server-sent events, as the openai package reads them."""

import json

import openai
import pytest

from tests.support.chats import HERMES, tool_template, user, write_scripted
from tests.support.serving import Gate, added_up, events_in, serving

CHAT = {"model": "any", "messages": [user("Hi")], "max_tokens": 8}
TEXT = {"model": "any", "prompt": "Once", "max_tokens": 8}
SAMPLED = {"n": 3, "temperature": 2.0, "seed": 1}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | SAMPLED | {"logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", CHAT | {"guided_regex": "a{3}[bc]{2}", "logprobs": True}),
        ("/v1/completions", TEXT | SAMPLED | {"prompt": ["A", "Bé"], "echo": True, "logprobs": 1}),
        ("/v1/completions", TEXT | {"echo": True, "logprobs": 0, "max_tokens": 0}),
        ("/v1/completions", TEXT | SAMPLED | {"stop": ["wor", "d1"]}),
    ],
)
def test_a_stream_adds_up_to_the_whole_answer(served, path, body):
    served.send(path, body)  # Both of the next find the same in the cache.
    whole = json.loads(served.send(path, body).data)
    response = served.send(path, body | WITH_USAGE)
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert response.data.endswith(b"\n\ndata: [DONE]\n\n")
    *chunks, last = events_in(response.data)
    assert added_up(chunks) == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}


def test_the_openai_package_adds_up_several_choices(served):
    body = CHAT | SAMPLED | {"logprobs": True}
    served.client.chat.completions.create(**body)
    whole = served.client.chat.completions.create(**body)
    with served.client.chat.completions.stream(**body) as stream:
        found = stream.until_done().current_completion_snapshot
    assert [(each.message.content, each.logprobs) for each in found.choices] == [
        (each.message.content, each.logprobs) for each in whole.choices
    ]


def test_reasoning_words_and_a_tool_call(stream, ram_path):
    call = '<tool_call>\n{"name": "now", "arguments": {"in": "Oslo"}}\n</tool_call>'
    special = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    write_scripted(ram_path, f"<think>Hm</think>Wait.\n{call}</s>", special)
    (ram_path / "chat_template.jinja").write_text(tool_template(HERMES))
    tools = [{"type": "function", "function": {"name": "now", "description": "The time."}}]
    body = CHAT | {"max_tokens": 100, "tools": tools}
    with serving(stream(ram_path)) as served:
        (whole,) = served.client.chat.completions.create(**body).choices
        with served.client.chat.completions.stream(**body) as events:
            (streamed,) = events.get_final_completion().choices
        # The package's own form of the reply goes back as the next turn.
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "12"}
        later = {"messages": [user("Hi"), streamed.message, result], "max_tokens": 1}
        assert served.client.chat.completions.create(**body | later).choices
    for choice in (whole, streamed):
        message = choice.message
        (found,) = message.tool_calls
        assert (message.reasoning_content, message.content) == ("Hm", "Wait.")
        assert (found.function.name, found.function.arguments) == ("now", '{"in": "Oslo"}')
        assert (found.id, choice.finish_reason) == (result["tool_call_id"], "tool_calls")


def test_a_token_is_sent_before_the_next_pass(served, shared_model):
    with Gate(shared_model) as gate:
        gate.allow()
        stream = served.client.completions.create(**TEXT, logit_bias={"70": 100}, stream=True)
        assert next(stream).choices[0].text == shared_model.tokenizer.decode([70])
    assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"


def test_comments_keep_a_stream_alive_during_a_long_pass(served, shared_model, monkeypatch):
    monkeypatch.setattr("layerfeed.serving.http.inference.KEEP_ALIVE_SECONDS", 0.01)
    with Gate(shared_model):
        connection = served.begin("/v1/completions", TEXT | {"stream": True})
        response = connection.getresponse()
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        stream = served.client.completions.create(**TEXT, stream=True)
    (choice,) = added_up(events_in(response.read()))
    connection.close()
    assert "".join(chunk.choices[0].text for chunk in stream) == choice["text"]


def test_an_early_error_has_its_status_and_a_late_one_is_an_event(served, shared_model):
    def fail(*_):
        raise ValueError("It read https://user:secret@127.0.0.1/model?signature=secret")

    failures = served.metric("requests_total", status="500")
    with Gate(shared_model) as gate:
        gate.allow()
        stream = served.client.chat.completions.create(**CHAT, stream=True)
        hook = shared_model.model.layers[1].register_forward_pre_hook(fail)
    with hook:
        with pytest.raises(openai.APIError, match="The model failed: ValueError") as late:
            list(stream)
        with pytest.raises(openai.InternalServerError) as early:
            served.client.chat.completions.create(**CHAT, stream=True)
    assert late.value.body == early.value.body
    assert "secret" not in str(late.value)
    served.wait_for("requests_total", failures + 2, status="500")
    assert served.client.chat.completions.create(**CHAT).choices
