"""For each call of `generate`, the choice between a tree of guesses, a chain and plain decoding."""

import copy
import dataclasses
import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from layerfeed.common.nested import leaves, map_leaves
from layerfeed.models import compat, traits
from layerfeed.models.compat import Decoding
from layerfeed.models.speculation import eligibility
from layerfeed.models.speculation.backoff import DraftBackoff
from layerfeed.models.speculation.caches import ChainCache, GuessCache, TreeCache
from layerfeed.models.speculation.chain import LONGEST, Chain
from layerfeed.models.speculation.chain_limit import ChainLimit
from layerfeed.models.speculation.costs import CostModel
from layerfeed.models.speculation.decoding import IgnoresTreesError, TreeDecoder
from layerfeed.models.speculation.drafters import (
    Drafter,
    LookupDrafter,
    ModelDrafter,
    vocabulary_size,
)
from layerfeed.models.speculation.grower import TreeGrower
from layerfeed.models.speculation.pass_bytes import PassBytes
from layerfeed.models.speculation.policy import DraftPolicy
from layerfeed.models.speculation.timer import PassTimer
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.scheduler import Request
from layerfeed.pipeline.traffic import PassTraffic

log = logging.getLogger("layerfeed")
# They may hold tensors that are where the prompt is.
_OWN_RULES = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_DOES_NOT_PAY = "it does not pay here, and is only tried now and then"
_NO_ROOM = "no memory is free for the recurrent states of a guess, so give the weights less"
_USUAL_LOOKUP_LENGTH = 10
_MOST_LOGITS = 1 << 26


