"""Following a reply through a compiled grammar: llguidance as the engine's `Constraint`."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from layerfeed.common.errors import OptionError

_NO_TOKEN = "the model has no token for what must come next"
_ENDS_EARLY = "a token that ends replies would come before its end"


class Vocabulary:
    """Of a model's `width` tokens, those that end a reply and those that a grammar can use.

    The tokenizer may have more or fewer, and `shared` is the number that both have. llguidance
    knows one end token, `own_end`, which need not be among the model's.
    """

    def __init__(self, end_ids: Sequence[int], own_end: int, shared: int, width: int) -> None:
        self.shared = shared
        self.end_ids = set(end_ids)
        self.usual_end = own_end if own_end in self.end_ids else end_ids[0]
        ids = np.arange(width)
        is_end = np.isin(ids, end_ids)
        self.ends = np.packbits(is_end, bitorder="little")
        self.others = np.packbits(~is_end & (ids != own_end) & (ids < shared), bitorder="little")


class CompiledGrammar:
    """A grammar that any number of rows share."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def start(self) -> "Match":
        """The state before the first token of a reply."""
        return Match(self._matcher.deep_copy(), self._vocabulary)


class Match:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._has_ended = False

    def advance(self, token_ids: Sequence[int]) -> None:
        """Take these tokens as the next ones of the reply."""
        ids = list(token_ids)
        ends = bool(ids) and ids[-1] in self._vocabulary.end_ids
        if ends:
            ids.pop()
        if ids:
            self._matcher.consume_tokens(ids)
        self._raise_for_error()
        if ends and not self._matcher.is_accepting():
            raise _dead_end(_ENDS_EARLY)
        self._has_ended |= ends

    def forced(self) -> list[int]:
        """The tokens that must come next. At the grammar's end, that is one that ends a reply."""
        if self._has_ended:
            return []
        ids = self._matcher.compute_ff_tokens()
        self._raise_for_error()
        if not ids and self._matcher.is_stopped():
            return [self._vocabulary.usual_end]
        if any(number >= self._vocabulary.shared for number in ids):
            raise _dead_end(_NO_TOKEN)
        if not self._vocabulary.end_ids.isdisjoint(ids):
            raise _dead_end(_ENDS_EARLY)
        return ids

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each of the model's tokens, lowest first, set if the token may come next."""
        may_end = self._matcher.is_accepting()
        own = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._raise_for_error()
        mask = np.zeros_like(self._vocabulary.ends)
        size = min(len(own), len(mask))
        mask[:size] = own[:size]
        mask &= self._vocabulary.others
        if may_end:
            mask |= self._vocabulary.ends
        if not mask.any():
            raise _dead_end(_NO_TOKEN)
        return mask

    def _raise_for_error(self) -> None:
        if not self._matcher.is_error():
            return
        reason = self._matcher.get_error().partition("\n")[0]
        if reason.startswith("NoExtension"):
            reason = _NO_TOKEN
        raise _dead_end(reason[:200])


def _dead_end(reason: str) -> OptionError:
    return OptionError(
        f"The reply cannot go on in its grammar: {reason}. Simplify the schema, regex or choices."
    )
