"""Settings and changes of a model under which a batch must still give each prompt's own numbers."""

import peft
import pytest
import torch
import transformers

from layerfeed import LayerfeedError, generate_batch, score
from tests.batch.test_generation import alone
from tests.support.checkpoints import (
    IDS,
    edit_json,
    greedy,
    reference,
    write_llama,
    write_tokenizer,
)
from tests.support.engine import ENDLESS, assert_greedy
from tests.support.prompts import random_prompts
from tests.support.quantized import MOE

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = [[5], [6], *random_prompts(2, 8, 14)]
TUNED_TEMPERATURE = {"kind": "llama4_text", "head_dim": 16, "intermediate_size_mlp": 64}
TUNED_TEMPERATURE |= {"attention_chunk_size": None, "layer_types": ["full_attention"] * 4}
TUNED_TEMPERATURE |= {"floor_scale": 4, "attn_scale": 1.0, "no_rope_layers": [1, 0, 1, 0]}


def assert_right(model, loaded):
    completions = generate_batch(model, PROMPTS, max_new_tokens=3, logprobs=0, **ENDLESS)
    assert_greedy(completions, loaded, PROMPTS)
    # In 5.17, transformers' own `generate` fails in the router's loss at the second token.
    fails = transformers.__version__.startswith("5.17.")
    count = 1 if fails and getattr(loaded.config, "output_router_logits", False) else 4
    found = greedy(model, count=count, prefill_chunk_size=5)
    assert torch.equal(found, greedy(loaded, count=count))


@pytest.mark.parametrize(
    "fields",
    [MOE | {"output_router_logits": True}, TUNED_TEMPERATURE | {"moe_layers": []}],
    ids=["router loss", "attention that counts keys"],
)
def test_a_setting_of_the_config(stream, ram_path, fields):
    write_tokenizer(write_llama(ram_path, **fields))
    assert_right(stream(ram_path, host_memory="auto"), reference(ram_path))


def test_a_head_that_is_wrapped_after_opening(stream, tiny, tmp_path):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    loaded = peft.get_peft_model(reference(tiny), config).eval()
    loaded.save_pretrained(tmp_path, save_embedding_layers=False)
    model = stream(tiny, host_memory="auto")
    model.load_adapter(str(tmp_path))
    assert_right(model, loaded)


def test_a_hook_that_needs_every_token_is_an_error(stream, tiny):
    model = stream(tiny)
    model.lm_head.register_forward_hook(lambda _, x, logits: logits + x[0][..., :1])
    with pytest.raises(LayerfeedError, match="Remove the hook"):
        generate_batch(model, [[5], [6]], max_new_tokens=1)


@torch.no_grad()
def test_scores_after_virtual_tokens(stream, tiny, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    loaded = peft.get_peft_model(reference(tiny), config).eval()
    loaded.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(stream(tiny), tmp_path)
    expected = loaded(input_ids=IDS).logits[:, 4:-1].log_softmax(-1).gather(2, IDS[:, 1:, None])
    found = torch.tensor([each.logprobs for each in score(model, IDS)])
    torch.testing.assert_close(found, expected[..., 0], rtol=0, atol=1e-4)


def test_a_generation_config_that_guesses_or_has_min_p(stream, ram_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # So, in micro-batches.
    write_tokenizer(write_llama(ram_path, rope_parameters=rope))
    expected = alone(reference(ram_path), PROMPTS[3], 12)
    fields = {"prompt_lookup_num_tokens": 3, "min_p": 1.0, "do_sample": True}
    edit_json(ram_path / "generation_config.json", _from_model_config=False, **fields)
    model = stream(ram_path, host_memory="auto")
    (found,) = generate_batch(model, PROMPTS[3:], max_new_tokens=12, do_sample=True)
    assert found.token_ids == expected


def test_a_forced_token_obeys_the_rules(stream, tiny):
    model, options = stream(tiny), {"max_new_tokens": 9, "choices": ["abc"]}
    assert generate_batch(model, ["x"], min_new_tokens=2, **options)[0].text == "abc"
    assert model.feed.stats().passes == 0
    with pytest.raises(LayerfeedError, match="leave no token"):
        generate_batch(model, ["x"], min_new_tokens=6, **options)


def test_chunks_of_a_model_that_drops_its_cache(stream, ram_path):
    lengths = {"original_max_position_embeddings": 8, "max_position_embeddings": 8}
    write_llama(ram_path, kind="phi3", **lengths)
    found = greedy(stream(ram_path), count=1, prefill_chunk_size=5)
    assert torch.equal(found, greedy(reference(ram_path), count=1))
