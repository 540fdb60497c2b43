"""The options of a request in `generate_batch` and in Ray, apart from grammars and tools."""

import math

import pyarrow
import pytest
import torch
import transformers

from layerfeed import LayerfeedError, generate_batch
from layerfeed.batch.options.sampling import Sampling
from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.replies import ReplyDecoder
from layerfeed.ray import Predictor
from tests.support.chats import HERMES, template, tool_template, user
from tests.support.checkpoints import reference, write_model, write_tokenizer
from tests.support.scripts import open_marked, wanting

CHAT = [user("Hi")]


@pytest.fixture(scope="module")
def shared_model(ram):
    with open_marked(ram / "requests", plain=["<think>", "</think>"]) as model:
        yield model


@pytest.fixture
def model(shared_model):
    shared_model.tokenizer.chat_template = template()
    return shared_model


def test_an_echo_has_the_prompt_and_its_logprobs(model):
    (plain,) = generate_batch(model, ["Héllo"], max_new_tokens=3, logprobs=0)
    (echo,) = generate_batch(model, ["Héllo"], max_new_tokens=3, logprobs=2, echo=True)
    assert echo.text == "Héllo" + plain.text
    assert echo.token_ids == model.tokenizer.encode("Héllo") + plain.token_ids
    assert plain.top_logprobs == [{}] * 3
    assert plain.logprobs == pytest.approx(echo.logprobs[-3:], abs=1e-4)

    with torch.no_grad():
        logits = reference(model.name_or_path)(torch.tensor([echo.token_ids])).logits[0]
    assert (math.isnan(echo.logprobs[0]), echo.top_logprobs[0]) == (True, {})
    for place, expected in enumerate(logits.log_softmax(-1)[:-1], 1):
        token = echo.token_ids[place]
        assert echo.logprobs[place] == pytest.approx(float(expected[token]), abs=1e-4)
        assert list(echo.top_logprobs[place]) == expected.topk(2).indices.tolist()

    (alone,) = generate_batch(model, ["Héllo"], max_new_tokens=0, logprobs=0, echo=True)
    assert (alone.text, alone.finish_reason, len(alone.logprobs)) == ("Héllo", "length", 6)


def test_n_completions_are_side_by_side_and_each_has_its_seed(model):
    options = {"max_new_tokens": 4, "min_p": 0.001, "seed": 7}
    several = generate_batch(model, ["One", "Two"], n=3, **options)
    assert several == generate_batch(model, ["One"] * 3 + ["Two"] * 3, **options)
    assert len({tuple(completion.token_ids) for completion in several}) == 6


def test_the_bias_and_the_penalties_reach_the_engine(model):
    letter = model.tokenizer.encode("x")[0]

    def repeats(bias, **penalty):
        options = {"max_new_tokens": 6, "logit_bias": {str(letter): bias}, **penalty}
        return generate_batch(model, ["Hi"], **options)[0].token_ids.count(letter)

    assert repeats(2) == 6
    for penalty in ("frequency_penalty", "presence_penalty"):
        assert 0 < repeats(2, **{penalty: 2}) < 6
    assert 0 < repeats(2, repetition_penalty=50) < 6


def test_chat_template_kwargs(model, caplog):
    model.tokenizer.chat_template = "{{ enable_thinking }} {{ reasoning_effort }}"
    variables = {"enable_thinking": False, "absent": 1}
    options = {"chat_template_kwargs": variables, "reasoning_effort": "low", "echo": True}
    completions = generate_batch(model, [CHAT, CHAT], max_new_tokens=0, **options)
    assert completions[0].text == "False low"
    assert caplog.text.count("chat template has no 'absent'") == 1


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "tokenizer_kwargs", "eos_token", "messages", "tools"]
)
def test_chat_template_kwargs_cannot_replace_the_template(model, name):
    with pytest.raises(LayerfeedError, match=f"cannot set '{name}'"):
        generate_batch(model, [CHAT], max_new_tokens=1, chat_template_kwargs={name: "x"})


def test_reasoning_in_ordinary_text_is_set_apart_on_request(model):
    reply = "<think>Hm</think>\n\nYes"
    options = {"max_new_tokens": 20, **wanting(model, reply + "</s>")}
    (together,) = generate_batch(model, [CHAT], **options)
    (apart,) = generate_batch(model, [CHAT], separate_reasoning=True, stop="m", **options)
    assert (together.text, together.reasoning) == (reply, None)
    assert (apart.text, apart.reasoning) == ("Yes", "Hm")


