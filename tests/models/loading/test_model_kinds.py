"""Models that are not plain causal ones, and types whose default config cannot be shrunk."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from layerfeed.models.running.feed import runtime_of
from layerfeed.pipeline.units import Use
from tests.models.test_zoo import check_against_transformers
from tests.support.checkpoints import (
    IDS,
    TINY,
    edit_json,
    greedy,
    reference,
    write_model,
    write_tokenizer,
)
from tests.support.file_server import FileServer

VISION = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
VISION |= {"num_attention_heads": 4, "image_size": 16, "patch_size": 8}
ENCODER = {k: v for k, v in TINY.items() if k not in ("num_key_value_heads", "bos_token_id")}
T5 = {"vocab_size": 320, "d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 3, "num_heads": 4}
IMAGE_TOKEN = 300


def write(kind, config, folder):
    torch.manual_seed(0)
    write_model(kind(config), folder)
    return kind.from_pretrained(folder).requires_grad_(False)


def llava(folder):
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", **VISION},
        text_config={"model_type": "llama", **TINY},
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
    )
    ids = torch.cat([IDS[:1, :3], torch.full((1, 4), IMAGE_TOKEN), IDS[:1, 3:]], dim=1)
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}
    return write(transformers.LlavaForConditionalGeneration, config, folder), inputs, "vision_tower"


def t5(folder):
    config = transformers.T5Config(**T5, decoder_start_token_id=0)
    loaded = write(transformers.T5ForConditionalGeneration, config, folder)
    return loaded, {"input_ids": IDS}, "encoder.block"


def mllama(folder):
    vision = {k: v for k, v in VISION.items() if k != "num_attention_heads"}
    vision |= {"attention_heads": 4, "num_global_layers": 1, "intermediate_layers_indices": [1]}
    vision |= {"vision_output_dim": 128, "max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]}
    config = transformers.MllamaConfig(
        vision_config=vision,
        text_config=TINY | {"cross_attention_layers": [1]},
        image_token_index=IMAGE_TOKEN,
    )
    inputs = {
        "input_ids": IDS[:1],
        "pixel_values": torch.randn(1, 1, 1, 3, 16, 16),
        "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(1, 1, 1, dtype=torch.long),
        "cross_attention_mask": torch.ones(1, 12, 1, 1, dtype=torch.long),
    }
    return (
        write(transformers.MllamaForConditionalGeneration, config, folder),
        inputs,
        "vision_model",
    )


@pytest.mark.parametrize("make", [llava, t5, mllama])
@pytest.mark.parametrize("host_memory", ["min", "700kB"])
def test_a_stack_that_runs_once_is_read_once(stream, tmp_path, make, host_memory):
    loaded, inputs, stack = make(tmp_path)
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with FileServer(tmp_path) as server:
        model = stream(server.url, host_memory=host_memory, exact=True)
        assert isinstance(model, type(loaded))
        output, expected = model.generate(**inputs, **options), loaded.generate(**inputs, **options)
        torch.testing.assert_close(output.logits, expected.logits, atol=0, rtol=0)
        pipeline, asked = runtime_of(model).pipeline, [request.range for request in server.requests]
        units = [unit for unit in pipeline.units if stack in unit.name]
        units = [unit for unit in units if unit.use is not Use.LOOKUP]
        reads = [sum(unit.extents[0].offset in wanted for wanted in asked) for unit in units]
        assert min(reads) == 1
        assert max(reads) <= 2  # The first pass may guess the order within the stack wrongly.
        # Spare memory goes to what every token needs.
        assert not any(pipeline.residency.keeps(unit) for unit in units)
        assert torch.equal(greedy(model), greedy(loaded))  # Text alone.
        assert torch.equal(model.generate(**inputs, **options).sequences, expected.sequences)


def test_processor(stream, tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (20, 20), "teal")
    loaded, _, _ = llava(tmp_path)
    write_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path, extra_special_tokens={"image_token": "word41"}
    )
    assert tokenizer.image_token_id == IMAGE_TOKEN
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(images, tokenizer, patch_size=8).save_pretrained(tmp_path)
    with FileServer(tmp_path) as server:
        model = stream(server.url)
        inputs = model.processor(images=image, text="word41 what?", return_tensors="pt")
        torch.testing.assert_close(model(**inputs).logits, loaded(**inputs).logits)


@pytest.mark.parametrize(
    "name",
    [
        "BertModel",
        "BertForSequenceClassification",
        "BertForMaskedLM",
        "RobertaForTokenClassification",
        "DebertaV2Model",
        "ModernBertModel",
        "AlbertModel",
        "LlamaModel",
        "Qwen3ForSequenceClassification",
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_the_class_that_the_checkpoint_names(stream, tmp_path, name, exact):
    kind = getattr(transformers, name)
    fields = TINY if name.startswith(("Llama", "Qwen")) else ENCODER
    loaded = write(kind, kind.config_class(**fields), tmp_path)
    model = stream(tmp_path, exact=exact)
    assert isinstance(model, kind)
    for _ in range(2):
        torch.testing.assert_close(model(IDS)[0], loaded(IDS)[0])


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"]])
def test_a_class_name_that_is_absent_or_outdated(stream, copy, architectures):
    edit_json(copy / "config.json", architectures=architectures)
    assert isinstance(stream(copy), transformers.LlamaForCausalLM)


def test_an_encoder_that_names_no_class(stream, tmp_path):
    loaded = write(transformers.BertModel, transformers.BertConfig(**ENCODER), tmp_path)
    edit_json(tmp_path / "config.json", architectures=None)
    torch.testing.assert_close(stream(tmp_path)(IDS)[0], loaded(IDS)[0])


OWN_CONFIGS = {
    "mamba2": {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 3, "num_heads": 8}
    | {"head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "jamba": TINY
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 4,
        "use_mamba_kernels": False,
    },
    "dbrx": {"vocab_size": 320, "d_model": 64, "n_heads": 4, "n_layers": 3}
    | {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0}}
    | {
        "ffn_config": {
            "hidden_size": 64,
            "ffn_hidden_size": 64,
            "moe_num_experts": 4,
            "moe_top_k": 2,
        }
    },
    "qwen4_exp_text": TINY
    | {
        "head_dim": 16,
        "hc_lowrank": 8,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    }
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2, "indexer_head_dim": 16}
    | {"indexer_kv_heads": 1, "indexer_n_heads": 2}
    | {"ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 2000, "split_ngram_parts": 4},
    "gemma3n_text": TINY
    | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16, "head_dim": 16}
    | {
        "num_kv_shared_layers": 2,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    }
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", OWN_CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_types_with_a_config_of_their_own(stream, tmp_path, model_type, dtype):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the type")
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **OWN_CONFIGS[model_type])
    write_model(AutoModelForCausalLM.from_config(config, dtype=dtype), tmp_path)
    loaded = reference(tmp_path, dtype=dtype, experts_implementation="eager")
    check_against_transformers(stream, tmp_path, dtype, loaded)
