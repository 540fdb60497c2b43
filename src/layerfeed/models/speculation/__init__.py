"""Speculative decoding: several tokens for each pass, and the same text."""

import contextlib
import contextvars
import copy
import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from layerfeed.models.speculation.chain import LONGEST, Chain
from layerfeed.models.speculation.costs import PassCosts
from layerfeed.models.speculation.decoding import IgnoresTreesError, Pace, Rules, TreeDecoder
from layerfeed.models.speculation.drafters import Calibration, Drafter, LookupDrafter, ModelDrafter
from layerfeed.models.speculation.tree import Context, takes_trees
from layerfeed.pipeline.pipeline import Pipeline

log = logging.getLogger("layerfeed")
_CACHES = ("cache", "past_key_values")
_USUAL = {*_CACHES, "use_cache", "logits_to_keep", "attention_mask", "position_ids", "synced_gpus"}
_in_a_batch = contextvars.ContextVar("in_a_batch", default=False)
_chain: contextvars.ContextVar[Chain | None] = contextvars.ContextVar("chain", default=None)


@contextlib.contextmanager
def in_a_batch() -> Iterator[None]:
    token = _in_a_batch.set(True)
    try:
        yield
    finally:
        _in_a_batch.reset(token)


def steer(generator: Any) -> Any:
    """Takes the candidate generator that transformers has made."""
    if chain := _chain.get():
        _chain.set(None)  # The draft may make one of its own.
        chain.steer(generator)
    return generator


class Speculation:
    """`draft` is a loaded model, or None to draft by lookup."""

    def __init__(self, draft: Any, pipeline: Pipeline, *, is_remote: bool, exact: bool) -> None:
        self._draft, self._exact = draft, exact
        self._costs = PassCosts(pipeline, is_remote=is_remote)
        self._said: set[str] = set()
        rests = partial(_say, self._said, "it does not pay here, and is only tried now and then")
        self._pace = Pace(rests if draft else None)
        self._calibrations = {
            sampling: Calibration(sampling=sampling) for sampling in (False, True)
        }
        self._chain = Chain(self._costs)
        self._takes_trees: bool | None = None

    def decline(self, reason: str) -> None:
        _say(self._said, reason)

    def sample(
        self, model: Any, plain: Callable[[], Any], ids: torch.Tensor, rules: Rules, inputs: Any
    ) -> Any:
        """In the place of transformers' loop for greedy decoding and sampling, which is `plain`."""
        cache: Any = next((inputs[name] for name in _CACHES if name in inputs), None)
        if rules.config.max_length - ids.shape[1] < 2:
            return plain()
        if reason := _obstacle(model, ids, rules.config, inputs, cache):
            self.decline(reason)
            return plain()
        if self._takes_trees is None:
            self._takes_trees = not self._exact and all(
                map(takes_trees, filter(None, (model, self._draft)))
            )
        is_own = not getattr(cache, "_is_user_defined", False) and not cache.get_seq_length()
        if self._takes_trees and (
            is_own or all(type(each) is DynamicLayer for each in cache.layers)
        ):
            context, held = Context(model, None if is_own else cache), cache.get_seq_length()
            try:
                return self._by_trees(model, context, ids, rules)
            except IgnoresTreesError:
                self._takes_trees = False
                context.rewind(held)
        if reason := self._obstacle_to_chains(model, cache):
            self.decline(reason)
            return plain()
        return self._by_chains(model, ids, rules, inputs)

    def _by_trees(self, model: Any, context: Context, ids: torch.Tensor, rules: Rules) -> Any:
        drafter: Drafter = LookupDrafter()
        if self._draft:
            calibration = self._calibrations[bool(rules.config.do_sample)]
            drafter = ModelDrafter(
                self._draft, calibration, len(model.get_input_embeddings().weight)
            )
        decoder = TreeDecoder(context, drafter, self._costs, self._pace)
        sequences: Any = decoder.decode(ids, rules)
        if rules.streamer is not None:
            rules.streamer.end()
        if not rules.config.return_dict_in_generate:
            return sequences
        (name,) = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)} & {
            *_CACHES
        }
        outputs: dict[str, Any] = {name: context.cache}
        outputs |= {
            "scores": tuple(decoder.scores) or None,
            "logits": tuple(decoder.logits) or None,
        }
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)

    def _obstacle_to_chains(self, model: Any, cache: Any) -> str | None:
        for each in filter(None, (model, self._draft)):
            modes = getattr(each, "_supported_generation_modes", None)
            if getattr(each, "_is_stateful", False) or modes or not _can_go_back(each):
                return f"{type(each).__name__} cannot take back a token"
        sizes = {each.config.get_text_config().vocab_size for each in (model, self._draft or model)}
        return "its vocabulary has another size" if len(sizes) > 1 else None

    def _by_chains(self, model: Any, ids: torch.Tensor, rules: Rules, inputs: Any) -> Any:
        config = copy.copy(rules.config)
        if self._draft is None:
            config.prompt_lookup_num_tokens = 10 if self._exact else LONGEST
        token = _chain.set(None if self._exact else self._chain)
        try:
            return inspect.unwrap(type(model)._assisted_decoding)(  # Its tokens are counted once.
                model,
                ids,
                logits_processor=rules.process,
                stopping_criteria=rules.should_stop,
                generation_config=config,
                streamer=rules.streamer,
                inputs_tensor=ids,
                assistant_model=self._draft,
                **inputs,
            )
        finally:
            _chain.reset(token)


def _can_go_back(model: Any) -> bool:
    if any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules()):
        return False
    return bool(getattr(DynamicCache(config=model.config), "is_croppable", True))


def _obstacle(model: Any, ids: torch.Tensor, config: Any, inputs: Any, cache: Any) -> str | None:
    if len(ids) > 1 or _in_a_batch.get():
        return "a batch shares its passes already"
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if not inputs.get("use_cache") or type(cache) is not DynamicCache or cache.offloading:
        return "it needs the usual cache"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    for name, value in inputs.items():
        is_blank = value is None or (name.endswith("token_type_ids") and not value.any())
        if name not in _USUAL and not is_blank:
            return f"the input has {name}"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    in_order = torch.arange(ids.shape[1], device=ids.device)
    is_plain = mask is None or (mask.shape == ids.shape and mask.all())
    if positions is not None:
        is_plain = (
            is_plain and positions.shape[-1] == len(in_order) and (positions == in_order).all()
        )
    if not is_plain or cache.get_seq_length() >= ids.shape[1]:
        return "the prompt is padded, or has positions of its own"
    return None


def _say(said: set[str], reason: str) -> None:
    if reason not in said:
        said.add(reason)
        log.warning("Decoding without the draft: %s.", reason)
