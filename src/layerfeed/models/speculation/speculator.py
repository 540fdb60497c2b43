"""Speculative decoding: several tokens for each pass, and the same text."""

import contextvars
import copy
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from layerfeed.common.nested import map_leaves
from layerfeed.models import compat
from layerfeed.models.speculation import eligibility
from layerfeed.models.speculation.chain import LONGEST, Chain
from layerfeed.models.speculation.costs import PassCosts
from layerfeed.models.speculation.decoding import (
    DraftBackoff,
    IgnoresTreesError,
    Rules,
    TreeDecoder,
)
from layerfeed.models.speculation.drafters import Calibration, Drafter, LookupDrafter, ModelDrafter
from layerfeed.models.speculation.tree import TreeCache
from layerfeed.pipeline.pipeline import Pipeline

log = logging.getLogger("layerfeed")
# They may hold tensors that are where the prompt is.
_OWN_RULES = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_chain: contextvars.ContextVar[Chain | None] = contextvars.ContextVar("chain", default=None)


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
        self._scheduler = pipeline.scheduler
        self._costs = PassCosts(pipeline, is_remote=is_remote)
        self._said: set[str] = set()
        rests = partial(_say, self._said, "it does not pay here, and is only tried now and then")
        self._pace = DraftBackoff(rests if draft else None)
        self._calibrations = {
            sampling: Calibration(sampling=sampling) for sampling in (False, True)
        }
        self._chain = Chain(self._costs, self._pace)
        self._takes_trees: bool | None = None

    def decline(self, reason: str) -> None:
        _say(self._said, reason)

    def generate(
        self, model: Any, generate: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        """transformers' plain loop takes a prompt on the CPU, and its assisted one does not.

        So the prompt moves before `generate` makes its rules for it, and the result moves back.
        """
        ids: Any = args[0] if args else options.get("input_ids", options.get("inputs"))
        is_elsewhere = isinstance(ids, torch.Tensor) and ids.device != model.device
        has_own_rules = len(args) > 1 or any(options.get(name) for name in _OWN_RULES)
        if not is_elsewhere or has_own_rules or self._can_use_trees(model):
            return generate(model, *args, **options)
        args, options = _moved((args, options), model.device)
        output = generate(model, *args, **options)
        if isinstance(output, torch.Tensor):
            return output.to(ids.device)
        for name in {"sequences", "scores", "logits"} & output.keys():
            output[name] = _moved(output[name], ids.device)
        return output

    def sample(
        self, model: Any, plain: Callable[[], Any], ids: torch.Tensor, rules: Rules, inputs: Any
    ) -> Any:
        """In the place of transformers' loop for greedy decoding and sampling, which is `plain`."""
        if rules.config.max_length - ids.shape[1] < 2:
            return plain()
        request = self._scheduler.mine()
        is_batch = len(ids) > 1 or (request and request.is_micro_batch)
        reason = "a batch shares its passes already" if is_batch else None
        if not (reason := reason or eligibility.to_any_draft(model, ids, rules.config, inputs)):
            if context := self._context_for_trees(model, inputs[compat.cache_argument()]):
                held = context.cache.get_seq_length()
                try:
                    return self._by_trees(model, context, ids, rules)
                except BaseException as error:
                    context.rewind(held)  # The caller's cache must not keep a tree.
                    if not isinstance(error, IgnoresTreesError):
                        raise
                    self._takes_trees = False
            reason = eligibility.to_chains(
                model, self._draft, ids, rules, inputs[compat.cache_argument()]
            )
        if reason:
            self.decline(reason)
            return plain()
        return self._by_chains(model, ids, rules, inputs)

    def _can_use_trees(self, model: Any) -> bool:
        if self._takes_trees is None:
            models = filter(None, (model, self._draft))
            self._takes_trees = not self._exact and all(map(eligibility.takes_trees, models))
        return self._takes_trees

    def _context_for_trees(self, model: Any, cache: Any) -> TreeCache | None:
        if not self._can_use_trees(model):
            return None
        if not (getattr(cache, "_is_user_defined", False) or cache.get_seq_length()):
            return TreeCache(model)
        slides = any(type(layer) is not DynamicLayer for layer in cache.layers)
        return None if slides else TreeCache(model, cache)

    def _by_trees(self, model: Any, context: TreeCache, ids: torch.Tensor, rules: Rules) -> Any:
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
        outputs: dict[str, Any] = {compat.cache_argument(): context.cache}
        outputs |= {
            "scores": tuple(decoder.scores) or None,
            "logits": tuple(decoder.logits) or None,
        }
        return GenerateDecoderOnlyOutput(sequences=sequences, **outputs)

    def _by_chains(self, model: Any, ids: torch.Tensor, rules: Rules, inputs: Any) -> Any:
        config = copy.copy(rules.config)
        config.cache_implementation = None  # The cache has been made.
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


def _moved(value: Any, device: torch.device) -> Any:
    return map_leaves(value, torch.Tensor, lambda tensor: tensor.to(device))


def _say(said: set[str], reason: str) -> None:
    if reason not in said:
        said.add(reason)
        log.warning("Decoding without the draft: %s.", reason)
