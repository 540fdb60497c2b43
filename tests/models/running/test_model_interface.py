"""A streamed model is a transformers model, for inference."""

import copy
import dataclasses
import pickle
import time

import pytest
import safetensors.torch
import torch
import transformers

from layerfeed import LayerfeedError
from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import (
    IDS,
    assert_right,
    edit_json,
    edit_tensors,
    greedy,
    reference,
    reference_logits,
    write_llama,
)


def test_it_is_the_transformers_model(stream, tiny):
    model, loaded = stream(tiny), reference(tiny)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert (model.device, model.dtype, model.training) == (
        torch.device("cpu"),
        torch.float32,
        False,
    )
    assert model.num_parameters() == loaded.num_parameters()
    assert model.name_or_path == str(tiny)
    assert repr(model) == repr(loaded)
    assert model.state_dict().keys() == loaded.state_dict().keys()
    assert model.feed.stats().bytes_read == 0


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_decoding_strategies(stream, tiny, options):
    results = []
    for model in (stream(tiny, exact=True), reference(tiny)):
        torch.manual_seed(0)
        results.append(greedy(model, count=6, **options))
    assert torch.equal(*results)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_kv_cache_across_calls(stream, tiny):
    model = stream(tiny)
    cache = model(input_ids=IDS[:, :-1], use_cache=True).past_key_values
    last = model(input_ids=IDS[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(last, reference_logits(tiny)[:, -1:])


def test_streamer(stream, tiny):
    model = stream(tiny)
    streamer = transformers.TextIteratorStreamer(model.tokenizer)
    tokens = greedy(model, IDS[:1], streamer=streamer)
    assert torch.equal(tokens, greedy(reference(tiny), IDS[:1]))
    assert "".join(streamer) == model.tokenizer.decode(tokens[0])


def test_pipeline(stream, tiny):
    model = stream(tiny)
    texts = [
        transformers.pipeline(
            "text-generation", model=each, tokenizer=model.tokenizer, device="cpu"
        )(["one", "and two"], max_new_tokens=5, do_sample=False, batch_size=2)
        for each in (model, reference(tiny))
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("host_memory", ["min", "auto"])
def test_outputs_have_no_graph_and_outlive_later_passes(stream, tiny, mode, host_memory):
    options = {"output_hidden_states": True, "output_attentions": True, "labels": IDS}
    with mode():
        model = stream(tiny, host_memory=host_memory, attn_implementation="eager")
        output = model(input_ids=IDS, **options)
    model(input_ids=IDS.flip(1))
    model.feed.close()
    with torch.no_grad():
        expected = reference(tiny, attn_implementation="eager")(input_ids=IDS, **options)
    for name in ("loss", "logits", "hidden_states", "attentions"):
        torch.testing.assert_close(output[name], expected[name])
    assert not any(t.requires_grad for t in (output.loss, output.logits, *output.hidden_states))


def test_autocast(stream, tiny):
    model, loaded = stream(tiny, exact=True), reference(tiny)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert torch.equal(model(input_ids=IDS).logits, loaded(input_ids=IDS).logits)


def test_parts_can_be_called_alone(stream, tiny):
    model, loaded = stream(tiny), reference(tiny).requires_grad_(False)
    embeds = model.get_input_embeddings()(IDS)
    assert torch.equal(embeds, loaded.get_input_embeddings()(IDS))
    for _ in range(3):
        hidden = model.model(inputs_embeds=embeds).last_hidden_state
        torch.testing.assert_close(model.lm_head(hidden), reference_logits(tiny))


@pytest.mark.parametrize("token", [320, -1])
def test_token_outside_the_vocabulary(stream, tiny, token):
    model = stream(tiny)
    with pytest.raises(IndexError, match=f"row {token}"):
        model(input_ids=torch.tensor([[5, token]]))
    assert_right(model, tiny)


def test_calls_that_change_nothing_are_allowed(stream, tiny):
    model = stream(tiny)
    assert model.eval().to("cpu").to(torch.float32).float().cpu().to(model.device) is model
    model.tie_weights()
    assert model.feed.stats().bytes_read == 0
    assert_right(model, tiny)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.to("meta"),
        lambda model: model.cuda(),
        lambda model: model.model.double(),
        lambda model: model.model.layers[0].half(),
        lambda model: safetensors.torch.save(model.state_dict()),
        lambda model: model.save_pretrained("never-written"),
        lambda model: model.resize_token_embeddings(400),
        lambda model: pickle.dumps(model.state_dict()),
        pickle.dumps,
        copy.deepcopy,
    ],
)
def test_changes_are_refused(stream, tiny, change):
    model = stream(tiny)
    with pytest.raises(LayerfeedError, match="cannot be"):
        change(model)
    assert_right(model, tiny)


@pytest.mark.parametrize("host_memory", ["min", "auto"])
@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16, "auto"])
def test_dtype(stream, tiny, dtype, host_memory):
    model = stream(tiny, dtype=dtype, exact=True, host_memory=host_memory)
    assert torch.equal(model(input_ids=IDS).logits, reference_logits(tiny, dtype=dtype))


