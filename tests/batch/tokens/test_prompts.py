"""The tokens that a model is given, against those that transformers builds."""

import functools
import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from layerfeed import AutoModel, LayerfeedError, generate_batch, score
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.cli.main import main
from tests.support.chats import EACH_PART, EITHER, parts, template, user, with_tool_call
from tests.support.checkpoints import edit_json

FIRST_PART = "{{ m.content[0].text }}"
SYSTEM_AS_STRING = (
    "{% if m.role == 'system' %}{{ m.content }}{% else %}" + EACH_PART + "{% endif %}"
)
EACH_ARGUMENT = "{% for key, value in f.arguments | items %}{{ key }}={{ value }}{% endfor %}"
AS_JSON = '{"city":"Tromsø"}'
AS_OBJECT = {"city": "Tromsø"}


@pytest.fixture(scope="module")
def model(tiny):
    model = AutoModel.from_pretrained(tiny, device="cpu")
    with model.feed:
        yield model


def encode(model, chat_template, chat):
    model.tokenizer.chat_template = chat_template
    return PromptEncoder(model).encode(chat).ids


def expected(model, chat, **options):
    options = {"add_generation_prompt": True} | options
    return model.tokenizer.apply_chat_template(chat, **options)["input_ids"]


@pytest.mark.parametrize(
    ("content", "given", "taken"),
    [
        (EACH_PART, "Why?", parts("Why?")),
        (EACH_PART, parts("Why?", "How?"), parts("Why?", "How?")),
        (FIRST_PART, parts("Why?", "How?"), parts("Why?\nHow?")),
        (EITHER, "Why?", "Why?"),
        (EITHER, parts("Why?", "How?"), parts("Why?", "How?")),
        ("{{ m.content }}", parts("Why?", "How?"), "Why?\nHow?"),
        ("{{ m.content | trim }}", parts("Why?"), "Why?"),
        ("{{ m.content | tojson }}", parts("Why?"), "Why?"),
        ("{{ ':' + m.content }}", [{"type": "input_text", "text": "Why?"}], "Why?"),
    ],
)
def test_content_takes_the_form_of_the_template(model, content, given, taken, caplog):
    def chat(content):
        roles = ("system", "user", "assistant", "tool")
        return [{"role": role, "content": content} for role in roles]

    ids = encode(model, template(content), chat(given))
    assert ids == expected(model, chat(taken))
    assert model.tokenizer.decode(ids).count("Why?") == 4
    assert not caplog.messages


def test_each_role_has_its_own_form(model):
    given = [{"role": "developer", "content": parts("Be brief")}, user("Why?")]
    ids = encode(model, template(SYSTEM_AS_STRING), given)
    assert model.tokenizer.decode(ids) == "[system]Be brief[user]Why?;[assistant]"


@pytest.mark.parametrize(
    ("mention", "role"),
    [
        ("{# Follow the developer preamble. #}", "system"),  # Command R7B's has it in its prose.
        ("{% set known = 'developer' %}", "developer"),
        ('{% set known = "developer" %}', "developer"),
    ],
)
def test_the_role_developer_stays_only_if_the_template_names_it(model, mention, role):
    source = mention + template()
    for stored in (source, {"default": source + """{# "' #}"""}):
        ids = encode(model, stored, [{"role": "developer", "content": "Be brief"}])
        assert model.tokenizer.decode(ids) == f"[{role}]Be brief[assistant]"


def test_a_tokenizer_that_renders_a_chat_as_text_by_default(model, monkeypatch):
    """Kimi K2.5's own class does."""
    as_text = functools.partial(model.tokenizer.apply_chat_template, tokenize=False)
    monkeypatch.setattr(model.tokenizer, "apply_chat_template", as_text)
    ids = encode(model, template(), [user("Why?")])
    assert model.tokenizer.decode(ids) == "[user]Why?[assistant]"


@pytest.mark.parametrize(
    ("arguments", "given", "taken"),
    [
        ("{{ f.arguments | tojson }}", AS_JSON, AS_OBJECT),
        ("{{ f.arguments | tojson }}", AS_OBJECT, AS_OBJECT),
        ("{{ f.arguments | tojson }}", "", {}),
        (EACH_ARGUMENT, AS_JSON, AS_OBJECT),
        ("{{ ':' + f.arguments }}", AS_JSON, AS_JSON),  # As DeepSeek-R1's does.
        ("{{ ':' + f.arguments }}", AS_OBJECT, '{"city": "Tromsø"}'),
        ("{{ f.arguments }}", AS_JSON, AS_JSON),
        ("{{ f.arguments if f.arguments is string else f.arguments | tojson }}", "{cut", "{cut"),
    ],
)
def test_arguments_take_the_form_of_the_template(model, arguments, given, taken):
    chat = with_tool_call(given)
    ids = encode(model, template(arguments=arguments), chat)
    assert ids == expected(model, with_tool_call(taken))
    assert chat == with_tool_call(given)  # The caller's messages are as they were.


