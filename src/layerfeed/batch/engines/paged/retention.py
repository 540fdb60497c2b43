"""What an engine that serves keeps of ended rows, for the later turns of their conversations."""

import logging
from dataclasses import dataclass
from typing import Self

from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Row, shared_length
from layerfeed.batch.tokens.markers import TOKENS_OF_A_MARKER
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size

log = logging.getLogger("layerfeed")
_USUAL_SLOTS = 1 << 15
_MOST_STATES = 256  # A new row is compared with each.
_BYTES_IN_THE_TABLE = 256  # For each slot. They matter for a small model.


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The most `slots` that no row holds, and the most recurrent `states`.

    For those, `opening` is the token that opens the model's reasoning, and `tail` is how many
    tokens at the end of a chat's prompt the next turn does not repeat.
    """

    slots: int
    states: int
    opening: int | None = None
    tail: int = 0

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

        slots = min(for_slots, budget.cache) // per_slot
        states = for_states // per_state
        if not states:
            return cls(slots=slots, states=0)
        return cls(slots=slots, states=states, opening=_opening(encoder), tail=_tail(encoder))

    def checkpoint_of(self, row: Row) -> int:
        """How many of a prompt's tokens the next turn is sure to repeat. 0 if it is no chat.

        A template may write the reply anew, and most drop its reasoning with the token that opens
        it. A recurrent state cannot go back, so it is kept at this point.
        """
        if not (row.is_chat and self.states):
            return 0
        first = max(0, len(row.ids) - TOKENS_OF_A_MARKER)
        openings = [n for n in range(first, len(row.ids)) if row.ids[n] == self.opening]
        return min([*openings[-1:], len(row.ids) - self.tail])


def _opening(encoder: PromptEncoder) -> int | None:
    if not encoder.markers:
        return None
    ids = encoder.model.tokenizer.encode(encoder.markers.opening, add_special_tokens=False)
    return int(ids[0])


def _tail(encoder: PromptEncoder) -> int:
    if not encoder.model.tokenizer.chat_template:
        return 0
    chat = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    try:
        first, second = encoder.encode(chat[:1]).ids, encoder.encode(chat).ids
    except OptionError:  # The template wants more, such as a system message.
        return 0
    return min(len(first) - shared_length(first, second), TOKENS_OF_A_MARKER)