def test_half_of_a_marker_is_held_back_from_an_unfinished_reply(model):
    row = Row(None, [5], 99, Sampling.parse({"separate_reasoning": True}), is_chat=True)
    ids = [model.tokenizer.encode(letter)[0] for letter in "<think>Hm</think>Yes"]
    decoder = ReplyDecoder(model)
    seen = {tuple(decoder.so_far(row, ids[:end])) for end in range(1, len(ids))}
    assert seen == {("", None), ("", "H"), ("", "Hm"), ("Y", "Hm"), ("Ye", "Hm")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n is '0'.*above 0"),
        ({"n": 10**9}, "n is over 1024"),
        ({"logprobs": True}, "the number of alternatives"),
        ({"logprobs": 401}, "more than the model's 400 tokens"),
        ({"min_p": 2}, "min_p.*from 0 to 1"),
        ({"presence_penalty": math.nan}, "presence_penalty.*from -2 to 2"),
        ({"logit_bias": {"yes": 1}}, "Replace 'yes' with its id"),
        ({"logit_bias": {400: 1}}, "outside 0 to 399"),
        ({"logit_bias": {5: 101}}, r"logit_bias\[5\].*from -100 to 100"),
        ({"echo": "yes"}, "True or False"),
        ({"chat_template_kwargs": "x"}, "must be a dict"),
        ({"reasoning_effort": "low"}, "has no reasoning_effort"),
    ],
)
def test_a_bad_option_is_refused_before_any_pass(model, options, message):
    before = model.feed.stats().passes
    with pytest.raises(LayerfeedError, match=message):
        generate_batch(model, [CHAT], max_new_tokens=2, **options)
    assert model.feed.stats().passes == before


def test_an_encoder_decoder_model_has_choices_but_no_scores_for_its_prompt(stream, ram_path):
    config = transformers.T5Config(vocab_size=320, d_model=32, d_ff=64, num_layers=1, d_kv=8)
    config.decoder_start_token_id = 0
    write_tokenizer(write_model(transformers.T5ForConditionalGeneration(config), ram_path))
    model = stream(ram_path)
    (completion,) = generate_batch(model, ["Hi"], max_new_tokens=5, choices=["yes"], logprobs=0)
    assert (completion.text, len(completion.logprobs)) == ("yes", 4)
    with pytest.raises(LayerfeedError, match="no log-probabilities for its prompt"):
        generate_batch(model, ["Hi"], max_new_tokens=1, echo=True, logprobs=0)


def test_rays_bad_default_grammar_is_refused_at_once(model):
    with pytest.raises(LayerfeedError, match="cannot enforce the regex"):
        Predictor(model.name_or_path, device="cpu", sampling_params={"regex": "("})


@pytest.mark.parametrize("kind", ["arrow", "numpy", "pandas"])
def test_rays_rows_have_their_own_options(model, kind):
    def constant(key):
        return {"type": "object", "properties": {key: {"enum": ["x"]}}, "required": [key]}

    settings = [
        None,
        {"json_schema": constant("a"), "n": 2},
        {"json_schema": constant("b"), "logprobs": 1},
        {"tools": [{"name": "now"}], "tool_choice": "required", "parallel_tool_calls": False},
        {"guided_regex": "("},
    ]
    table = pyarrow.table({"id": range(5), "messages": [CHAT] * 5, "sampling_params": settings})
    arrays = {name: table[name].to_numpy() for name in table.column_names}
    batch = {"arrow": table, "numpy": arrays, "pandas": table.to_pandas()}[kind]
    options = {"sampling_params": {"choices": ["usual"]}, "should_continue_on_error": True}
    predictor = Predictor(model.name_or_path, device="cpu", **options)
    with predictor._model.feed:
        predictor._model.tokenizer.chat_template = tool_template(HERMES) + "<think></think>"
        found = pyarrow.table({name: list(cells) for name, cells in predictor(batch).items()})

    usual, first, second, scored, called, bad = rows = found.to_pylist()
    assert [row["id"] for row in rows] == [0, 1, 1, 2, 3, 4]
    texts = [row["generated_text"] for row in (usual, first, second, scored)]
    assert texts == ["usual", '{"a": "x"}', '{"a": "x"}', '{"b": "x"}']
    assert len(scored["generated_logprobs"]) == len(scored["generated_token_ids"]) == 11
    assert scored["generated_top_logprobs"][0][0].keys() == {"token_id", "logprob"}
    (call,) = called["generated_tool_calls"]
    assert call["function"] == {"name": "now", "arguments": "{}"}
    assert "cannot enforce the regex" in bad["__inference_error__"]
