"""The arguments of transformers, PEFT and AirLLM that have no counterpart here."""

import warnings
from typing import Any

from layerfeed.common.errors import OptionError

# These cannot change a result.
_NO_EFFECT = (
    *("low_cpu_mem_usage", "weights_only", "disable_mmap", "resume_download", "tqdm_class"),
    *("offload_folder", "offload_state_dict", "offload_buffers", "adapter_name"),
    *("mirror", "from_tf", "from_flax", "_fast_init", "_from_auto", "_from_pipeline"),
    "_commit_hash",
    "ignore_mismatched_sizes",  # A weight of the wrong shape is an error all the same.
)
# A user may count on these, so each has the reason why it is ignored.
_NEEDLESS = {
    "layer_shards_saving_path": "no copy is made without compression=",
    "max_seq_len": "sequences have no limit",
    "delete_original": "nothing is ever deleted",
    "force_download": "nothing is downloaded",
}
_ONE_DEVICE = "One device computes, so remove it"
_OWN_KERNELS = "Remove it, since kernels from the Hub cannot take streamed weights"
# These work at their default alone. Each has what to do instead.
_DEFAULT_ONLY = {
    "gguf_file": "Run that file with llama.cpp, or give the model's safetensors checkpoint",
    "proxies": "Set HTTPS_PROXY and HTTP_PROXY in the environment instead",
    "state_dict": "Weights are read from the source, so save these with `save_pretrained` first",
    "output_loading_info": "Remove it: a missing weight is an error, and an unused one is logged",
    "code_revision": "Remove it, and pass revision=, which the code and the weights both follow",
    "is_trainable": "Open the base, and give it to peft.PeftModel.from_pretrained with this option",
    "use_flash_attention_2": 'Pass attn_implementation="flash_attention_2" instead',
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _ONE_DEVICE),
    **dict.fromkeys(("use_kernels", "kernel_config", "kernels_mode"), _OWN_KERNELS),
    **dict.fromkeys(("allow_all_kernels", "fusion_config"), _OWN_KERNELS),
}


def drop_needless(options: dict[str, Any]) -> None:
    """Remove the arguments that streaming has no use for, and refuse those that it cannot obey."""
    for name in _NO_EFFECT:
        options.pop(name, None)
    if options.get("tp_size") == 1:
        del options["tp_size"]
    for name, cure in _DEFAULT_ONLY.items():
        if options.pop(name, None):
            raise OptionError(f"{name}= is not supported when streaming. {cure}.")
    given = {name: options.pop(name, None) for name in _NEEDLESS}
    reasons = [f"{name} ({_NEEDLESS[name]})" for name, value in given.items() if value]
    if reasons:
        warnings.warn(f"layerfeed does not need, and ignores, {', '.join(reasons)}.", stacklevel=4)
