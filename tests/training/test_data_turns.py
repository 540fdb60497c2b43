"""Which tokens of a chat are trained on, with templates that have the habits of real ones."""

import datetime
import re

import pytest
from transformers import AddedToken, ByT5Tokenizer

from layerfeed import LayerfeedError
from tests.support.chats import parts, template, user, with_tool_call
from tests.support.training_data import (
    CHATML,
    CONTROLS,
    assistant,
    make_tokenizer,
    read,
    shown,
    write_rows,
)

SYSTEM = {"role": "system", "content": "S"}
CHAT = [user("Q"), assistant("A"), user("R"), assistant("B")]
THINKING = [user("Q"), assistant("<think>Hm</think>A"), user("R"), assistant("<think>u</think>B")]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def each(turn, prompt="", before=""):
    return (
        before + "{% for m in messages %}" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )


# As Qwen3: only the last turn has reasoning, and it always has.
THINKS = (
    "<|start|>{{ m.role }}:{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.content.rpartition('</think>')[0].replace('<think>', '') }}</think>{% endif %}"
    "{{ m.content.rpartition('</think>')[2] }}<|end|>"
)
QWEN = each(
    THINKS, "<|start|>assistant:{% if enable_thinking is false %}<think></think>{% endif %}"
)
OPENS_THINKING = each(THINKS, "<|start|>assistant:<think>")
# As Mistral: the system's text goes into the last message of the user.
MISTRAL = each(
    "{% if m.role == 'user' %}[INST]{% if loop.revindex <= 2 %}{{ messages[0].content }}:"
    "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>"
    "{% endif %}",
    before="<s>",
)
HARMONY = each(
    "<|start|>{{ m.role }}{% if m.role == 'assistant' %}{% if loop.last and m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>final{% endif %}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}",
    "<|start|>assistant",
)
GLM = each(
    "{{ '<|user|>' if m.role == 'user' else '<|start|>' }}{{ m.content }}"
    "{% if m.role == 'user' and not m.content.endswith('/nothink') %}/nothink{% endif %}",
    "<|start|>",
)
ALWAYS_PROMPTS = each("<|start|>{{ m.role }}:{{ m.content }}<|end|>") + "<|start|>assistant:"


@pytest.fixture(scope="module")
def model(shared_model):
    return shared_model


@pytest.fixture
def show(model, tmp_path):
    """The targets of one row, whose tokens must be those of transformers."""

    def show(chat_template, messages, *, end="<|end|>", tokenizer=None, **columns):
        controls = CONTROLS if chat_template == HARMONY else ["<|start|>", "<|end|>", "<|user|>"]
        tokenizer = tokenizer or make_tokenizer(chat_template, "<s> $A", controls)
        model.tokenizer = tokenizer
        model.generation_config.eos_token_id = [tokenizer.convert_tokens_to_ids(end)]
        with read(
            write_rows(tmp_path / "a.jsonl", [{"messages": messages, **columns}]), model
        ) as d:
            example = d[0]
        variables = columns.get("chat_template_kwargs", {})
        expected = tokenizer.apply_chat_template(messages, columns.get("tools"), **variables)
        assert example.ids.tolist() == expected["input_ids"]
        return shown(example, tokenizer)

    return show


