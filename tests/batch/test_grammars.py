"""Replies that are held to a JSON schema, a regular expression or some choices."""

import ast
import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import layerfeed
from layerfeed import LayerfeedError, generate_batch
from layerfeed.batch.options.asked import Asked
from layerfeed.batch.tokens.prompts import PromptEncoder
from tests.support.chats import template, user
from tests.support.scripts import open_marked, wanting

CHAT = [user("Hi")]
CITIES = {"Paris": "France", "Tokyo": "Japan"}
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
TURN = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>Hm" + TURN


class Label(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    stars: int = pydantic.Field(ge=1, le=5)
    note: str = pydantic.Field(max_length=3)


@pytest.fixture(scope="module")
def model(ram):
    with open_marked(ram / "grammars", ["<|eot|>"]) as model:
        yield model


def sampled(model, count=12, **options):
    options = {"max_new_tokens": 80, "temperature": 2.0, "seed": 0} | options
    return generate_batch(model, [CHAT], n=count, **options)


def test_a_schema_in_each_form_gives_the_same_valid_json(model):
    schema = Label.model_json_schema()
    completions = sampled(model, json_schema=Label)
    for completion in completions:
        assert completion.finish_reason == "stop"
        Label.model_validate_json(completion.text)
        assert re.match(r'\{"mood": "\w+", "stars": \d, "note": "', completion.text)
        assert json.loads(completion.text).keys() == Label.model_fields.keys()
    assert len({completion.text for completion in completions}) > 6
    for form in (schema, json.dumps(schema)):
        assert sampled(model, 2, json_schema=form) == completions[:2]
    assert schema == Label.model_json_schema()


def test_forced_tokens_take_no_pass(model):
    before = model.feed.stats().passes
    choices = ["It is fine today", "It is wet today"]
    (completion,) = generate_batch(model, [CHAT], max_new_tokens=30, choices=choices)
    assert completion.text in choices
    assert completion.token_ids == model.tokenizer.encode(completion.text + "</s>")
    assert model.feed.stats().passes - before == 1


def test_keys_that_are_listed_in_several_places_stay_allowed(model):
    parts = [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    schema = {
        "type": "object",
        "allOf": [{"$ref": "#/$defs/a"}, parts[1]],
        "$defs": {"a": parts[0]},
    }
    brief = {"logit_bias": {model.tokenizer.encode("}")[0]: 100}}
    (completion,) = sampled(model, 1, json_schema=schema, **brief)
    jsonschema.validate(json.loads(completion.text), schema)


def test_a_regex_and_choices(model):
    pattern = r"\d{2}/[aé]\n?"
    texts = {completion.text for completion in sampled(model, regex=pattern)}
    assert len(texts) > 6
    assert all(re.fullmatch(pattern, text) for text in texts)
    choices = ["a", 'a"\\', "é\n"]
    assert {completion.text for completion in sampled(model, 40, choices=choices)} == set(choices)


def test_a_reply_ends_at_any_end_token_and_only_when_it_is_whole(model):
    other_end = model.tokenizer.convert_tokens_to_ids("<|eot|>")
    beyond_the_tokenizer = len(model.tokenizer) + 1
    options = {"regex": "ab+", "logit_bias": {other_end: 100, beyond_the_tokenizer: 100}}
    (completion,) = sampled(model, 1, eos_token_id=[2, other_end], **options)
    assert completion.token_ids == [*model.tokenizer.encode("ab"), other_end]
    (completion,) = sampled(model, 1, eos_token_id=other_end, choices=["ab"])
    assert completion.token_ids[-1] == other_end


def test_a_limit_cuts_a_reply_among_forced_tokens(model):
    (completion,) = sampled(model, 1, choices=["forced"], max_new_tokens=3)
    assert (completion.text, completion.finish_reason) == ("for", "length")


@pytest.mark.parametrize(
    ("special", "plain", "prompt_end", "reply", "reasoning"),
    [
        ([], ["<think>", "</think>"], "", "<think>\nHm\n</think>\n\nno", "Hm"),
        ([], ["<think>", "</think>"], "", "no", None),
        ([], ["<think>", "</think>"], "<think>\n", "Hm</think>no", "Hm"),
        ([], [], "<think>", "Hm</think>\nno", "Hm"),
        (["[THINK]", "[/THINK]"], [], "", "[THINK]Hm[/THINK]no", "Hm"),
        (HARMONY, [], TURN, ANALYSIS + "<|channel|>final<|message|>no", "Hm"),
    ],
)
def test_a_grammar_leaves_room_for_reasoning(
    ram_path, special, plain, prompt_end, reply, reasoning
):
    with open_marked(ram_path, special, plain) as model:
        model.tokenizer.chat_template = template() + "{{ " + repr(prompt_end) + " }}"
        script = wanting(model, reply + "t so", after="]" + prompt_end)
        (completion,) = generate_batch(
            model, [CHAT], max_new_tokens=60, choices=["yes", "no"], **script
        )
    assert (completion.text, completion.reasoning) == ("no", reasoning)


def test_the_markers_of_a_response_template(ram_path):
    fields = {"thinking": {"open": "<muse>", "close": "</muse>"}, "content": {"open": "<say>"}}
    with open_marked(ram_path) as model:
        model.tokenizer.response_template = {"start_anchor": "[bot]", "fields": fields}
        script = wanting(model, "<muse>Hm</muse>")
        (completion,) = generate_batch(model, [CHAT], max_new_tokens=30, choices=["no"], **script)
    assert model.tokenizer.decode(completion.token_ids).endswith("<say>no</s>")
    assert (completion.text, completion.reasoning) == ("no", "Hm")


def test_there_is_no_room_for_reasoning_that_the_prompt_has_closed(ram_path):
    with open_marked(ram_path, plain=["<think>", "</think>"]) as model:
        model.tokenizer.chat_template = template() + "<think></think>"
        eager = {model.tokenizer.convert_tokens_to_ids("<think>"): 100}
        options = {"max_new_tokens": 4, "choices": ["no"], "logit_bias": eager}
        completions = generate_batch(model, [CHAT, "A text"], **options)
    assert [completion.text for completion in completions] == ["no", "no"]


def test_a_tokenizer_that_llguidance_cannot_read(ram_path):
    """T5's is like this. It drops the space of a first word, and has no token for a brace."""
    words = ["<pad>", "<s>", "</s>", "<unk>", "▁yes", "▁no", "▁way", "▁", "n", "o"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.add_tokens(["a"])
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    with open_marked(ram_path) as model:
        model.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="</s>", chat_template=template()
        )
        (completion,) = sampled(model, 1, choices=["yes", "no way"], logit_bias={5: 100})
        assert (completion.text, completion.token_ids) == ("no way", [5, 6, 2])
        with pytest.raises(LayerfeedError, match="no token for what must come next"):
            sampled(model, 1, json_schema={"type": "object"})


def test_a_grammar_is_compiled_once_and_only_the_latest_are_kept(model):
    def grammar(regex):
        encoder = PromptEncoder(model)
        (row,) = Asked(encoder, {"regex": regex}).rows(None, encoder.encode("Hi"), 1)
        return row.options.grammar

    first = grammar("a+")
    assert grammar("a+") is first
    for count in range(1, 100):
        grammar("b" * count)
    assert grammar("a+") is not first


def test_llguidance_is_imported_only_for_a_grammar():
    needing = ("llguidance", "layerfeed.batch.grammars.compiler", "layerfeed.batch.grammars.match")
    found = set()
    for path in Path(layerfeed.__file__).parent.rglob("*.py"):
        source = path.read_text("utf-8")
        if any(name in source for name in needing):
            imports = [
                n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)
            ]
            if any(ast.unparse(node).split()[1].startswith(needing) for node in imports):
                found.add(path.name)
    assert found == {"compiler.py", "matching.py"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a", "choices": ["a"]}, "both regex and choices"),
        ({"regex": "(?=a)b"}, "cannot enforce the regex.*look-ahead"),
        ({"regex": 5}, "regex must be"),
        ({"choices": "yes"}, "choices must be a list"),
        ({"choices": ["yes", ""]}, "none of them empty"),
        ({"choices": ["\ud83d"]}, "surrogate"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"json_schema": int}, "a dict, JSON text or a pydantic class"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "JSON schema.*uniqueItems"),
        ({"choices": ["a"], "eos_token_id": None}, "no token that ends a reply"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_pass(model, options, message):
    before = model.feed.stats().passes
    with pytest.raises(LayerfeedError, match=message):
        generate_batch(model, [CHAT], max_new_tokens=2, **options)
    assert model.feed.stats().passes == before


@pytest.mark.hub
def test_a_real_model_labels_texts(stream):
    class Place(pydantic.BaseModel):
        city: str
        country: Literal["France", "Japan", "Peru"]

    model = stream("HuggingFaceTB/SmolLM2-135M-Instruct", host_memory="auto")
    chats = [[user(f"I live in {city}. Give my city and country as JSON.")] for city in CITIES]
    completions = generate_batch(model, chats, max_new_tokens=30, json_schema=Place)
    places = [Place.model_validate_json(completion.text) for completion in completions]
    assert {place.city: place.country for place in places} == CITIES
    assert model.feed.stats().passes < 0.6 * len(completions[0].token_ids)
