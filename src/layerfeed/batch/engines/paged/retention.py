"""What an engine that serves keeps of ended rows, for the later turns of their conversations."""

import logging
from dataclasses import dataclass
from typing import Self

from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.markers import TOKENS_OF_A_MARKER
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.common.sizes import format_size
from layerfeed.models import traits

log = logging.getLogger("layerfeed")
_USUAL_SLOTS = 1 << 15
_MOST_STATES = 256  # A new row is compared with each.
_BYTES_IN_THE_TABLE = 256  # For each slot. They matter for a small model.


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The most `slots` that no row holds, and the most recurrent `states`.

    `opening` is the token that opens the model's reasoning, if that matters.
    """

    slots: int
    states: int
    opening: int | None = None

    @classmethod
    def of(cls, memory: MemoryEstimate, size: int | None, encoder: PromptEncoder) -> Self:
        """Within `size` bytes. Without it, a usual amount or what fits."""
        budget = Budget.of(memory)
        per_slot = budget.slot + _BYTES_IN_THE_TABLE
        per_state = max(1, memory.footprint.per_state)
        # Running rows need the other half.
        for_states = min(budget.states // 2, _MOST_STATES * per_state)
        if size is None:
            for_slots = _USUAL_SLOTS * per_slot
        else:
            for_states = min(for_states, size // 2)
            for_slots = size - for_states
            if for_slots > budget.cache:
                log.warning(
                    "The prefix cache gets %s, since no more is free. A smaller budget for the "
                    "weights would leave it more.",
                    format_size(budget.cache + for_states),
                )

        if memory.footprint.per_state > for_states and size != 0:
            log.warning(
                "Each turn computes its whole conversation again, because the prefix cache has no "
                "room for a recurrent state of %s. Give it more, or the weights less.",
                format_size(per_state),
            )

        opening = None
        if traits.has_recurrence(memory.model) and encoder.markers:
            opening = memory.model.tokenizer.encode(
                encoder.markers.opening, add_special_tokens=False
            )[0]
        slots = min(for_slots, budget.cache) // per_slot
        return cls(slots=slots, states=for_states // per_state, opening=opening)

    def checkpoint_of(self, row: Row) -> int:
        """How many of a prompt's tokens the next turn is sure to repeat. 0 if it is no chat.

        A template may write the reply anew, and most drop its reasoning with the token that opens
        it. A recurrent state cannot go back, so it is kept at this point.
        """
        if not (row.is_chat and self.states):
            return 0
        first = max(0, len(row.ids) - TOKENS_OF_A_MARKER)
        openings = [n for n in range(first, len(row.ids)) if row.ids[n] == self.opening]
        return openings[-1] if openings else len(row.ids)