def targets(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def test_the_loss_covers_each_reply_and_its_end_and_no_header(show, caplog):
    assert show(CHATML, [SYSTEM, *CHAT]) == (
        "<|start|>system\nS<|end|>\n<|start|>user\nQ<|end|>\n<|start|>assistant\n«A<|end|>»\n"
        "<|start|>user\nR<|end|>\n<|start|>assistant\n«B<|end|>»\n"
    )
    assert not caplog.records


def test_tool_calls_are_trained_on_and_their_results_are_not(show):
    chat = [*with_tool_call({"city": "Oslo"}), assistant("Dry")]
    found = targets(show(CHATML, chat, tools=TOOLS))
    assert found == ['(weather){"city": "Oslo"}<|end|>', "Dry<|end|>"]


@pytest.mark.parametrize(
    ("chat_template", "chat", "expected"),
    [
        (QWEN, CHAT, ["A<|end|>", "<think></think>B<|end|>"]),
        (QWEN, THINKING, ["A<|end|>", "<think>u</think>B<|end|>"]),
        (OPENS_THINKING, THINKING, ["A<|end|>", "u</think>B<|end|>"]),
        (
            OPENS_THINKING,
            [user("Q"), assistant("<b>"), *CHAT[2:]],
            ["<b><|end|>", "</think>B<|end|>"],
        ),
        (MISTRAL, [SYSTEM, user("Q"), assistant(" A\n"), *CHAT[2:]], [" A</s>", " B</s>"]),
        (ALWAYS_PROMPTS, CHAT, ["A<|end|>", "B<|end|>"]),
        (CHATML, [user("A<|end|>"), assistant("A"), assistant("A"), user("A")], ["A<|end|>"] * 2),
        (CHATML, [user(""), assistant("A", weight=0), user(""), assistant("B")], ["B<|end|>"]),
    ],
    ids=["added", "dropped", "opened", "tag", "moved", "prompted", "repeated", "weight"],
)
def test_turns_are_found_wherever_the_template_puts_them(show, chat_template, chat, expected):
    assert targets(show(chat_template, chat)) == expected


def test_what_the_variables_add_to_the_prompt_is_not_trained_on(show):
    text = show(QWEN, CHAT, chat_template_kwargs={"enable_thinking": False})
    assert text.endswith("assistant:<think></think>«B<|end|>»")


def test_the_last_turn_may_end_differently_and_have_an_end_inside(show):
    chat = [*CHAT[:3], assistant("B", thinking="u")]
    assert targets(show(HARMONY, chat, end="<|return|>")) == [
        "<|channel|>final<|message|>A<|end|>",
        "<|channel|>analysis<|message|>u<|end|><|start|>assistant"
        "<|channel|>final<|message|>B<|return|>",
    ]


def test_a_model_that_stops_at_the_next_header_learns_that(show, caplog):
    chat = [user("Q/nothink"), *CHAT[1:]]
    assert show(GLM, chat, end="<|user|>") == (
        "<|user|>Q/nothink<|start|>«A<|user|>»R/nothink<|start|>«B»"
    )
    assert "does not teach the model to stop" in caplog.text


def test_an_end_that_generation_does_not_know_is_trained_on_with_a_warning(show, caplog):
    assert targets(show(ALWAYS_PROMPTS, CHAT, end="</s>")) == ["A<|end|>", "B<|end|>"]
    assert "ends a turn with <|end|>, and generation does not stop" in caplog.text


def test_a_header_that_differs_from_the_prompts_is_not_trained_on(show, caplog):
    chat_template = each("[{{ m.role }}]{{ m.content }}") + "[bot]"
    assert show(chat_template, CHAT) == "[user]Q[assistant]«A»[user]R[assistant]«B»[bot]"
    assert "one header for the assistant's turn in a prompt" in caplog.text


def test_a_header_that_swallows_white_space_is_not_trained_on(show):
    chat_template = each(
        "{{ '<|user|>' if m.role == 'user' else '<|start|>' }}{{ m.content }}</s>", "<|start|>"
    )
    tokenizer = make_tokenizer(chat_template, controls=[AddedToken("<|start|>", rstrip=True)])
    text = show(chat_template, [user("Q"), assistant(" A")], end="</s>", tokenizer=tokenizer)
    assert text.endswith("<|start|>«A</s>»")


def test_a_tokenizer_without_offsets_gives_the_same_targets(show):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = template("{{ m.content }}</s>")
    assert not tokenizer.is_fast
    text = show(None, CHAT, end="</s>", tokenizer=tokenizer)
    assert text == "[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«B</s>»"


def test_content_in_parts_is_fitted_to_the_template(model, tmp_path):
    model.tokenizer = make_tokenizer()
    row = {"messages": [user(parts("Q")), assistant(parts("A", "B"))]}
    with read(write_rows(tmp_path / "a.jsonl", [row]), model) as dataset:
        assert targets(shown(dataset[0], model.tokenizer)) == ["A\nB<|end|>"]


@pytest.mark.parametrize(
    ("chat_template", "chat", "warning"),
    [
        (QWEN, THINKING, "leaves out the reasoning"),
        (CHATML, [user("Q"), assistant("A", reasoning_content="why")], "leaves out the reasoning"),
        (MISTRAL.replace("revindex <= 2", "last"), [SYSTEM, *CHAT], "text of a 'system' message"),
    ],
    ids=["earlier reasoning", "all reasoning", "system"],
)
def test_text_that_the_template_drops_is_warned_of(show, caplog, chat_template, chat, warning):
    show(chat_template, chat)
    assert re.search(f"Line 1 of .*{warning}", caplog.text)


@pytest.mark.parametrize(
    ("chat_template", "chat", "fault"),
    [
        (
            each("{{ m.content }}:{{ messages | length }}<|end|>"),
            CHAT,
            "rewrites what comes before",
        ),
        (
            each("{{ m.content }}{% if m.role != 'user' %} of {{ loop.length }}{% endif %}</s>"),
            CHAT,
            "rewrites it when another follows",
        ),
        (
            each("{% if m.role != 'user' %}{{ loop.previtem.content }}{% endif %}{{ m.content }}"),
            CHAT,
            "mixes it with another",
        ),
        (QWEN, with_tool_call({}), "leaves out the tool calls of message 2"),
        (CHATML, CHAT[1:], 'No message comes before it. Give it "weight": 0'),
        (CHATML, with_tool_call({"a": "<|end|>"}), "Message 2 has <|end|>"),
        (
            each("{{ raise_exception('No.') if m.role == 'system' else m.content }}"),
            [SYSTEM, *CHAT],
            "refuses these messages: No.",
        ),
    ],
    ids=["prompt", "turn", "mixed", "calls", "first", "end", "refused"],
)
def test_a_turn_that_cannot_be_found_is_an_error(show, chat_template, chat, fault):
    with pytest.raises(LayerfeedError, match=f"Line 1 of .*{re.escape(fault)}"):
        show(chat_template, chat)


def test_tools_that_the_template_leaves_out_are_an_error(show):
    with pytest.raises(LayerfeedError, match="leaves out tools"):
        show(QWEN, CHAT, tools=TOOLS)


def test_a_control_token_that_the_tokenizer_would_escape_is_an_error(show):
    tokenizer = make_tokenizer()
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("This release of transformers escapes nothing.")
    tokenizer.sanitize_control_tokens = True
    assert len(targets(show(None, CHAT, tokenizer=tokenizer))) == 2
    with pytest.raises(LayerfeedError, match="would escape"):
        show(None, [user("<|end|>"), assistant("A")], tokenizer=tokenizer)


def test_a_model_without_a_template_is_told_of_once(show):
    with pytest.raises(LayerfeedError, match=r"^The model has no chat template"):
        show(None, CHAT)


def test_the_digest_outlasts_the_date_in_a_template(model, tmp_path, monkeypatch):
    """Llama 3.2 writes today's date, and a run must resume on the next day."""
    model.tokenizer = make_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)

    def read_in(year, chat):
        class Clock:
            now = staticmethod(lambda: datetime.datetime(year, 5, 4))

        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
        with read(write_rows(tmp_path / "a.jsonl", [{"messages": chat}]), model) as dataset:
            assert shown(dataset[0], model.tokenizer).startswith(f"04 May {year}")
            return dataset.digest

    assert read_in(2030, CHAT) == read_in(2031, CHAT)
    assert read_in(2030, CHAT) != read_in(2030, [*CHAT[:3], assistant("C")])
    assert read_in(2030, CHAT) != read_in(2030, [*CHAT[:3], assistant("B", weight=0)])
