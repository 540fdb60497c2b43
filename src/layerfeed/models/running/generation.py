"""transformers' decoding loops, with their tokens counted and a draft used where there is one."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from layerfeed.models.running.feed import runtime_of
from layerfeed.models.speculation.decoding import Rules
from layerfeed.models.speculation.speculator import steer

_LOOPS = {"_sample": "", "_beam_search": "beam search", "_assisted_decoding": "another draft"}


def decoding_methods(base: Any) -> dict[str, Any]:
    """Overrides for the streaming class."""
    if not all(hasattr(base, name) for name in (*_LOOPS, "_get_candidate_generator")):
        return {}
    methods = {name: _counted(getattr(base, name), name) for name in _LOOPS}

    @functools.wraps(base._get_candidate_generator)
    def get_candidate_generator(self: Any, *args: Any, **kwargs: Any) -> Any:
        return steer(base._get_candidate_generator(self, *args, **kwargs))

    methods["_get_candidate_generator"] = get_candidate_generator
    if hasattr(base, "_prefill"):
        methods["_prefill"] = _stopping_at_once(base._prefill)
    return methods


def _stopping_at_once(prefill: Callable[..., Any]) -> Callable[..., Any]:
    """On Apple's GPUs transformers notices the end of a text a token late, which costs a pass.

    It decides that just after the prefill, and makes an exception for an assistant model alone.
    """

    @functools.wraps(prefill)
    def then_pose(self: Any, input_ids: Any, generation_config: Any, *args: Any, **kw: Any) -> Any:
        output = prefill(self, input_ids, generation_config, *args, **kw)
        if self.device.type != "cpu":
            generation_config.is_assistant = True  # `_counted` puts it back.
        return output

    return then_pose


def _counted(loop: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(loop)
    def decode(self: Any, ids: torch.Tensor, *args: Any, **inputs: Any) -> Any:
        plain = functools.partial(loop, self, ids, *args, **inputs)
        runtime = runtime_of(self)
        speculation = runtime.speculation
        if args or "generation_config" not in inputs:
            return plain()
        config = inputs.pop("generation_config")
        is_assistant = config.is_assistant
        try:
            if speculation and name == "_sample":
                process, stop = inputs.pop("logits_processor"), inputs.pop("stopping_criteria")
                rules = Rules(process, stop, config, inputs.pop("streamer", None))
                output = speculation.sample(self, plain, ids, rules, inputs)
            else:
                if speculation:
                    speculation.decline(f"{_LOOPS[name]} is asked for")
                output = plain()
        finally:
            config.is_assistant = is_assistant
        sequences = getattr(output, "sequences", output)
        if isinstance(sequences, torch.Tensor) and sequences.ndim == 2:
            runtime.pipeline.metrics.count_tokens(
                _count_tokens(sequences[:, ids.shape[-1] :], config)
            )
        return output

    return decode


def _count_tokens(new: torch.Tensor, config: Any) -> int:
    """Without the padding that follows the end of a row."""
    pad = getattr(config, "_pad_token_tensor", None)
    if len(new) == 1 or pad is None:
        return new.numel()
    padding = (new == pad).flip(1).cumprod(1).sum(1)
    ends = getattr(config, "_eos_token_tensor", None)
    pads_with_an_end = ends is not None and bool((ends == pad).any())
    return new.numel() - int((padding - int(pads_with_an_end)).clamp(min=0).sum())
