"""Recognising what a folder holds, where it lacks transformers' config or weights."""

import re

from layerfeed.checkpoint.file_names import ADAPTER_CONFIG, JOB_RECORD

UNFINISHED_JOB = "Its fine-tuning is not finished. Run the same `layerfeed finetune` to go on."
_OWN_WEIGHTS = re.compile(
    r"(?:pytorch_)?model(?:\.(?P<variant>[\w-]+))?\.(?:safetensors|bin)"
    r"|(?:pytorch_)?model\.(?:safetensors|bin)\.index(?:\.(?P<sharded>[\w-]+))?\.json"
)
_SHARD = re.compile(r"-\d+-of-\d+\.(safetensors|bin)$")
_FOR_TRANSFORMERS = "Give the model's checkpoint for transformers, which has a config.json"
# The first that matches a file's name tells the format.
_OTHER_FORMATS = {
    r"consolidated(-\d+-of-\d+)?\.safetensors": (
        "It is in Mistral's own format. Give the model's checkpoint for transformers, with "
        "config.json and model*.safetensors. Mistral often has both in one repository."
    ),
    r"consolidated\.\d+\.pth": (
        f"It is in Meta's original format. {_FOR_TRANSFORMERS}. On the Hub, that is the top folder "
        'of the repository, or the one whose name ends in "-hf".'
    ),
    r"(?i).*\.gguf|blobs/sha256[-:].*": (
        "It holds GGUF files, which cannot be streamed. Run them with llama.cpp or Ollama, or give "
        "the model's safetensors checkpoint."
    ),
    r"(global_step\d+/)?.*_model_states\.pt": (
        "It is a DeepSpeed training checkpoint. Gather it with the zero_to_fp32.py that lies in "
        "it, and put config.json beside the result."
    ),
    r".*\.distcp": (
        "It is a distributed training checkpoint. Gather it with `accelerate merge-weights`, and "
        "put config.json beside the result."
    ),
    r"lit_model\.pth": f"It is in LitGPT's format. {_FOR_TRANSFORMERS}.",
    r".*\.nemo": f"It is in NVIDIA NeMo's format. {_FOR_TRANSFORMERS}.",
    r".*\.onnx|openvino_model\.xml|.*\.engine": (
        "It was exported for ONNX Runtime, OpenVINO or TensorRT. Give the checkpoint that it was "
        "exported from."
    ),
    r"tf_model.*\.h5|flax_model.*\.msgpack": (
        "It has only TensorFlow or Flax weights. Load them with transformers 4 and from_tf=True or "
        "from_flax=True, and give the folder that `save_pretrained` then writes."
    ),
}


def explain_layout(names: list[str]) -> str:
    """What to do about a folder with these files, in which the config or the weights are absent."""
    if JOB_RECORD in names:
        return UNFINISHED_JOB
    own = _explain_own_weights(names)
    if own:
        return own
    if "model_index.json" in names:
        return "It is a diffusers pipeline. Only its text encoder opens: subfolder='text_encoder'."
    folder = latest_folder_with("config.json", names)
    if "config.json" not in names:
        folder = folder or latest_folder_with(ADAPTER_CONFIG, names)
        if folder:
            return f"Try subfolder={folder!r}."
    for pattern, explanation in _OTHER_FORMATS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return explanation
    if folder:
        return f"Try subfolder={folder!r}."
    return _explain_loose_weights(names) or "Give the folder that `save_pretrained` wrote."


def latest_folder_with(file_name: str, names: list[str]) -> str | None:
    """A folder that has this file. Of a trainer's numbered checkpoints, it is the last."""
    folders = sorted(name.rpartition("/")[0] for name in names if name.endswith(f"/{file_name}"))

    def step(folder: str) -> int:
        match = re.search(r"checkpoint-(\d+)$", folder)
        return int(match[1]) if match else -1

    return max(folders, key=step, default=None)


def _explain_own_weights(names: list[str]) -> str | None:
    """The cure if there are weights under transformers' names, which were not asked for."""
    found = [match for name in sorted(names) if (match := _OWN_WEIGHTS.fullmatch(name))]
    if not found:
        return None
    if "config.json" not in names:
        return "Put the model's config.json beside the weights, or pass config=."
    variants = {match["variant"] or match["sharded"] for match in found}
    if None in variants:
        return f"It has {found[0][0]}. Drop variant= and use_safetensors=."
    return f"Pass variant={min(variants)!r}, without use_safetensors=."


def _explain_loose_weights(names: list[str]) -> str | None:
    files = [name for name in names if "/" not in name]
    if any(_SHARD.search(name) for name in files):
        return "Restore the index file and the config.json that belong to the shards."
    weights = [name for name in files if name.endswith(".safetensors")]
    if len(weights) == 1 and "config.json" in files:
        return f'To use {weights[0]}, add "transformers_weights": "{weights[0]}" to config.json.'
    return None
