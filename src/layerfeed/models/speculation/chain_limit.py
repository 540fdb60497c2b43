"""How long a chain of guesses may be, since recurrent layers record a state for each one."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from transformers import PreTrainedModel

from layerfeed.models import compat, traits
from layerfeed.models.dimensions import Dimensions

_SHARE_OF_SPARE = 1 / 4  # The activations and the cache of keys and values need the rest.
_FLOAT32 = 4


class RecordSize(NamedTuple):
    """The bytes that a model records in a call that can be rolled back."""

    per_guess: int = 0  # Its recurrent states.
    per_token: int = 0  # The inputs of its convolutions, which it keeps for a prompt too.

    @classmethod
    def of(cls, model: PreTrainedModel | None) -> "RecordSize":
        """Estimate it from the config, since the first pass records too."""
        if model is None or not traits.has_recurrence(model):
            return cls()
        sizes = Dimensions(model)
        channels = [each.in_channels for each in traits.convolutions(model)]
        of_linear_attention = (
            len(compat.state_layers(compat.empty_layers(model)))
            * sizes.get("linear_num_value_heads", "linear_num_heads")
            * sizes.get("linear_key_head_dim", "linear_head_dim")
            * sizes.get("linear_value_head_dim", "linear_head_dim")
        )
        of_state_spaces = sum(channels) * sizes.state_size
        elements = of_linear_attention or of_state_spaces
        return cls(elements * _FLOAT32, sum(channels) * model.dtype.itemsize)


class ChainLimit:
    """Keeps what a model and its draft record within the memory that is spare.

    `on_no_room` is told when not even one guess fits.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        draft: PreTrainedModel | None,
        spare_bytes: Callable[[], int],
        on_no_room: Callable[[], None],
    ) -> None:
        size = RecordSize.of(model)
        self._per_pending = size.per_token
        self._per_guess = sum(size) + sum(RecordSize.of(draft))
        # Qwen4-Exp pads its first n-gram with a token that a rollback cannot put back.
        self._shortest = traits.setting(model.config.get_text_config(), "ngram_size") or 0
        self._spare_bytes = spare_bytes
        self._on_no_room = on_no_room

    def most_guesses(self, length: int, pending: int) -> int:
        """The limit after `length` tokens, in a pass that also takes in `pending` of them."""
        if not self._per_guess:
            return sys.maxsize
        if length < self._shortest:
            return 0
        room = int(self._spare_bytes() * _SHARE_OF_SPARE)
        if room < self._per_guess:
            self._on_no_room()
        return max(0, room - pending * self._per_pending) // self._per_guess
