"""The inside of `generate`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    PreTrainedModel,
    StoppingCriteriaList,
)

from layerfeed.common.hooks import Hook
from layerfeed.models.compat.caches import cache_argument
from layerfeed.models.compat.lookup import Method, find_callable, hf_hook

SAMPLE = hf_hook("_sample", "Counting the tokens of greedy decoding and sampling")
BEAM_SEARCH = hf_hook("_beam_search", "Counting the tokens of beam search")
ASSISTED = hf_hook("_assisted_decoding", "Counting the tokens of assisted decoding")
AUTO_COMPILE = hf_hook(
    "_valid_auto_compile_criteria", "Keeping `generate` from compiling the model"
)
_STOPPING_AT_ONCE = "Saving the last pass of a text on Apple's GPUs"
PREFILL = hf_hook("_prefill", f"{_STOPPING_AT_ONCE}, or the passes of a prompt's chunks,")
IS_ASSISTANT = hf_hook("is_assistant", _STOPPING_AT_ONCE)
_GENERATION_RULES = "Applying the generation config's rules to a batch"
SPECIAL_TOKENS = hf_hook("_prepare_special_tokens", _GENERATION_RULES)
MAKE_PROCESSORS = hf_hook("_get_logits_processor", _GENERATION_RULES)


@dataclass(frozen=True)
class Decoding:
    """What `generate` has prepared for one of its loops. `inputs` go on to the model."""

    ids: torch.Tensor
    config: GenerationConfig
    processors: Any  # A `LogitsProcessorList`, whose annotations name obsolete tensor classes.
    stopping_criteria: StoppingCriteriaList
    streamer: Any
    inputs: dict[str, Any]

    @property
    def cache(self) -> Any:
        """The cache among the inputs. Some models have none, or a class of their own."""
        return self.inputs.get(cache_argument())

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Decoding | None":
        """Read the arguments of a loop. It is None if they are passed in an unknown way."""
        needed = {"generation_config", "logits_processor", "stopping_criteria"}
        if len(args) != 1 or not needed <= kwargs.keys():
            return None
        inputs = dict(kwargs)
        return cls(
            ids=args[0],
            config=inputs.pop("generation_config"),
            processors=inputs.pop("logits_processor"),
            stopping_criteria=inputs.pop("stopping_criteria"),
            streamer=inputs.pop("streamer", None),
            inputs=inputs,
        )


def override(base: type, hook: Hook, wrap: Callable[[Method], Method]) -> dict[str, Method]:
    """The member with which a subclass wraps a private method, or none if `base` lacks it.

    The feature that needs the method reports its absence.
    """
    method = hook.find(base)
    if method is None:
        return {}
    return {hook.name: functools.wraps(method)(wrap(method))}


def without_compiling(base: type) -> dict[str, Method]:
    """The member that keeps `generate` from compiling a subclass.

    The public `disable_compile` would be lost whenever a caller brings a config of their own.
    """
    AUTO_COMPILE.find_or_warn(base)
    return override(base, AUTO_COMPILE, lambda _: lambda *_, **__: False)


def stopping_at_once(prefill: Method) -> Method:
    """Wrap `PREFILL`, to save a model the pass after the end of a text.

    On Apple's GPUs transformers notices that end a token late. It decides so just after the
    prefill, and makes an exception for an assistant model alone, so the model poses as one.
    """

    def then_pose(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        output = prefill(model, *args, **kwargs)
        if model.device.type != "cpu":
            given = (*args, *kwargs.values())
            config = next((each for each in given if isinstance(each, GenerationConfig)), None)
            if hasattr(config, IS_ASSISTANT.name):
                setattr(config, IS_ASSISTANT.name, True)
            else:
                IS_ASSISTANT.warn()
        return output

    return then_pose


@contextlib.contextmanager
def posing_ends_with_loop(model: PreTrainedModel, config: GenerationConfig) -> Iterator[None]:
    """Put back what `stopping_at_once` changes in the config while a loop runs."""
    if model.device.type != "cpu" or config.prefill_chunk_size:
        PREFILL.find_or_warn(model)
    before = IS_ASSISTANT.find(config)
    try:
        yield
    finally:
        if hasattr(config, IS_ASSISTANT.name):
            setattr(config, IS_ASSISTANT.name, before)


def processor_maker(model: PreTrainedModel, config: GenerationConfig) -> Method | None:
    """The function with which `generate` makes logits processors. It prepares the config for that.

    It takes a config, `input_ids_seq_length` and `encoder_input_ids`. If transformers' methods have
    changed, it is None, and a notice says so.
    """
    device = model.device
    prepare = find_callable(
        SPECIAL_TOKENS, model, config, kwargs_has_attention_mask=True, device=device
    )
    arguments = {"input_ids_seq_length": 1, "encoder_input_ids": None, "device": device}
    make = find_callable(MAKE_PROCESSORS, model, generation_config=config, **arguments)
    if not (prepare and make):
        return None
    prepare()
    return make
