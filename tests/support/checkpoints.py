"""Tiny checkpoints, and what transformers makes of them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

IDS = torch.arange(5, 29).view(2, 12)
TINY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@torch.no_grad()
def write_model(model, folder, shard_size="1GB"):
    for weight in model.parameters():  # Norms start as ones and biases as zeros.
        weight.add_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_llama(folder, *, kind="llama", shard_size="1GB", dtype=torch.float32, seed=0, **fields):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **TINY | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return write_model(model, folder, shard_size)


def write_tokenizer(folder):
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"word{number}" for number in range(TINY["vocab_size"] - len(symbols))]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.padding_side = "left"
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[bot]"
    )
    tokenizer.save_pretrained(folder)


def write_confident(folder, noise=0.0, **fields):
    """With noise, it is a draft that is often right about the one without."""
    write_tokenizer(write_llama(folder, **fields))

    def sharpen(tensors):
        head = (
            tensors["lm_head.weight"]
            if "lm_head.weight" in tensors
            else tensors["model.norm.weight"]
        )
        head.add_(torch.randn_like(head) * noise).mul_(12)
        return tensors

    edit_tensors(folder / "model.safetensors", sharpen)
    return folder


def reference(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def reference_logits(folder, ids=IDS, **options):
    return reference(folder, **options)(input_ids=ids).logits


def assert_right(model, folder, **options):
    """Twice, since the second pass follows another plan than the first."""
    expected = reference_logits(folder, **options)
    for _ in range(2):
        torch.testing.assert_close(model(input_ids=IDS.to(model.device)).logits.cpu(), expected)


def greedy(model, ids=IDS, count=4, **options):
    ids = ids.to(model.device)
    return model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        **{"max_new_tokens": count, "min_new_tokens": count, "do_sample": False} | options,
    )


def weight_files(folder):
    return sorted(folder.glob("*.safetensors"))


def weight_bytes(folder):
    return sum(t.nbytes for path in weight_files(folder) for t in load_file(path).values())


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, metadata={"format": "pt"})


def bytes_per_pass(model, **inputs):
    """In the steady state. Read-ahead blurs a single pass, so several are averaged."""
    passes, inputs = 10, inputs or {"input_ids": IDS[:1, :1]}
    for _ in range(3):
        model(**inputs)
    before = model.feed.stats().bytes_read
    for _ in range(passes):
        model(**inputs)
    return (model.feed.stats().bytes_read - before) / passes
