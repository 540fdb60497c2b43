"""Kimi and DeepSeek, whose repositories have code for classes that transformers has too."""

import base64
import copy
import json
import shutil
import sys

import pytest
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import save_file

import layerfeed
from benchmarks.published import MODELS
from layerfeed import LayerfeedError
from layerfeed.cli.main import main
from tests.support.chats import user
from tests.support.checkpoints import IDS, edit_json, greedy, write_llama

K2, THINKING, K25, DEEPSEEK = "Kimi-K2", "Kimi-K2-Thinking", "Kimi-K2.5", "DeepSeek-V3"
SPECIAL = {258: "[BOS]", 259: "[EOS]", 260: "<|im_end|>", 261: "<|media_pad|>"}
IMAGE = 261
TOKEN_IDS = {"bos_token_id": 258, "eos_token_id": 259, "pad_token_id": 259}
TEXT = TOKEN_IDS | {
    "vocab_size": 262,
    "hidden_size": 64,
    "intermediate_size": 160,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "n_routed_experts": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
VISION = {
    "vt_hidden_size": 32,
    "vt_intermediate_size": 48,
    "vt_num_attention_heads": 2,
    "vt_num_hidden_layers": 1,
    "init_pos_emb_height": 4,
    "init_pos_emb_width": 4,
    "mm_hidden_size": 32,
    "text_hidden_size": 64,
}
NATIVE_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}

OLD_CODE = "from transformers.utils.import_utils import is_torch_fx_available\n"
# Later versions can be imported under transformers 5, and fail after that.
GUARDED_CODE = f"""
try:
    {OLD_CODE}
except ImportError:
    pass
from transformers import PreTrainedModel

class DeepseekV3ForCausalLM(PreTrainedModel):
    def __init__(self, config):
        raise TypeError("It was written for transformers 4.")

KimiK25ForConditionalGeneration = DeepseekV3ForCausalLM
"""
CONFIG_CODE = """
from transformers import PreTrainedConfig

class DeepseekV3Config(PreTrainedConfig):
    model_type = "deepseek_v3"

    def __init__(self, max_position_embeddings=4096, **fields):
        self.max_position_embeddings = max_position_embeddings
        super().__init__(**fields)

KimiK25Config = DeepseekV3Config
"""
# It has the habits of Moonshot's: the old import, a module beside it, and a pattern of its own.
TOKENIZER_CODE = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer

from .pattern import PATTERN

class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        special = {token.content: number for number, token in added_tokens_decoder.items()}
        ranks = load_tiktoken_bpe(vocab_file)
        self.core = tiktoken.Encoding(
            "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
        )
        letters = bytes_to_unicode()
        pieces = map(self.core.decode_single_token_bytes, range(self.core.n_vocab))
        self.words = ["".join(letters[byte] for byte in piece) for piece in pieces]
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self):
        return len(self.words)

    def get_vocab(self):
        return {word: number for number, word in enumerate(self.words)}

    def _tokenize(self, text):
        return [self.words[number] for number in self.core.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, word):
        return self.words.index(word)

    def _convert_id_to_token(self, number):
        return self.words[number]

    def convert_tokens_to_string(self, words):
        return self.core.decode([self.words.index(word) for word in words])

    def apply_chat_template(self, chat, tokenize=False, **options):
        return super().apply_chat_template(chat, tokenize=tokenize, **options)
