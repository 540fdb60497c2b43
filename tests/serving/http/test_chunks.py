"""Whatever a model writes, and however it is cut into passes, the chunks add up to the answer."""

import copy
import json
import random

import pytest

from layerfeed.batch.openai.completions import CHAT, TEXT, parse_request
from layerfeed.batch.rows import Progress, TokenScore
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.batch.tokens.replies import ReplyDecoder
from layerfeed.serving.http.chunks import Chunks
from layerfeed.serving.http.errors import ApiError
from tests.batch.test_tools import FAMILIES, NOW, RAIN, TOOLS, UNKNOWN, UNKNOWN_FIELD, written
from tests.support.chats import tool_template, user
from tests.support.scripts import like_llama_2, open_marked
from tests.support.serving import added_up, events_in

WORDS = ["a", "ab", "bc", " ", " a", "\n", "é", "中", "\u3000", "<", "{", "<s>"]
THINKING = ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>']
ROUNDS = 40


@pytest.fixture(scope="module")
def shared_model(ram):
    with open_marked(ram / "chunks", SPECIAL) as model:
        yield model


@pytest.fixture
def model(shared_model):
    tokenizer = shared_model.tokenizer
    shared_model.tokenizer = copy.deepcopy(tokenizer)
    yield shared_model
    shared_model.tokenizer = tokenizer


def stream(model, body, ids):
    """The chunks and the answer for a reply, of which each token is seen before its result."""
    url = CHAT if "messages" in body else TEXT
    request = parse_request(PromptEncoder(model), url, body | {"max_tokens": len(ids)}, "any")
    (row,) = request.rows
    decoder = ReplyDecoder(model)
    chunks = Chunks(request, decoder, "1", has_usage=False)
    data = b""
    for count in range(1, len(ids) + 1):
        scored = (row.ids[1:] if row.options.echo else []) + ids[:count]
        scores = [TokenScore(-1 - n / 8, [token], [-0.5]) for n, token in enumerate(scored)]
        lag = count % 2  # As forced tokens get their scores late.
        row.progress = Progress(tuple(ids[:count]), tuple(scores[: len(scores) - lag]))
        data += chunks.news({})
        if completion := decoder.completion_if_ended(row, ids[:count]):
            break
    completion = decoder.with_scores(row, completion, scores)
    data += chunks.news({row: completion})
    return events_in(data), json.loads(json.dumps(request.response("1", [completion])))["choices"]


def assert_add_up(model, bodies, pieces):
    """Try random replies, and return their choices."""
    chance = random.Random(0)
    choices = []
    for _ in range(ROUNDS):
        text = "".join(chance.choices(pieces, k=chance.randint(1, 7)))
        ids = model.tokenizer.encode(text, add_special_tokens=False)
        ids = chance.choice([[*ids, 2], [*ids, 2], ids[: chance.randint(1, len(ids))]])
        body = chance.choice(bodies) | chance.choice([{}, {}, {"stop": ["abc", "b\n", "é中"]}])
        chunks, expected = stream(model, body, ids)
        assert added_up(chunks) == expected, (text, ids, body)
        choices += expected
    return choices


def chat(**fields):
    return {"messages": [user("Hi")], **fields}


def early_text(chunks):
    """What was sent before the reply had ended."""
    return added_up(chunks[:-1])[0]["message"].get("content")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_stops_parts_of_characters_echoes_and_logprobs(model, kind):
    if kind == "pieces":
        model.tokenizer = like_llama_2()
        model.tokenizer.chat_template = "{{ messages[0].content }}"
    bodies = [chat(), chat(logprobs=True, top_logprobs=1), chat(skip_special_tokens=False)]
    for prompt in ("aé", " "):
        bodies += [{"prompt": prompt, "logprobs": 1, "echo": echo} for echo in (True, False)]
    choices = assert_add_up(model, bodies, WORDS)
    assert {choice["finish_reason"] for choice in choices} == {"stop", "length"}


@pytest.mark.parametrize("is_special", [True, False])
def test_reasoning(model, is_special):
    model.tokenizer.add_tokens(THINKING, special_tokens=is_special)
    bodies = [chat(separate_reasoning=True), {"prompt": "<think>", "separate_reasoning": True}]
    choices = assert_add_up(model, bodies, WORDS + THINKING * 4)
    assert any("reasoning_content" in choice.get("message", {}) for choice in choices)
    for early in (" a", " </think></think>"):  # Later reasoning must not strip what was sent.
        ids = model.tokenizer.encode(f"{early}<think>b</think>c</s>")
        chunks, expected = stream(model, bodies[0], ids)
        assert added_up(chunks) == expected


@pytest.mark.parametrize("family", [*FAMILIES, "by a response template"])
def test_tool_calls(model, family):
    model.tokenizer.chat_template = tool_template(FAMILIES.get(family, UNKNOWN))
    if family not in FAMILIES:
        fields = {"tool_calls": UNKNOWN_FIELD, "content": {"close": "</s>"}}
        model.tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    call = written(model, NOW)
    choices = assert_add_up(model, [chat(tools=TOOLS)], [*WORDS[3:], call, call, call[:12]])
    assert "tool_calls" in {choice["finish_reason"] for choice in choices}

    before = "" if family == "llama" else "Wait."  # Its call is the whole reply.
    ids = model.tokenizer.encode(f"{before}\n{written(model, RAIN)}\n</s>")
    chunks, (choice,) = stream(model, chat(tools=TOOLS), ids)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", before or None)
    assert early_text(chunks) == (before or None)
    chunks, _ = stream(model, chat(tools=TOOLS), model.tokenizer.encode("No call.</s>"))
    assert early_text(chunks) == "No call."


def test_the_channels_of_gpt_oss(model):
    model.tokenizer.add_tokens(HARMONY, special_tokens=True)
    call = "<|channel|>commentary to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}"
    model.tokenizer.chat_template = tool_template(call)
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    pieces = [thought, "<|channel|>final<|message|>Yes", written(model, NOW), " ", "é"]
    choices = assert_add_up(model, [chat(tools=TOOLS), chat()], pieces)
    assert "tool_calls" in {choice["finish_reason"] for choice in choices}
    chunks, _ = stream(
        model, chat(tools=TOOLS), model.tokenizer.encode(f"{thought}{pieces[1]}</s>")
    )
    assert early_text(chunks) == "Yes"


def test_a_reply_that_changes_after_it_was_sent_is_an_error(model):
    request = parse_request(PromptEncoder(model), CHAT, chat(), "any")
    (row,) = request.rows
    decoder = ReplyDecoder(model)
    chunks = Chunks(request, decoder, "1", has_usage=False)
    row.progress = Progress(tuple(model.tokenizer.encode("One")))
    assert b"One" in chunks.news({})
    with pytest.raises(ApiError, match="changed in a part that was sent"):
        chunks.news({row: decoder.completion(row, model.tokenizer.encode("Other"))})
