"""What the openai package gets from each route."""

import json

import openai
import pytest
import torch
from pydantic import BaseModel

from layerfeed import embed, generate_batch
from layerfeed.cli.main import main
from tests.support.chats import parts, user
from tests.support.checkpoints import greedy, reference
from tests.support.sentences import write_backbone, write_old_files
from tests.support.serving import serving

CHAT = {"model": "any", "messages": [user("Hi")], "max_tokens": 4}
TEXT = {"model": "any", "prompt": "Once", "max_tokens": 4}


def test_a_chat_gets_the_reply_of_transformers(served, shared_model, tiny):
    tokenizer = shared_model.tokenizer
    ids = tokenizer.apply_chat_template(CHAT["messages"], return_tensors="pt")["input_ids"]
    expected = greedy(reference(tiny), ids)[0, ids.shape[1] :]
    response = served.client.chat.completions.create(**CHAT)
    (choice,) = response.choices
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (choice.finish_reason, response.model) == ("length", "any")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (ids.shape[1], 4)


def test_every_field_of_a_batch_row_gives_what_the_batch_gives(served, tiny, tmp_path):
    sampled = {"temperature": 2.0, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": 3, "n": 2}
    penalties = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.5}
    habits = {"user": "u", "stream": False, "tools": [], "stop": None, "metadata": {"a": "b"}}
    requests = [
        ("/v1/chat/completions", CHAT | sampled),
        ("/v1/chat/completions", CHAT | penalties | habits | {"logit_bias": {"70": 3}}),
        ("/v1/chat/completions", CHAT | {"messages": [user(parts("a", "b"))], "stop": ["a"]}),
        ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}}),
        ("/v1/completions", TEXT | sampled | {"echo": True, "skip_special_tokens": False}),
        ("/v1/completions", TEXT | {"guided_choice": ["ab", "cd"], "best_of": 1}),
        ("/v1/completions", TEXT | {"suffix": "refused"}),
    ]
    lines = [{"custom_id": n, "url": url, "body": body} for n, (url, body) in enumerate(requests)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    assert main(["batch", str(tiny), "-i", str(source), "-o", str(output), "--device", "cpu"]) == 0

    saved = [json.loads(line) for line in output.read_text().splitlines()]
    assert sorted(line["response"]["status_code"] for line in saved) == [200] * 6 + [400]
    for line in saved:
        response = served.send(*requests[line["custom_id"]])
        found, expected = json.loads(response.data), line["response"]["body"]
        assert response.status == line["response"]["status_code"]
        assert found.keys() == expected.keys()
        assert found.get("choices") == expected.get("choices")
        assert found.get("usage", {}).items() >= expected.get("usage", {}).items()


def test_the_choices_of_several_prompts_are_in_the_prompts_order(served, shared_model):
    prompts = [[5, 6, 7], [8, 9]]
    options = {"n": 2, "temperature": 2.0, "seed": 1}
    expected = generate_batch(shared_model, prompts, max_new_tokens=4, top_k=0, **options)
    response = served.client.completions.create(**TEXT | {"prompt": prompts}, **options)
    assert [(each.index, each.text) for each in response.choices] == [
        (index, each.text) for index, each in enumerate(expected)
    ]
    assert len({each.text for each in expected}) == 4
    assert response.usage.prompt_tokens == 5
    with pytest.raises(openai.BadRequestError, match=r"Item 1 of .*prompt.*: It is empty"):
        served.client.completions.create(**TEXT | {"prompt": ["One", ""]})


def test_the_openai_package_parses_a_structured_answer(served):
    class Verdict(BaseModel):
        good: bool

    response = served.client.chat.completions.parse(
        **CHAT | {"max_tokens": 30}, response_format=Verdict
    )
    assert isinstance(response.choices[0].message.parsed, Verdict)


def test_a_model_that_generates_embeds_too(served, shared_model):
    response = served.client.embeddings.create(model="any", input=["one", "three"])
    found = torch.tensor([each.embedding for each in response.data])
    torch.testing.assert_close(found, embed(shared_model, ["one", "three"]))


def test_a_model_that_only_embeds(stream, ram_path):
    write_old_files(write_backbone(ram_path))
    model = stream(ram_path)
    with serving(model) as served:
        (vector,) = served.client.embeddings.create(model="any", input="one").data
        with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
            served.client.completions.create(**TEXT)
    torch.testing.assert_close(torch.tensor([vector.embedding]), embed(model, ["one"]))


def test_the_model_is_listed_and_answers_to_any_name(served, tiny):
    (model,) = served.client.models.list()
    assert (model.id, model.max_model_len) == (str(tiny), 2048)
    assert served.client.models.retrieve(model.id) == served.client.models.retrieve("a/b") == model
    unnamed = served.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
    assert json.loads(unnamed.data)["model"] == model.id


def test_the_metrics_count_requests_and_tokens(served):
    names = ("prompt_tokens", "cached_tokens", "computed_tokens", "new_tokens", "passes")

    def totals():
        route = "/v1/completions"
        requests = served.metric("requests_total", route=route, status="200")
        timed = served.metric("request_seconds_count", route=route)
        return torch.tensor([requests, timed, *(served.metric(f"{name}_total") for name in names)])

    before = totals()
    for _ in range(2):
        served.client.completions.create(**TEXT | {"prompt": list(range(200, 210))})
    served.wait_for("requests_total", before[0] + 2, route="/v1/completions", status="200")
    assert (totals() - before).tolist() == [2, 2, 20, 9, 13 + 4, 8, 8]
    assert served.metric("read_bytes_total") > 0
    assert json.loads(served.send("/health").data) == {"status": "ok"}