"""
# GPT-4's pattern, which transformers would assume, parts "a" from "1" and so never makes 257.
PROMPT, PROMPT_IDS = "hi a1", [256, 32, 257]


def tiny_config(name):
    config = copy.deepcopy(MODELS[name].config)
    config.get("text_config", config).update(TEXT)
    if name == K25:
        config["vision_config"].update(VISION)
        config |= TOKEN_IDS | {"media_placeholder_token_id": IMAGE}
    return config


def random_tensors(layout):
    """Values for the tensors of a checkpoint, and the plain weights that they stand for."""
    torch.manual_seed(0)
    stored, plain = {}, {}
    for name, (dtype, shape, _) in layout.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight_packed":
            codes = torch.randint(-8, 8, (shape[0], shape[1] * 8), dtype=torch.int8)
            scale = 2.0 ** torch.randint(-6, -3, layout[f"{module}.weight_scale"].shape)
            stored[name] = pack_to_int32(codes, 4)
            stored[f"{module}.weight_scale"] = scale.bfloat16()
            stored[f"{module}.weight_shape"] = torch.tensor(codes.shape, dtype=torch.int32)
            plain[f"{module}.weight"] = codes * scale.repeat_interleave(32, 1)
        elif dtype == "F8_E4M3":
            scale = 2.0 ** torch.randint(-4, -1, layout[f"{name}_scale_inv"].shape)
            stored[name] = torch.randn(shape).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            blocks = torch.kron(scale, torch.ones(128, 128))
            plain[name] = stored[name].float() * blocks[: shape[0], : shape[1]]
        elif not leaf.startswith("weight_"):
            values = torch.randn(shape) * 0.2 + ("norm" in module)
            stored[name] = values.bfloat16() if dtype == "BF16" else values
            plain[name] = stored[name].float()
    return stored, plain


def write_code(folder):
    for kind in ("deepseek", "kimi_k25"):
        (folder / f"configuration_{kind}.py").write_text(CONFIG_CODE)
    (folder / "modeling_deepseek.py").write_text(OLD_CODE)
    (folder / "modeling_kimi_k25.py").write_text(
        "from .modeling_deepseek import KimiK25ForConditionalGeneration\n"
    )
    (folder / "tokenization_kimi.py").write_text(TOKENIZER_CODE)
    (folder / "pattern.py").write_text(r"PATTERN = r'\w+|\W'")
    pieces = [bytes([byte]) for byte in range(256)] + [b"hi", b"a1"]
    lines = [base64.b64encode(piece) + b" %d\n" % rank for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    fields = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": t, "special": True} for n, t in SPECIAL.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")


def load_in_transformers(name, plain, folder):
    """transformers' own class, from the expanded weights and a config in its own words."""
    fields = tiny_config(name)
    fields = fields.get("text_config", fields)
    left_out = ("auto_map", "model_type", "quantization_config")
    config = transformers.DeepseekV3Config(**{k: v for k, v in fields.items() if k not in left_out})
    model_class = transformers.DeepseekV3ForCausalLM
    if name == K25:
        model_class = transformers.Kimi_K25ForConditionalGeneration
        config = transformers.Kimi_K25Config(
            text_config=config,
            vision_config=NATIVE_VISION,
            projection_hidden_size=32,
            image_token_id=IMAGE,
            tie_word_embeddings=False,
        )
    config.save_pretrained(folder)
    save_file(plain, folder / "model.safetensors")
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def written(ram):
    found = {}
    for name in (K2, THINKING, K25, DEEPSEEK):
        checkpoint = MODELS[name].lay_out(tiny_config(name))
        stored, plain = random_tensors(checkpoint.tensors)
        folder = ram / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(checkpoint.config))
        save_file(stored, folder / "model.safetensors")
        write_code(folder)
        found[name] = folder, load_in_transformers(name, plain, ram / f"{name}-plain")
    return found


