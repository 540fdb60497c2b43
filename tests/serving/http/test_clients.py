"""Clients that come together, come back, leave, or do not read."""

import asyncio
import contextlib
import json
import socket
import threading

import pytest

from layerfeed import generate_batch
from layerfeed.serving.http.admission import Limits
from layerfeed.serving.http.responder import Responder
from tests.support.chats import user
from tests.support.engine import watch_calls
from tests.support.serving import Gate, added_up, events_in, finish, serving

TEXT = "/v1/completions"
# Every token is the same, so the reply ends only at its limit.
ENDLESS = {"prompt": "Once", "max_tokens": 2000, "logit_bias": {"70": 100}}


def test_concurrent_requests_share_passes(served, shared_model):
    prompts = [f"Question {number}" for number in range(16)]
    expected = generate_batch(shared_model, prompts, max_new_tokens=6)
    before = served.metric("passes_total")
    with Gate(shared_model):
        connections = [served.begin(TEXT, {"prompt": each, "max_tokens": 6}) for each in prompts]
        served.wait_for("active_rows", 16)
    found = [json.loads(finish(each).data)["choices"][0]["text"] for each in connections]
    assert found == [each.text for each in expected]
    assert served.metric("passes_total") - before <= 7  # The first may have started alone.


def test_a_later_turn_computes_only_what_is_new(stream, tiny, shared_model):
    model = stream(tiny)
    calls = watch_calls(model)
    chat = [user("Tell me a long story.")]
    with serving(model) as served:
        first = served.client.chat.completions.create(model="any", messages=chat, max_tokens=1)
        chat += [{"role": "assistant", "content": "No."}, user("Why?")]
        calls.clear()
        second = served.client.chat.completions.create(model="any", messages=chat, max_tokens=1)
    cached = second.usage.prompt_tokens_details.cached_tokens
    # The template's last four tokens are not in the next turn.
    assert cached == first.usage.prompt_tokens - len("bot]")
    assert sum(map(sum, calls.values())) == second.usage.prompt_tokens - cached
    (expected,) = generate_batch(shared_model, [chat], max_new_tokens=1)
    assert second.choices[0].message.content == expected.text


def test_a_lone_request_uses_the_draft(stream, target, draft):
    (expected,) = generate_batch(stream(target), ["Once"], max_new_tokens=24)
    with serving(stream(target, draft=draft)) as served:
        response = served.send(TEXT, {"prompt": "Once", "max_tokens": 24, "stream": True})
        assert served.metric("passes_total") < len(expected.token_ids) == 24
    assert added_up(events_in(response.data))[0]["text"] == expected.text


@pytest.mark.parametrize("streams", [True, False])
def test_a_client_that_leaves_frees_its_rows(served, shared_model, streams):
    left = served.metric("requests_total", status="499")
    before = served.metric("passes_total")
    with Gate(shared_model) as gate:
        gate.allow()
        connection = served.begin(TEXT, ENDLESS | {"n": 2, "stream": streams})
        if streams:
            assert connection.getresponse().readline().startswith(b"data: ")
        for _ in range(2):
            gate.wait_for_a_pass()
        assert (served.metric("active_rows"), served.metric("queue_rows")) == (2, 2)
        connection.close()
        served.wait_for("requests_total", left + 1, status="499")
        assert (served.metric("active_rows"), served.metric("queue_tokens")) == (0, 0)
    assert served.send(TEXT, ENDLESS | {"max_tokens": 3}).status == 200
    assert served.metric("passes_total") - before == 2 + 3


def test_a_client_that_leaves_in_its_body_frees_its_place(served, caplog):
    connection = served.begin(TEXT, b'{"prompt": "On', {"Content-Length": "100"})
    served.wait_for("queue_rows", 1)
    connection.close()
    served.wait_for("queue_rows", 0)
    assert not caplog.records


def test_a_client_that_falls_silent_in_its_body_loses_its_place(served, monkeypatch):
    monkeypatch.setattr("layerfeed.serving.http.bodies.SILENT_SECONDS", 0.01)
    assert served.send(TEXT, b'{"prompt": "On', {"Content-Length": "100"}).status == 408
    assert served.metric("queue_rows") == 0


