"""Tiny models with sentence-transformers' files, and what that library makes of them."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from tests.support.checkpoints import TINY, write_model, write_tokenizer

TEXTS = [
    "One",
    "A Second TEXT, which is longer",
    " three </s> words ",
    "Ünïcode ΟΔΟΣ",
    "long " * 40,
]
OLD_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
WIDTH = TINY["hidden_size"]


def write_backbone(folder, kind="bert", auto_class="AutoModel", **fields):
    """Its tokenizer puts a special token on each side of a text, and has no chat template."""
    torch.manual_seed(0)
    fields = TINY | {"num_hidden_layers": 2, "max_position_embeddings": 96} | fields
    config = transformers.AutoConfig.for_model(kind, **fields)
    write_model(getattr(transformers, auto_class).from_config(config), folder)
    write_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.padding_side = "right"
    tokenizer.save_pretrained(folder)
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_old_files(folder, modes=("mean",), later=(), *, pooling=None, **transformer):
    """The files of sentence-transformers 2. `later` names the modules after the pooling."""
    kinds = ["Transformer", "Pooling", *later]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    modules = [
        {"idx": n, "name": str(n), "path": paths[n], "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 48} | transformer)
    flags = {flag: mode in modes for mode, flag in OLD_FLAGS.items()}
    settings = {"word_embedding_dimension": WIDTH, **flags, **(pooling or {})}
    write_json(folder / "1_Pooling/config.json", settings)
    if "Dense" in later:
        dense = folder / paths[kinds.index("Dense")]
        sizes = {"in_features": WIDTH * len(modes), "out_features": 24, "bias": True}
        activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
        write_json(dense / "config.json", sizes | activation)
        weight = torch.randn(24, sizes["in_features"]) / 10
        tensors = {"linear.weight": weight, "linear.bias": torch.randn(24) / 10}
        save_file(tensors, dense / "model.safetensors")
    return folder


def library(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", **{"local_files_only": True} | options)


def assert_as_library(vectors, folder, texts=TEXTS):
    expected = library(folder).encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(vectors, expected, atol=2e-5, rtol=1e-4)