def test_arguments_that_cannot_be_parsed(model):
    with pytest.raises(LayerfeedError, match='"arguments" of a tool call are not valid JSON'):
        encode(model, template(), with_tool_call("{cut"))


def test_what_a_template_leaves_out_is_said_once(model, caplog):
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    model.tokenizer.chat_template = only_users
    score(model, [[{"role": "system", "content": "Be brief"}, user("Why?")]] * 2)
    (notice,) = caplog.messages
    assert "leaves out the messages of the role 'system'" in notice


@pytest.mark.parametrize(
    ("content", "text", "warnings"),
    [
        ("{{ m.content if not m.tool_calls }}", "I will look.", 1),  # As Llama 3.1's does.
        ("{{ m.content if not m.tool_calls }}", parts("I will look."), 1),
        ("{{ m.content if not m.tool_calls }}", "\n", 0),
        ("{{ m.content }}", "I will look.", 0),
        (EACH_PART, "I will look.", 0),
    ],
)
def test_the_loss_of_text_beside_a_tool_call_is_said_once(model, caplog, content, text, warnings):
    model.tokenizer.chat_template = template(content)
    chat = with_tool_call(AS_OBJECT)
    chat[1]["content"] = text
    score(model, [chat] * 2)
    assert len(caplog.messages) == warnings
    assert caplog.text.count("leaves out the words beside a tool call") == warnings


def test_messages_as_a_table_gives_them(model):
    """Lists are arrays, and each object has the fields of all the others."""
    part = {"type": "text", "text": "Why?", "image_url": None}
    message = {
        "role": "user",
        "content": np.array([part]),
        "tool_calls": np.array([]),
        "name": None,
    }
    ids = encode(model, "{{ messages[0].content[0].text }}{{ messages | tojson }}", [message])
    assert ids == expected(model, [user(parts("Why?"))])


def test_a_finished_chat_is_scored_without_a_further_header(model):
    model.tokenizer.chat_template = template()
    finished = [user("Why?"), {"role": "assistant", "content": "Because."}]
    first, second = score(model, [finished, finished[:1]])
    assert first.token_ids == expected(model, finished, add_generation_prompt=False)
    assert model.tokenizer.decode(first.token_ids).endswith("Because.")
    assert second.token_ids == expected(model, finished[:1])


def test_a_prompt_past_the_context_runs_with_a_notice(stream, copy, caplog):
    edit_json(copy / "config.json", max_position_embeddings=16)
    model = stream(copy)
    generate_batch(model, [[5] * 14], max_new_tokens=2)
    assert not caplog.messages
    assert all(each.token_ids for each in generate_batch(model, [[5] * 20] * 2, max_new_tokens=2))
    assert len(score(model, [[5] * 17])[0].logprobs) == 16
    assert main(["generate", str(copy), "--raw", "x" * 16, "-n", "3", "--device", "cpu"]) == 0
    notices = [record.message for record in caplog.records if record.name == "layerfeed"]
    for notice, tokens in zip(notices, (22, 17, 19), strict=True):
        assert f"{tokens} tokens, which exceeds the model's context of 16" in notice


def test_a_huge_prompt_is_an_error_row_and_is_never_tokenized(tiny, tmp_path, monkeypatch):
    kind = type(AutoTokenizer.from_pretrained(tiny))
    tokenize = kind.__call__
    sizes = []

    def note_size(self, text, **options):
        sizes.append(len(text))
        return tokenize(self, text[:100], **options)

    monkeypatch.setattr(kind, "__call__", note_size)
    bodies = [{"prompt": "é" * 2_500_000}, {"messages": [user("x" * 10**6)] * 5}, {"prompt": "Hi"}]
    rows = [{"custom_id": str(number), "body": body} for number, body in enumerate(bodies)]
    (tmp_path / "in").write_text(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8"
    )
    places = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    assert main(["batch", str(tiny), *places, "--device", "cpu"]) == 0
    *huge, good = map(json.loads, (tmp_path / "out").read_text().splitlines())
    for row in huge:
        assert "has 5 MB, and the limit for one prompt is 4 MB" in row["error"]["message"]
    assert (len(huge), good["error"], sizes) == (2, None, [2])
