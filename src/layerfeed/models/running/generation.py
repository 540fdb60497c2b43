"""transformers' decoding loops, with their tokens counted and a draft used where there is one."""

from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from layerfeed.common.hooks import Hook
from layerfeed.models import compat
from layerfeed.models.chunks.prefill import with_chunks_in_one_pass
from layerfeed.models.compat import Decoding, Method
from layerfeed.models.running.callbacks import with_rules_as_callbacks
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel

# The loops that cannot use our draft, by what the caller has asked for.
_WITHOUT_DRAFT = {compat.BEAM_SEARCH: "beam search", compat.ASSISTED: "another draft"}


def decoding_methods(base: type) -> dict[str, Method]:
    """The methods of `generate` that the streaming subclass of `base` overrides."""
    if not issubclass(base, GenerationMixin):  # It generates by other means, or by an inner model.
        return {}
    methods = compat.without_compiling(base)
    methods.update(compat.override(base, compat.PREFILL, _prefill))
    methods.update(compat.override(base, compat.MAKE_GENERATOR, _steered))
    for hook in (compat.SAMPLE, *_WITHOUT_DRAFT):
        hook.find_or_warn(base)
        methods.update(compat.override(base, hook, partial(_counted, hook)))
    return methods


def _prefill(prefill: Method) -> Method:
    return compat.stopping_at_once(with_chunks_in_one_pass(prefill))


def _steered(make_generator: Method) -> Method:
    def make_and_steer(model: StreamedModel, *args: Any, **kwargs: Any) -> Any:
        generator = make_generator(model, *args, **kwargs)
        speculator = runtime_of(model).speculator
        if speculator:
            speculator.steer(generator)
        return generator

    return make_and_steer


def _counted(hook: Hook, loop: Method) -> Method:
    def decode(model: StreamedModel, *args: Any, **kwargs: Any) -> Any:
        runtime = runtime_of(model)
        speculator = runtime.speculator
        kwargs = with_rules_as_callbacks(kwargs, runtime.pipeline.scheduler)
        plain = partial(loop, model, *args, **kwargs)
        decoding = Decoding.of(args, kwargs)
        if decoding is None:
            hook.warn()
            if speculator:
                compat.DRAFT_LOOP.warn()
            return plain()

        if speculator and hook in _WITHOUT_DRAFT:
            speculator.decline(f"{_WITHOUT_DRAFT[hook]} is asked for")
            speculator = None
        with compat.posing_ends_with_loop(model, decoding.config):
            output = speculator.sample(model, decoding, plain) if speculator else plain()

        sequences = getattr(output, "sequences", output)
        if isinstance(sequences, torch.Tensor) and sequences.ndim == 2:
            new = sequences[:, decoding.ids.shape[-1] :]
            runtime.pipeline.metrics.count_tokens(_count_tokens(new, decoding.config))
        return output

    return decode


def _count_tokens(new: torch.Tensor, config: GenerationConfig) -> int:
    """The new tokens of all rows, without the padding that follows the end of a row."""
    ends = _token_list(config.eos_token_id)
    pads = _token_list(config.pad_token_id) or ends  # transformers pads with an end if it must.
    if len(new) == 1 or not pads:
        return new.numel()
    padding = (new == pads[0]).flip(1).cumprod(1).sum(1)
    if pads[0] in ends:  # Then the first of them is the row's own.
        padding = (padding - 1).clamp(min=0)
    return new.numel() - int(padding.sum())


def _token_list(tokens: int | list[int] | torch.Tensor | None) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()
