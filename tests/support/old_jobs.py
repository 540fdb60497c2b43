"""The jobs that commit ae5d6c3 left half finished in `tests/fixtures/batch-v1-chats`.

Their ids hash these files, so nothing here may change or depend on a random number.
"""

import json
import math

import torch
from safetensors.torch import save_file

from tests.support.chats import EACH_PART, parts, template, user, with_tool_call
from tests.support.checkpoints import edit_json, write_tokenizer

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
PLAIN = [user("Hello")]
# Each has its model's template, its adapter's files if it has one, and its second prompt.
JOBS = {
    "plain": (template(), None, [user(parts("One", "Two"))]),
    "arguments-as-object": (template(), None, with_tool_call({"city": "Oslo"})),
    "adapter-with-the-same-tokenizer": (template(), template(), PLAIN),
    "texts-with-an-adapters-template": (template(), "{{ messages[0].content }}", "Once"),
    "template-of-parts": (template(EACH_PART), None, PLAIN),
    "arguments-as-json": (template(), None, with_tool_call('{"city": "Oslo"}')),
    "adapters-template": (template(), "{{ messages[0].content }}", PLAIN),
    "processors-template": (None, None, PLAIN),
}


def write_job(folder, name):
    """Write a job's model and input, and return the arguments of its command."""
    own_template, adapters_template, prompt = JOBS[name]
    model = _write_model(folder / "model", own_template)
    arguments = ["batch", model, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    if adapters_template:
        arguments += ["--adapter", _write_adapter(folder / "adapter", adapters_template)]
    rows = [_request(str(number), each) for number, each in enumerate(["Hi", prompt, prompt])]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [*map(str, arguments), "--device", "cpu", "--max-active", "1"]


def _request(name, prompt):
    if isinstance(prompt, str):
        url, body = "/v1/completions", {"prompt": prompt}
    else:
        url, body = "/v1/chat/completions", {"messages": prompt}
    return {"custom_id": name, "url": url, "body": body | {"model": "tiny", "max_tokens": 2}}


def _values(*shape):
    return (torch.arange(math.prod(shape)) ** 2 % 1021 - 510).view(shape) / 512


def _write_model(folder, chat_template):
    folder.mkdir()
    layer = "model.layers.0"
    matrices = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    tensors = {f"{layer}.{name}_proj.weight": _values(16, 16) for name in matrices}
    tensors |= {f"{name}.weight": torch.ones(16) for name in norms}
    tensors["model.embed_tokens.weight"] = _values(320, 16)
    save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template)
    else:
        (folder / "chat_template.jinja").unlink()
        (folder / "chat_template.json").write_text("{}")
        edit_json(folder / "chat_template.json", chat_template=template())
    return folder


def _write_adapter(folder, chat_template):
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(chat_template)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    tensors = {f"{module}.lora_A.weight": _values(2, 16), f"{module}.lora_B.weight": _values(16, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
