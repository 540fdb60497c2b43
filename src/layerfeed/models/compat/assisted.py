"""Drafts, and transformers' assisted decoding."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from layerfeed.common.hooks import Hook
from layerfeed.models.compat.caches import CROPPABLE, knows_cache_argument
from layerfeed.models.compat.generation import ASSISTED, SAMPLE, Decoding
from layerfeed.models.compat.lookup import hf_hook, is_native

_DRAFTS = "Decoding with a draft"
DRAFT_LOOP = hf_hook(SAMPLE.name, _DRAFTS)
CHAIN_LOOP = hf_hook(ASSISTED.name, CROPPABLE.feature)
_STEERING = "Choosing the length of each chain of guesses"
MAKE_GENERATOR = hf_hook("_get_candidate_generator", _STEERING)
GET_CANDIDATES = hf_hook("get_candidates", _STEERING)
UPDATE_STRATEGY = hf_hook("update_candidate_strategy", _STEERING)
LOOKUP_LENGTH = hf_hook("num_output_tokens", _STEERING)
DRAFT_LENGTH = hf_hook("num_assistant_tokens", _STEERING)
DRAFT_THRESHOLDS = tuple(
    hf_hook(f"{config}.assistant_confidence_threshold", _STEERING)
    for config in ("generation_config", "assistant_generation_config")
)
# The processors that a rejected guess would disturb, by a part of their classes' names.
STATEFUL_PROCESSORS = {
    part: hf_hook(name, "Checking a chain of guesses with logits processors")
    for part, name in {
        "ClassifierFreeGuidance": "UnbatchedClassifierFreeGuidanceLogitsProcessor",
        "SynthID": "SynthIDTextWatermarkLogitsProcessor",
        "PrefixConstrained": "PrefixConstrainedLogitsProcessor",
    }.items()
}


def can_use_drafts() -> bool:
    """Whether a draft has a loop to replace, and a cache to work on."""
    has_loop = DRAFT_LOOP.find_or_warn(transformers.GenerationMixin) is not None
    return has_loop and knows_cache_argument()


def refuses_assistants(model: PreTrainedModel) -> bool:
    """Whether its class tells `generate` not to check guesses. Only such classes have the names."""
    is_stateful = getattr(model, "_is_stateful", False)  # 5.17 has it, and 5.27 asks the cache.
    return bool(is_stateful or getattr(model, "_supported_generation_modes", None))


def may_keep_state(processor: object) -> bool:
    """Whether a logits processor could be changed by seeing a token that is then taken back."""
    kind = type(processor)
    if not is_native(kind):
        return True
    for part, hook in STATEFUL_PROCESSORS.items():
        if part in kind.__name__ or hook.find_or_warn(transformers) is None:
            return True
    return False


def assisted_loop(
    model: PreTrainedModel, decoding: Decoding, draft: PreTrainedModel | None
) -> Callable[[], Any] | None:
    """transformers' assisted decoding, ready to run. It passes by the override that counts tokens.

    It is None, with a notice, if that loop is gone or takes other arguments.
    """
    loop = CHAIN_LOOP.find_or_warn(type(model))
    if loop is None:
        return None
    arguments = {
        "logits_processor": decoding.processors,
        "stopping_criteria": decoding.stopping_criteria,
        "generation_config": decoding.config,
        "streamer": decoding.streamer,
        "inputs_tensor": decoding.ids,
        "assistant_model": draft,
    }
    # The loop would take any other name for an input of the model.
    if not arguments.keys() <= inspect.signature(loop).parameters.keys():
        CHAIN_LOOP.warn()
        return None
    return functools.partial(
        inspect.unwrap(loop), model, decoding.ids, **arguments, **decoding.inputs
    )


class Candidates:
    """The controls of the object that makes the guesses in transformers' assisted decoding."""

    def __init__(self, generator: Any, length: Hook) -> None:
        self._generator = generator
        self._length = length

    @classmethod
    def of(cls, generator: object, *, by_lookup: bool) -> "Candidates | None":
        """Take control of a generator. It is None, with a notice, if a control is missing."""
        length = LOOKUP_LENGTH if by_lookup else DRAFT_LENGTH
        thresholds = () if by_lookup else DRAFT_THRESHOLDS
        for hook in (length, GET_CANDIDATES, UPDATE_STRATEGY, *thresholds):
            if hook.find_or_warn(generator) is None:
                return None
        for hook in thresholds:  # Or it would end a chain early, to make a pass cheaper.
            config, field = hook.name.split(".")
            setattr(getattr(generator, config), field, 0)
        return cls(generator, length)

    def set_length(self, length: int) -> None:
        setattr(self._generator, self._length.name, length)

    def watch(
        self,
        before_guessing: Callable[[], None],
        after_guessing: Callable[[int], None],
        after_checking: Callable[[int], None],
    ) -> None:
        """Call these in each round, with the number of tokens that were guessed, then accepted."""
        guess = GET_CANDIDATES.require(self._generator)
        update = UPDATE_STRATEGY.require(self._generator)

        def get_candidates(ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            before_guessing()
            candidates = guess(ids, *args, **kwargs)
            after_guessing(candidates[0].shape[1] - ids.shape[1])
            return candidates

        def update_strategy(ids: torch.Tensor, scores: torch.Tensor, matches: int) -> None:
            after_checking(int(matches))
            update(ids, scores, matches)

        setattr(self._generator, GET_CANDIDATES.name, get_candidates)
        setattr(self._generator, UPDATE_STRATEGY.name, update_strategy)
