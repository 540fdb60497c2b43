"""transformers' assisted decoding, with the length of each draft chosen from measured costs."""

import contextlib
import time
from typing import Any

from layerfeed.models.speculation.costs import PassCosts
from layerfeed.models.speculation.decoding import DraftBackoff

LONGEST = 24


class Chain:
    """For models that cannot check a tree. It learns the odds that one more token is accepted."""

    def __init__(self, costs: PassCosts, pace: DraftBackoff) -> None:
        self._costs, self._pace = costs, pace
        self._accepted, self._offered = 3.0, 4.0

    def steer(self, generator: Any) -> None:
        draft, update = generator.get_candidates, generator.update_candidate_strategy
        field = (
            "num_output_tokens"
            if hasattr(generator, "num_output_tokens")
            else "num_assistant_tokens"
        )
        setattr(generator, field, LONGEST)  # Caches keep this many past states.
        for name in ("generation_config", "assistant_generation_config"):
            if config := getattr(generator, name, None):  # It ends a draft early, for a cheap pass.
                config.assistant_confidence_threshold = 0
        timing, offered = contextlib.ExitStack(), 0

        def get_candidates(ids: Any, **options: Any) -> Any:
            nonlocal offered
            setattr(generator, field, self._best_length())
            began, candidates = time.perf_counter(), draft(ids, **options)
            if offered := candidates[0].shape[1] - ids.shape[1]:
                self._pace.time_step((time.perf_counter() - began) / offered)
            timing.enter_context(self._costs.timing(offered + 1))
            return candidates

        def update_candidate_strategy(ids: Any, scores: Any, matches: Any) -> None:
            timing.close()
            self._accepted = 0.95 * self._accepted + int(matches) + 0.01
            self._offered = 0.95 * self._offered + min(int(matches) + 1, offered) + 0.02
            update(ids, scores, matches)

        generator.get_candidates = get_candidates
        generator.update_candidate_strategy = update_candidate_strategy

    def _best_length(self) -> int:
        odds = self._accepted / self._offered

        def rate(length: int) -> float:
            tokens = sum(odds**step for step in range(length + 1))
            return tokens / (length * self._pace.step_seconds + self._costs.seconds(length + 1))

        best = max(range(min(LONGEST + 1, self._costs.most_tokens)), key=rate)
        if not best and self._pace.on_rest:
            self._pace.on_rest()
        return best