def test_float16_overflow_is_an_error(stream, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    folder = write_llama(tmp_path, dtype=torch.bfloat16)
    edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors | {name: tensors[name] * 1e7}
    )
    assert stream(folder)(IDS).logits.isfinite().all()
    with pytest.raises(LayerfeedError, match=r"overflowed float16.*bfloat16"):
        stream(folder, dtype="float16")(IDS)


def test_auto_dtype_follows_the_tensors_when_the_config_is_silent(stream, tmp_path):
    folder = write_llama(tmp_path, dtype=torch.bfloat16)
    edit_json(folder / "config.json", dtype=None)
    assert stream(folder).dtype == torch.bfloat16


def test_generation_config_is_loaded_and_can_be_overridden(stream, copy):
    edit_json(copy / "generation_config.json", eos_token_id=[2, 7], max_new_tokens=3)
    assert stream(copy).generation_config.eos_token_id == [2, 7]
    assert stream(copy, max_new_tokens=9).generation_config.max_new_tokens == 9


def test_config_object(stream, tiny):
    config = transformers.AutoConfig.from_pretrained(tiny, rms_norm_eps=0.1)
    assert_right(stream(tiny, config=config), tiny, rms_norm_eps=0.1)


def test_tokenizer_is_loaded_on_first_use(stream, server):
    model = stream(server.url)
    assert not any("tokenizer" in request.path for request in server.requests)
    assert model.tokenizer.decode(model.tokenizer("größe")["input_ids"]) == "größe"
    assert model.tokenizer is model.tokenizer
    assert model.tokenizer.chat_template.endswith("[bot]")


def test_checkpoint_without_a_tokenizer(stream, tmp_path):
    model = stream(write_llama(tmp_path))
    with pytest.raises(LayerfeedError, match="no tokenizer"):
        _ = model.tokenizer
    model.tokenizer = "mine"
    assert model.tokenizer == "mine"


def test_stats(stream, tiny):
    model = stream(tiny)
    # The reads are held up, or they might all arrive before the model needs them.
    runtime_of(model).pipeline.source.loop.call_soon(lambda: time.sleep(1))
    greedy(model, count=5)
    stats = model.feed.stats()
    assert stats.passes == 5
    assert stats.bytes_read >= 5 * stats.streamed_bytes > 0
    assert min(stats.read_seconds, stats.stall_seconds, stats.compute_seconds) > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.passes = 0
    model.feed.close()
    assert model.feed.stats().passes == 5


@pytest.mark.parametrize("progress", [True, False, None])
def test_progress_bar_goes_to_stderr(stream, tiny, capsys, progress):
    greedy(stream(tiny, progress=progress), count=2)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("pass 2" in err) if progress else err == ""
