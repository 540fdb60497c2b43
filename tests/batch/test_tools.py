"""Tools in the prompt, and their calls in the reply."""

import json

import jsonschema
import pytest

from layerfeed import LayerfeedError, generate_batch
from layerfeed.batch.options.asked import Asked
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.batch.tokens.replies import ReplyDecoder
from tests.support.chats import HERMES, tool_template, user
from tests.support.scripts import open_marked, wanting

CHAT = [user("Hi")]
PLACE = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[0-9]{2}$"}, "days": {"enum": [1, 2]}},
    "required": ["code", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "parameters": PLACE}},
    {"type": "function", "function": {"name": "now"}},
]
RAIN = {"name": "rain", "arguments": {"code": "75", "days": 2}}
NOW = {"name": "now", "arguments": {}}
JSON = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
DSML = "\uff5cDSML\uff5c"


def each_argument(text):
    return "{% for key, value in f.arguments.items() %}" + text + "{% endfor %}"


GEMMA_VALUE = '{% if value is string %}<|"|>{{ value }}<|"|>{% else %}{{ value }}{% endif %}'
# How each family's template writes a call of the function `f`.
FAMILIES = {
    "hermes": HERMES,
    "llama": '{"name": "{{ f.name }}", "parameters": ' + JSON + "}",
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON,
    "old mistral": "[TOOL_CALLS] [" + OBJECT + "]",
    "granite": "<|tool_call|>[" + OBJECT + "]",
    "nemotron": "<TOOLCALL>[" + OBJECT + "]</TOOLCALL>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.{{ f.name }}:0"
    "<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|><|tool_calls_section_end|>",
    "qwen xml": "<tool_call>\n<function={{ f.name }}>\n"
    + each_argument("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
    + "</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}"
    + each_argument("<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>")
    + "</tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="{{ f.name }}">'
    + each_argument('<parameter name="{{ key }}">{{ value }}</parameter>\n')
    + "</invoke>\n</minimax:tool_call>",
    "deepseek": f"<{DSML}tool_calls>\n<{DSML}invoke "
    + 'name="{{ f.name }}">'
    + each_argument(f"<{DSML}parameter " + 'name="{{ key }}">{{ value }}' + f"</{DSML}parameter>")
    + f"</{DSML}invoke>\n</{DSML}tool_calls>",
    "gemma": "<|tool_call>call:{{ f.name }}{{ '{' }}"
    + each_argument("{{ key }}:" + GEMMA_VALUE + "{{ '' if loop.last else ',' }}")
    + "}<tool_call|>",
}
UNKNOWN = "<call {{ f.name }}>" + JSON + "</call>"
UNKNOWN_FIELD = {
    "open_pattern": r"<call (?P<name>\w+)>",
    "close": "</call>",
    "content": "json",
    "repeats": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


@pytest.fixture(scope="module")
def shared_model(ram):
    special = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>']
    plain = ["<tool_call>", "</tool_call>"]
    with open_marked(ram / "tools", special, plain) as model:
        yield model


@pytest.fixture
def model(shared_model):
    shared_model.tokenizer.chat_template = tool_template(HERMES)
    shared_model.tokenizer.response_template = None
    return shared_model


def written(model, *functions):
    calls = [{"type": "function", "function": function} for function in functions]
    chat = [{"role": "assistant", "content": "", "tool_calls": calls}]
    return model.tokenizer.apply_chat_template(chat, tokenize=False).removeprefix("[assistant]")


def read(model, reply, **options):
    """The completion of a reply that is given, which spares the model's writing it."""
    encoder, decoder = PromptEncoder(model), ReplyDecoder(model)
    asked = Asked(encoder, {"tools": TOOLS} | options)
    ids = model.tokenizer.encode(reply)
    (row,) = asked.rows(None, encoder.encode(CHAT, asked.variables), len(ids))
    return decoder.with_scores(row, decoder.completion_if_ended(row, ids), [])


def functions(completion):
    return [call["function"] for call in completion.tool_calls]


def demanded(model, count, **options):
    options = {"tools": TOOLS, "tool_choice": "required", "temperature": 1.0, "seed": 0} | options
    return generate_batch(model, [CHAT], max_new_tokens=600, n=count, **options)


def test_a_call_is_parsed_and_can_be_given_back(model):
    def rain(code: str, days: int):
        """Say if it rains.

        Args:
            code: Where.
            days: When.
        """

    script = wanting(model, "Wait.\n" + written(model, RAIN) + "</s>")
    (completion,) = generate_batch(model, [CHAT], max_new_tokens=90, tools=[rain], **script)
    assert (completion.text, completion.finish_reason) == ("Wait.", "tool_calls")
    assert functions(completion) == [RAIN]

    turn = {"role": "assistant", "content": completion.text, "tool_calls": completion.tool_calls}
    (echo,) = generate_batch(model, [[*CHAT, turn]], max_new_tokens=0, echo=True, tools=[rain])
    assert echo.text == f"Say if it rains.[user]Hi[assistant]Wait.{written(model, RAIN)}[assistant]"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_calls(model, family):
    model.tokenizer.chat_template = tool_template(FAMILIES[family])
    calls = [RAIN] if family == "llama" else [RAIN, NOW]
    completion = read(model, written(model, *calls) + "</s>")
    assert (completion.text, functions(completion)) == ("", calls)
    assert len({call["id"] for call in completion.tool_calls}) == len(calls)
    assert read(model, "No call.</s>").tool_calls is None

    for completion in demanded(model, 3):
        assert (completion.text, completion.finish_reason) == ("", "tool_calls")
        for function in functions(completion):
            schema = PLACE if function["name"] == "rain" else {"const": {}}
            jsonschema.validate(function["arguments"], schema)


def test_a_template_that_only_tells_the_model_how_to_call(model, caplog):
    """Granite 3's is like this, and the model writes another marker than it is told to."""
    model.tokenizer.chat_template = "Start with <|tool_call|>." + tool_template("")
    completion = read(model, '<tool_call>[{"arguments": {}, "name": "now"}]</s>')
    assert (functions(completion), caplog.text) == ([NOW], "")


def test_gpt_oss(ram_path):
    markers = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
    with open_marked(ram_path, markers) as model:
        call = " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON
        model.tokenizer.chat_template = tool_template(call)
        thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        completion = read(model, thought + preamble + written(model, RAIN) + "</s>")
        assert (completion.text, completion.reasoning) == ("Wait.", "Hm")
        assert functions(completion) == [RAIN]
        (completion,) = demanded(model, 1, tools=TOOLS[1:], **wanting(model, thought))
        assert (completion.text, completion.reasoning) == ("", "Hm")
        assert functions(completion) == [NOW]


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "rain", "arguments": {"code": </tool_call></s>',
        '<tool_call>{"name": "snow", "arguments": {}}</tool_call></s>',
        '<tool_call>{"name": "now", "arguments": [1]}</tool_call></s>',
        '<tool_call>{"name": "now", "arguments": {"x": NaN}}</tool_call></s>',
        '<tool_call>{"name": "now", "arguments": {"x": 1e999}}</tool_call></s>',
        '<tool_call>{"name": "now"}</tool_call><tool_call>now</tool_call></s>',
        '<tool_call>{"name": "now"}</tool_call>',  # The limit may have cut off further calls.
    ],
)
def test_a_malformed_call_stays_as_text(model, reply):
    completion = read(model, reply)
    assert (completion.text, completion.tool_calls) == (reply.removesuffix("</s>"), None)
    assert completion.finish_reason == ("stop" if reply.endswith("</s>") else "length")


def test_a_call_in_the_reasoning_is_not_made(model):
    reply = f"{written(model, NOW)}</think>{written(model, RAIN)}</s>"
    model.tokenizer.chat_template += "<think>"
    completion = read(model, reply)
    assert (completion.text, functions(completion)) == ("", [RAIN])
    assert '"now"' in completion.reasoning


def test_the_choice_of_tool(model):
    named = {"type": "function", "function": {"name": "now"}}
    assert [functions(each) for each in demanded(model, 4, tool_choice=named)] == [[NOW]] * 4
    assert {len(each.tool_calls) for each in demanded(model, 8, tools=TOOLS[1:])} > {1}
    single = demanded(model, 8, tools=TOOLS[1:], parallel_tool_calls=False)
    assert {len(each.token_ids) for each in single} == {len(single[0].token_ids)}
    both = written(model, RAIN, NOW) + "</s>"
    assert functions(read(model, both, parallel_tool_calls=False)) == [RAIN]
    assert read(model, both, tool_choice="none").tool_calls is None


def test_a_model_may_choose_between_a_tool_and_a_form_of_answer(model):
    completions = demanded(model, 12, tools=TOOLS[1:], tool_choice="auto", choices=["dry"])
    found = {(completion.text, completion.finish_reason) for completion in completions}
    assert found == {("dry", "stop"), ("", "tool_calls")}


def test_a_format_that_only_the_tokenizers_response_template_knows(model):
    model.tokenizer.chat_template = tool_template(UNKNOWN)
    with pytest.raises(LayerfeedError, match="does not know how this model writes a tool call"):
        read(model, "Hi</s>")
    assert functions(demanded(model, 1, tools=TOOLS[1:], parallel_tool_calls=False)[0]) == [NOW]

    fields = {"tool_calls": UNKNOWN_FIELD, "content": {"close": "</s>"}}
    model.tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    completion = read(model, f"Wait.{written(model, RAIN, NOW)}</s>")
    assert (completion.text, functions(completion)) == ("Wait.", [RAIN, NOW])
    assert read(model, "<call rain>{</call></s>").text == "<call rain>{</call>"


def test_a_strict_tool_that_is_not_enforced_is_warned_of(model, caplog):
    strict = [{"name": "now", "strict": True}]
    read(model, "Hi</s>", tools=strict, tool_choice="required")
    assert not caplog.text
    read(model, "Hi</s>", tools=strict)
    assert "enforced only if tool_choice demands a call" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, r'tools\[0\] must be \{"type": "function"'),
        ({"tools": [NOW, {"name": "a b"}]}, r'tools\[1\] needs a "name"'),
        ({"tools": [NOW, NOW]}, "Two tools have the name 'now'"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "schema of an object"),
        ({"tools": [json]}, "cannot be written as JSON"),
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "rain"}, "tool_choice must be"),
        ({"tool_choice": {"function": {"name": "snow"}}}, "Name one of: rain, now"),
        ({"parallel_tool_calls": "no"}, "True or False"),
    ],
)
def test_bad_tools(model, options, message):
    with pytest.raises(LayerfeedError, match=message):
        demanded(model, 1, **options)


def test_tools_that_the_model_would_not_see(model):
    with pytest.raises(LayerfeedError, match=r"prompts\[0\]: Only a chat template takes 'tools'"):
        generate_batch(model, ["Hi"], max_new_tokens=1, tools=TOOLS)
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(LayerfeedError, match="chat template leaves out tools"):
        generate_batch(model, [CHAT], max_new_tokens=1, tools=TOOLS)