class Speculator:
    """Holds a model's draft, and what has been learned about it in earlier calls.

    `draft` is a loaded model, or None to guess by lookup. `takes_trees` is None until it is known.
    """

    def __init__(
        self,
        draft: PreTrainedModel | None,
        pipeline: Pipeline,
        policy: DraftPolicy | None,
        *,
        traffic: PassTraffic,
        exact: bool,
    ) -> None:
        policy = policy or DraftPolicy()
        pass_bytes = PassBytes.of(traffic, pipeline.units, pipeline.allocation)
        self.costs = policy.cost_model or CostModel.guess(pass_bytes)
        self.draft = draft
        self.takes_trees: bool | None = None if policy.trees and not exact else False
        self._obeys_trees = False
        self._exact = exact
        self._pipeline = pipeline
        self._policy = policy
        self._scheduler = pipeline.scheduler
        self._timer = PassTimer(pipeline, self.costs)
        self._said: set[str] = set()
        # A bound method would make a cycle, and keep the draft until the next collection.
        self._backoff = DraftBackoff(partial(_say, self._said, _DOES_NOT_PAY) if draft else None)
        self._calibrations = {each: policy.calibration(sampling=each) for each in (False, True)}
        self._chain = Chain(self._timer, self._backoff)
        self._chained: set[Request | None] = set()
        self._caches_of_callers: weakref.WeakSet[Cache] = weakref.WeakSet()

    def decline(self, reason: str) -> None:
        """Tell the user, once for each reason, that a call goes without the draft."""
        _say(self._said, reason)

    def generate(
        self, model: PreTrainedModel, generate: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        """Call the model's own `generate`, which will come back to `sample`.

        transformers' plain loop takes a prompt on the CPU, and its assisted one does not. So the
        prompt moves before `generate` makes its rules for it, and the result moves back.
        """
        self._caches_of_callers.update(leaves(options, Cache))
        ids: Any = args[0] if args else options.get("input_ids", options.get("inputs"))
        is_elsewhere = isinstance(ids, torch.Tensor) and ids.device != model.device
        has_own_rules = len(args) > 1 or any(options.get(name) for name in _OWN_RULES)
        if not is_elsewhere or has_own_rules or self._uses_own_loop(model):
            return generate(model, *args, **options)
        args, options = _moved((args, options), model.device)
        output = generate(model, *args, **options)
        if isinstance(output, torch.Tensor):
            return output.to(ids.device)
        for name in {"sequences", "scores", "logits"} & output.keys():
            output[name] = _moved(output[name], ids.device)
        return output

    def sample(self, model: PreTrainedModel, decoding: Decoding, plain: Callable[[], Any]) -> Any:
        """Take the place of `plain`, transformers' loop for greedy decoding and sampling."""
        if decoding.config.max_length - decoding.ids.shape[1] < 2:
            return plain()
        reason = (
            self._why_not_alone(decoding)
            or self._why_no_rollback(model)
            or eligibility.why_no_draft(model, decoding)
        )
        if not reason:
            output = self._by_own_loop(model, decoding)
            if output is not None:
                return output
            reason = eligibility.why_no_chains(model, self.draft, decoding)
        if reason:
            self.decline(reason)
            return plain()
        return self._by_chains(model, decoding, plain)

    def steer(self, generator: object) -> None:
        """Take control of the candidate generator that transformers has made, if it is for us."""
        if self._exact or self._scheduler.mine() not in self._chained:
            return
        candidates = compat.Candidates.of(generator, by_lookup=self.draft is None)
        if candidates:
            self._chain.steer(candidates)

    def why_no_grower(self, model: PreTrainedModel) -> str | None:
        """The reason why `grower` cannot serve a caller that has its own keys and values, or None.

        That caller obeys any tree's mask, and rolls recurrent states back as `compat` does.
        """
        reason = self._why_no_rollback(model)
        if not reason and self.draft is not None and not traits.takes_trees(self.draft):
            reason = traits.obstacle_to_rollback(self.draft)
        return reason

    def grower(self, model: PreTrainedModel, *, sampling: bool) -> TreeGrower:
        """What guesses for one sequence: a chain, if the model or the draft can take no tree."""
        draft = self.draft
        vocabulary = vocabulary_size(model)
        needs_chains = traits.has_recurrence(model) or not self._policy.trees
        drafter: Drafter = LookupDrafter()
        if draft is not None:
            cache = TreeCache(draft) if traits.takes_trees(draft) else ChainCache(draft)
            needs_chains = needs_chains or isinstance(cache, ChainCache)
            drafter = ModelDrafter(draft, cache, self._calibrations[sampling], vocabulary)
        limit = self._chain_limit(model) if needs_chains else None
        return TreeGrower(drafter, self._timer, self._backoff, _MOST_LOGITS // vocabulary, limit)

    def _chain_limit(self, model: PreTrainedModel) -> ChainLimit:
        given, device = self._policy.spare_bytes, model.device

        def spare_bytes() -> int:
            return self._pipeline.spare_bytes(device) if given is None else given

        return ChainLimit(model, self.draft, spare_bytes, partial(self.decline, _NO_ROOM))

    def _why_not_alone(self, decoding: Decoding) -> str | None:
        request = self._scheduler.mine()
        if len(decoding.ids) > 1 or (request and request.is_micro_batch):
            return "a batch shares its passes already"
        return None

    def _models(self, model: PreTrainedModel) -> list[PreTrainedModel]:
        return [model] if self.draft is None else [model, self.draft]

    def _has_recurrence(self, model: PreTrainedModel) -> bool:
        is_decoder = not model.config.is_encoder_decoder
        return is_decoder and any(map(traits.has_recurrence, self._models(model)))

    def _why_no_rollback(self, model: PreTrainedModel) -> str | None:
        """The reason why recurrent layers, in the model or the draft, rule out guesses."""
        if not self._has_recurrence(model):
            return None
        for each in self._models(model):
            reason = None if traits.takes_trees(each) else traits.obstacle_to_rollback(each)
            if reason:
                return reason
        if self._exact:
            return "rolling back recurrent layers changes the rounding, which exact=True forbids"
        return None

    def _uses_own_loop(self, model: PreTrainedModel) -> bool:
        if self.takes_trees is None:
            self.takes_trees = all(map(traits.takes_trees, self._models(model)))
        return self.takes_trees or self._has_recurrence(model)

    def _guess_cache(self, model: PreTrainedModel, given: Cache) -> GuessCache | None:
        """The model's side of our own loop. None if transformers' loop must check the guesses."""
        if not self._uses_own_loop(model):
            return None
        if not self.takes_trees:
            return None if traits.obstacle_to_rollback(model) else ChainCache(model, given)
        # A tree needs a cache that does not slide. The caller's own cannot be replaced.
        if compat.has_plain_layers(given, may_slide=False):
            return TreeCache(model, given)
        if given in self._caches_of_callers or given.get_seq_length():
            return None
        return TreeCache(model)

    def _by_own_loop(self, model: PreTrainedModel, decoding: Decoding) -> Any:
        """The output of `generate`. It is None, with the cache unchanged, if this cannot work."""
        cache = self._guess_cache(model, decoding.cache)
        if cache is None:
            return None
        length_before = cache.length
        grower = self.grower(model, sampling=bool(decoding.config.do_sample))
        is_verified = self._obeys_trees or isinstance(cache, ChainCache)
        decoder = TreeDecoder(decoding, cache, grower, is_verified=is_verified)
        try:
            decoder.decode()
        except BaseException as error:
            cache.rewind(length_before)  # The caller's cache must not keep guesses.
            if not isinstance(error, IgnoresTreesError):
                raise
            self.takes_trees = False
            return None
        self._obeys_trees = isinstance(cache, TreeCache)

        if decoding.streamer is not None:
            decoding.streamer.end()
        if not decoding.config.return_dict_in_generate:
            return decoder.sequence
        return compat.detailed_output(
            decoder.sequence, tuple(decoder.scores), tuple(decoder.logits), cache.cache
        )

    def _by_chains(
        self, model: PreTrainedModel, decoding: Decoding, plain: Callable[[], Any]
    ) -> Any:
        config = copy.copy(decoding.config)
        config.cache_implementation = None  # The cache has been made.
        if self.draft is None:
            config.prompt_lookup_num_tokens = _USUAL_LOOKUP_LENGTH if self._exact else LONGEST
        decoding = dataclasses.replace(decoding, config=config)
        assisted = compat.assisted_loop(model, decoding, self.draft)
        if assisted is None:
            return plain()
        if not self._exact:
            compat.MAKE_GENERATOR.find_or_warn(model)
        request = self._scheduler.mine()
        self._chained.add(request)
        try:
            return assisted()
        finally:
            self._chained.discard(request)


def _moved(value: Any, device: torch.device) -> Any:
    return map_leaves(value, torch.Tensor, lambda tensor: tensor.to(device))


def _say(said: set[str], reason: str) -> None:
    if reason not in said:
        said.add(reason)
        log.warning("Decoding without the draft: %s.", reason)