def not_reading(served, body):
    connection = served.connect()
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.request("POST", TEXT, json.dumps(body))
    return connection


def test_a_client_that_does_not_read_holds_nobody_up(shared_model):
    # The name is in every chunk, so a few passes fill the connection.
    body = ENDLESS | {"model": "m" * 1000, "n": 400, "max_tokens": 40, "stream": True}
    with serving(shared_model, limits=Limits(rows=400)) as served, Gate(shared_model) as gate:
        connection = not_reading(served, body)
        for _ in range(40):
            gate.wait_for_a_pass()
            gate.allow()
        served.wait_for("queue_rows", 0)
        gate.allow()
        assert served.send(TEXT, {"prompt": "Hi", "max_tokens": 1}).status == 200
        assert served.metric("requests_total", route=TEXT) <= 1  # The stream has not ended.
        chunks = events_in(finish(connection).data)
    assert {each["text"] for each in added_up(chunks)} == {shared_model.tokenizer.decode([70] * 40)}
    assert len(chunks) < 400 * 25  # Nothing was written for it while it did not read.


def test_an_unread_answer_counts_against_the_limit_until_its_client_is_dropped(
    shared_model, monkeypatch
):
    large = {"prompt": "a" * 1500, "echo": True, "max_tokens": 0, "n": 1000}
    with serving(shared_model, limits=Limits(bytes=10**6)) as served:
        served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        with contextlib.closing(not_reading(served, large)) as connection:
            connection.getresponse()
            assert served.send(TEXT, ENDLESS | {"max_tokens": 1}).status == 429
        served.wait_for("requests_total", 2, route=TEXT)
        monkeypatch.setattr("layerfeed.serving.http.responder.UNREAD_SECONDS", 0.05)
        with contextlib.closing(not_reading(served, large)):
            served.wait_for("requests_total", 3, route=TEXT)
            assert served.send(TEXT, ENDLESS | {"max_tokens": 1}).status == 200


def test_a_large_body_holds_up_no_small_one_and_is_kept_alive(served, shared_model, monkeypatch):
    monkeypatch.setattr("layerfeed.serving.http.inference.KEEP_ALIVE_SECONDS", 0.01)
    may_go_on, call = threading.Event(), type(shared_model.tokenizer).__call__

    def slowly(tokenizer, text, **options):
        assert text != "slow" or may_go_on.wait(60)
        return call(tokenizer, text, **options)

    monkeypatch.setattr(type(shared_model.tokenizer), "__call__", slowly)
    large = served.begin(TEXT, {"prompt": ["slow"] * 65, "max_tokens": 1, "stream": True})
    response = large.getresponse()
    assert response.readline() == b": keep-alive\n"
    assert served.send(TEXT, ENDLESS | {"max_tokens": 1}).status == 200
    may_go_on.set()
    assert len(added_up(events_in(response.read().lstrip()))) == 65
    large.close()


def test_stopping_answers_the_requests_in_flight_without_waiting_for_the_pass(shared_model):
    with serving(shared_model) as served, Gate(shared_model) as gate:
        gate.allow()
        streaming = served.begin(TEXT, ENDLESS | {"stream": True})
        stream = streaming.getresponse()
        waiting = served.begin(TEXT, ENDLESS)
        uploading = served.begin(TEXT, b"{", {"Content-Length": "100"})
        served.wait_for("queue_rows", 3)
        served.server.close()
        assert [finish(each).status for each in (waiting, uploading)] == [503, 503]
        assert events_in(stream.read())[-1]["error"]["code"] == "unavailable"
        streaming.close()
        with pytest.raises(ConnectionRefusedError):
            served.send("/health")


def test_stopping_just_after_an_answer_sends_no_second_one(shared_model, monkeypatch, caplog):
    send_whole = Responder.send_whole

    async def send_and_stop(responder, response):
        await send_whole(responder, response)
        served.server._app.inference.stop()
        await asyncio.sleep(1)

    monkeypatch.setattr(Responder, "send_whole", send_and_stop)
    with serving(shared_model) as served:
        assert served.send(TEXT, ENDLESS | {"max_tokens": 1}).status == 200
    assert not caplog.records
