"""Where a reply ends and what its text is, which every command and function must agree on."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from layerfeed import generate_batch
from layerfeed.cli.main import main
from layerfeed.ray import Predictor
from tests.support.chats import template, user, write_scripted
from tests.support.checkpoints import edit_json, reference

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
THOUGHT = "<|channel|>analysis<|message|>Hm. Né.<|end|>"
ANSWER = "<|start|>assistant<|channel|>final<|message|>Paris. Yes"
OWN_TEMPLATE = {
    "start_anchor": "[bot]",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {"open": "<call>", "close": "</call>", "content": "json"},
        "content": {},
    },
}
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
GEMMA_TEMPLATE = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<|channel>thought\n", "close": "<channel|>"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        "content": {},
    },
}
CHAT = [user("Hi")]


@pytest.fixture
def everywhere(stream, tmp_path, capsys):
    """The text, reasoning and finish reason of a reply, once all ways to get it have agreed."""

    def reply(folder, limit=60):
        (completion,) = generate_batch(stream(folder), [CHAT], max_new_tokens=limit)
        text, reasoning, reason = completion.text, completion.reasoning, completion.finish_reason

        assert main(["generate", str(folder), "Hi", "-n", str(limit), "--device", "cpu"]) == 0
        out, err = capsys.readouterr()
        *before, closing = err.splitlines()
        assert (out, "\n".join(before)) == (text + "\n", reasoning or "")
        assert f"{len(completion.token_ids)} tokens in" in closing
        assert ("raise -n" in closing) == (reason == "length")

        choice = run_batch(folder, tmp_path, max_tokens=limit)
        message = choice["message"]
        assert (message["content"], message.get("reasoning_content")) == (text, reasoning)
        assert choice["finish_reason"] == reason

        predictor = Predictor(folder, max_new_tokens=limit, device="cpu")
        with predictor._model.feed:
            columns = predictor({"messages": [CHAT]})
        assert (columns["generated_text"][0], columns["finish_reason"][0]) == (text, reason)
        assert columns.get("generated_reasoning", [""])[0] == (reasoning or "")
        return text, reasoning, reason

    return reply


def run_batch(folder, scratch, **body):
    request = {"custom_id": "a", "body": {"messages": CHAT} | body}
    (scratch / "in").write_text(json.dumps(request))
    (scratch / "out").unlink(missing_ok=True)
    places = ["-i", str(scratch / "in"), "-o", str(scratch / "out")]
    assert main(["batch", str(folder), *places, "--device", "cpu"]) == 0
    return json.loads((scratch / "out").read_text())["response"]["body"]["choices"][0]


@pytest.fixture(scope="module")
def harmony(ram):
    reply = THOUGHT + ANSWER + "<|return|>"
    return write_scripted(ram / "harmony", reply, HARMONY, eos_token="<|return|>")


def test_a_reply_ends_at_the_tokenizers_own_end(everywhere, stream, ram_path):
    write_scripted(ram_path, "Yes<|eot|>[user]More</s>", ["<|eot|>"], eos_token="<|eot|>")
    assert everywhere(ram_path) == ("Yes", None, "stop")

    model = stream(ram_path)
    ids = torch.tensor([model.tokenizer.encode("[bot]")])
    whole = model.generate(ids, max_new_tokens=30)
    assert torch.equal(whole, reference(ram_path).generate(ids, max_new_tokens=30))
    assert model.tokenizer.decode(whole[0]).endswith("More</s>")
    (chosen,) = generate_batch(model, [CHAT], max_new_tokens=30, eos_token_id=2)
    assert chosen.text == "Yes[user]More"


def test_a_stop_string_of_the_checkpoint(everywhere, ram_path):
    write_scripted(ram_path, "One #two ##three</s>")
    edit_json(ram_path / "generation_config.json", stop_strings=["##"])
    assert everywhere(ram_path) == ("One #two ", None, "stop")


def test_gpt_oss_reasoning_is_told_from_the_answer(everywhere, harmony):
    assert everywhere(harmony) == ("Paris. Yes", "Hm. Né.", "stop")


def test_a_reply_that_is_cut_in_a_header(everywhere, harmony):
    assert everywhere(harmony, limit=25) == ("", "Hm. Né.", "length")


def test_a_stop_string_applies_to_the_answer(stream, harmony):
    (completion,) = generate_batch(stream(harmony), [CHAT], max_new_tokens=60, stop=".")
    assert (completion.text, completion.reasoning) == ("Paris", "Hm. Né.")


def test_the_markers_can_be_kept(stream, harmony, tmp_path):
    (kept,) = generate_batch(stream(harmony), [CHAT], max_new_tokens=60, skip_special_tokens=False)
    assert (kept.text, kept.reasoning) == (THOUGHT + ANSWER, None)
    message = run_batch(harmony, tmp_path, skip_special_tokens=False)["message"]
    assert message == {"role": "assistant", "content": THOUGHT + ANSWER}


@pytest.mark.parametrize(
    ("special", "reply", "expected"),
    [
        (["[THINK]", "[/THINK]"], "[THINK]Hm[/THINK]\nYes", ("Yes", "Hm")),
        (["<|channel>", "<channel|>"], "<|channel>thought\nHm<channel|>Yes", ("Yes", "Hm")),
        ([], "<think>Hm</think>Yes", ("<think>Hm</think>Yes", None)),
        (HARMONY, " No channel", (" No channel", None)),
        (HARMONY, "<|channel|>final<|message|>Yes", ("Yes", None)),
    ],
)
def test_other_markers(stream, ram_path, special, reply, expected):
    model = stream(write_scripted(ram_path, reply + "</s>", special))
    (completion,) = generate_batch(model, [CHAT], max_new_tokens=40)
    assert (completion.text, completion.reasoning) == expected


def test_reasoning_that_the_prompt_has_opened(stream, ram_path):
    write_scripted(ram_path, "Hm[/THINK]Yes</s>", ["[THINK]", "[/THINK]"], after="[THINK]")
    (completion,) = generate_batch(stream(ram_path), ["Why?[THINK]"], max_new_tokens=9)
    assert (completion.text, completion.reasoning) == ("Yes", "Hm")


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("1 <", " 2<|end|>", (" 2", None)),
        ("1 <", "<|channel|>final<|message|><b>", ("<b>", None)),
        ("<|channel|>analysis<|message|>1 <", " 2<|end|>Yes", ("Yes", "2")),
        ("<|start|>assistant<|channel|>", "analysis<|message|>Hm<|end|>Yes", ("Yes", "Hm")),
    ],
)
def test_a_prompt_that_ends_like_the_start_of_a_marker(stream, ram_path, prompt, reply, expected):
    write_scripted(ram_path, reply + "</s>", HARMONY, after=prompt)
    (completion,) = generate_batch(stream(ram_path), [prompt], max_new_tokens=40)
    assert (completion.text, completion.reasoning) == expected


@pytest.mark.parametrize(
    ("reply", "text"), [("Hm</think>Yes", "Hm</think>Yes"), ("</think>Yes", "Yes")]
)
def test_the_end_of_reasoning_that_nothing_opened(everywhere, ram_path, reply, text):
    write_scripted(ram_path, reply + "</s>", ["<think>", "</think>"])
    assert everywhere(ram_path) == (text, None, "stop")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.rain<|constrain|>json",
        " to=functions.rain<|channel|>commentary json",
        " to=functions.rain<|channel|>analysis code",
    ],
)
def test_a_tool_call_of_gpt_oss_keeps_its_name(stream, ram_path, header):
    reply = THOUGHT + "<|start|>assistant" + header + "<|message|>{}"
    write_scripted(ram_path, reply + "</s>", [*HARMONY, "<|constrain|>"])
    (completion,) = generate_batch(stream(ram_path), [CHAT], max_new_tokens=80)
    assert (completion.text, completion.reasoning) == ("to=functions.rain\n{}", "Hm. Né.")


def test_a_tool_call_of_gemma_keeps_its_name(everywhere, ram_path):
    reply = "<|channel>thought\nHm<channel|>Yes<|tool_call>call:rain{day:1}<tool_call|></s>"
    write_scripted(ram_path, reply, GEMMA, response_template=GEMMA_TEMPLATE)
    assert everywhere(ram_path) == ("Yes\ncall:rain{day:1}", "Hm", "stop")


def test_the_tokenizers_own_response_template(stream, ram_path):
    reply = "<muse>Hm</muse>Yes<call>{cut</call></s>"
    write_scripted(ram_path, reply, ["<muse>", "</muse>"], response_template=OWN_TEMPLATE)
    (completion,) = generate_batch(stream(ram_path), [CHAT], max_new_tokens=40)
    assert (completion.text, completion.reasoning) == ("Yes\n{cut", "Hm")


def test_a_response_template_that_transformers_refuses(stream, ram_path, caplog):
    """It may be written for a later transformers, in a repository that the user cannot edit."""
    newer = OWN_TEMPLATE | {"version": 99}
    reply = "[THINK]Hm[/THINK]Yes</s>"
    write_scripted(ram_path, reply, ["[THINK]", "[/THINK]"], response_template=newer)
    (completion,) = generate_batch(stream(ram_path), [CHAT], max_new_tokens=9)
    assert (completion.text, completion.reasoning) == ("Yes", "Hm")
    assert "refuses the tokenizer's response_template" in caplog.text


def test_only_the_continuation_of_a_text_starts_with_a_space(everywhere, stream, ram_path):
    write_scripted(ram_path, "")
    words = ["<pad>", "<s>", "</s>", "<unk>", "▁Hi", "▁there"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template())
    tokenizer.save_pretrained(ram_path)
    edit_json(ram_path / "generation_config.json", sequence_bias=[[[5], 100.0]])
    assert everywhere(ram_path, limit=2) == ("there there", None, "length")
    assert generate_batch(stream(ram_path), ["Hi"], max_new_tokens=1)[0].text == " there"