def forget_code():
    """Its package remembers the folder of the test that first imported from it."""
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def repository(written, ram_path, monkeypatch):
    """From a model's name to a copy of its folder, and transformers' model."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(ram_path / "m"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    forget_code()
    yield lambda name: (shutil.copytree(written[name][0], ram_path / name), written[name][1])
    forget_code()


@pytest.fixture
def stream(stream):
    return lambda source, **options: stream(source, dtype="float32", **options)


def assert_same(model, loaded):
    assert isinstance(model, type(loaded))
    torch.testing.assert_close(model(IDS).logits, loaded(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [K2, THINKING, K25])
def test_the_model_needs_no_consent_and_its_tokenizer_does(stream, repository, caplog, name):
    folder, loaded = repository(name)
    for path in folder.glob("*.py"):
        path.write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    model = stream(folder)
    assert_same(model, loaded)
    assert torch.equal(greedy(model), greedy(loaded))
    assert not [record for record in caplog.records if record.name == "layerfeed"]
    for kind in ("tokenizer", "processor"):
        with pytest.raises(
            LayerfeedError, match=r"tokenizer .* needs code.*trust_remote_code=True"
        ):
            getattr(model, kind)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "code"),
    [(K2, OLD_CODE), (THINKING, GUARDED_CODE), (K25, GUARDED_CODE), (K25, None)],
    ids=["old", "guarded", "vision", "absent"],
)
def test_consent_runs_the_tokenizers_code_alone(stream, repository, caplog, name, code):
    pytest.importorskip("tiktoken")
    folder, loaded = repository(name)
    (folder / "modeling_deepseek.py").unlink()
    if code:
        (folder / "modeling_deepseek.py").write_text(code)
    model = stream(folder, trust_remote_code=True)
    assert_same(model, loaded)
    assert f"opens as transformers' own {type(loaded).__name__}" in caplog.text
    assert model.tokenizer(PROMPT)["input_ids"] == PROMPT_IDS

    replies = layerfeed.generate_batch(model, [PROMPT, [user(PROMPT)]], max_new_tokens=4)
    for reply, ids in zip(replies, (PROMPT_IDS, [*PROMPT_IDS, 260]), strict=True):
        assert reply.token_ids == greedy(loaded, torch.tensor([ids]))[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", [K2, K25])
def test_the_command_line_with_a_packed_copy(stream, repository, ram_path, capsys, name):
    pytest.importorskip("tiktoken")
    folder, loaded = repository(name)
    assert main(["pack", str(folder), str(ram_path / "packed")]) == 0
    command = ["generate", str(ram_path / "packed"), PROMPT, "-n", "4"]
    command += ["--device", "cpu", "--dtype", "float32"]
    assert main(command) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    assert main([*command, "--trust-remote-code"]) == 0
    reply = greedy(loaded, torch.tensor([[*PROMPT_IDS, 260]]))[0, 4:].tolist()
    tokenizer = stream(folder, trust_remote_code=True).tokenizer
    assert capsys.readouterr().out == tokenizer.decode(reply, skip_special_tokens=True) + "\n"


def test_images(stream, repository):
    folder, loaded = repository(K25)
    inputs = {
        "input_ids": torch.tensor([[5, IMAGE, IMAGE, 6]]),
        "pixel_values": torch.randn(8, 3, 14, 14),
        "image_grid_thw": torch.tensor([[1, 2, 4]]),
    }
    found = stream(folder)(**inputs).logits
    torch.testing.assert_close(found, loaded(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", [K2, K25])
def test_the_auto_class_of_the_model_card(repository, name, trust):
    folder, loaded = repository(name)
    model = layerfeed.AutoModelForCausalLM.from_pretrained(
        folder, device="cpu", dtype="float32", trust_remote_code=trust
    )
    with model.feed:
        assert_same(model, loaded)


def test_a_config_that_was_read_as_deepseeks(stream, repository):
    folder, loaded = repository(K2)
    config = transformers.DeepseekV3Config.from_pretrained(folder)
    assert_same(stream(folder, config=config), loaded)


def test_code_for_an_older_transformers_gives_way_to_the_same_class(stream, repository, caplog):
    folder, loaded = repository(DEEPSEEK)
    assert_same(stream(folder, trust_remote_code=True), loaded)
    assert "cannot be imported (cannot import name 'is_torch_fx_available'" in caplog.text
    assert "opens as transformers' own DeepseekV3ForCausalLM" in caplog.text


def test_the_name_of_a_class_does_not_make_it_the_same_model(stream, ram_path):
    """Embedding models keep a class's name and change its code, for example to attend both ways."""
    folder = write_llama(ram_path)
    (folder / "modeling_own.py").write_text(OLD_CODE)
    edit_json(
        folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.LlamaForCausalLM"}
    )
    with pytest.raises(LayerfeedError, match=r"is_torch_fx_available.*drop trust_remote_code"):
        stream(folder, trust_remote_code=True)


def test_other_failures_of_code_stay_errors(stream, repository):
    folder, _ = repository(DEEPSEEK)
    (folder / "modeling_deepseek.py").write_text("import a_package_that_is_absent\n")
    with pytest.raises(LayerfeedError, match=r"a_package_that_is_absent.*Install what it needs"):
        stream(folder, trust_remote_code=True)
    (folder / "modeling_deepseek.py").write_text(OLD_CODE)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_deepseek.Other"})
    with pytest.raises(LayerfeedError, match="is_torch_fx_available"):
        stream(folder, trust_remote_code=True)


@pytest.mark.parametrize("name", [K2, DEEPSEEK])
def test_code_that_works_is_run(stream, repository, caplog, name):
    folder, loaded = repository(name)
    (folder / "modeling_deepseek.py").write_text(
        "import transformers\n"
        "class DeepseekV3ForCausalLM(transformers.DeepseekV3ForCausalLM):\n"
        "    def forward(self, ids):\n"
        "        return super().forward(ids).logits * 2\n"
    )
    auto_map = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(folder / "config.json", auto_map=auto_map)
    model = stream(folder, trust_remote_code=True)
    assert type(model).__mro__[1].__module__.startswith("transformers_modules")
    torch.testing.assert_close(model(IDS), loaded(IDS).logits * 2, rtol=1e-4, atol=1e-4)
    assert "opens as" not in caplog.text
