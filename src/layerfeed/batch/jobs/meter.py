"""Counting the tokens of a run, and telling from them how long the rest will take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from layerfeed.batch.jobs.flight import Flight
from layerfeed.batch.rows import Row

_MOST_NEW_TOKENS = 1 << 20  # A row's limit may be any number at all.


@dataclass
class Tokens:
    """Tokens of prompts and of replies. A prompt counts once for all the choices of a request."""

    prompt: int = 0
    new: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.new


class Meter:
    """Follows a run that has `lines` to do, and that began at the time `began`.

    `done` has the tokens of this run at the last `look`, with those of unfinished rows. `resumed`
    is the number of new tokens that it took over.
    """

    def __init__(self, lines: int, began: float) -> None:
        self.done = Tokens()
        self.resumed = 0
        self.seconds_left: float | None = None
        self._lines_to_start = lines
        self._lines_started = 0
        self._rows_started = 0
        self._started = Tokens()  # With each row's limit as its new tokens.
        self._ended = Tokens()
        self._replies_ended = 0

        self._began = self._changed = began
        self._decoding_seconds = 0.0
        self._decoded = 0

    def note_refusal(self) -> None:
        self._lines_to_start -= 1

    def note_start(self, flight: Flight) -> None:
        rows = flight.request.rows
        self._lines_to_start -= 1
        self._lines_started += 1
        self._rows_started += len(rows)
        self._started.prompt += sum(_prompt_tokens(flight, row) for row in rows)
        self._started.new += sum(map(_limit_of, rows))
        self.resumed += sum(flight.resumed.values())

    def note_end(self, flight: Flight) -> None:
        _add_done(flight, self._ended)
        self._replies_ended += sum(1 for row in flight.request.rows if row.progress.token_ids)

    def look(self, flights: Iterable[Flight], now: float) -> None:
        """Bring `done` and `seconds_left` up to date."""
        flights = list(flights)
        done = replace(self._ended)
        for flight in flights:
            _add_done(flight, done)
        if done == self.done:
            return
        if done.prompt == self.done.prompt:
            self._decoding_seconds += now - self._changed
            self._decoded += done.new - self.done.new
        self._changed = now
        self.done = done
        self.seconds_left = self._seconds_for(*self._tokens_left(flights))

    def _tokens_left(self, flights: list[Flight]) -> tuple[float, float]:
        """The prompt tokens and the new tokens. Lines to come are taken to be like the others."""
        # Counting unfinished rows too keeps the short replies, which end first, from misleading.
        typical = math.inf
        if self._replies_ended:
            typical = (self.done.new + self.resumed) / self._replies_ended

        share_to_come = self._lines_to_start / self._lines_started
        prompt = share_to_come * self._started.prompt
        new = share_to_come * min(self._started.new, typical * self._rows_started)
        for flight in flights:
            for row in flight.request.rows:
                if row in flight.results:
                    continue
                length = len(row.progress.token_ids)
                new += min(max(0, _limit_of(row) - length), typical)
                if length == flight.resumed[row]:
                    prompt += _prompt_tokens(flight, row)
        return prompt, new

    def _seconds_for(self, prompt: float, new: float) -> float | None:
        """A new token takes far longer than one of a prompt, so each kind has its own rate."""
        done = self.done
        seconds = self._changed - self._began
        if not done.total:
            return None
        if not (self._decoded > 0 and done.prompt and done.new):
            return (prompt + new) * seconds / done.total
        for_new = min(self._decoding_seconds / self._decoded, seconds / done.new)
        for_prompt = (seconds - for_new * done.new) / done.prompt
        return prompt * for_prompt + new * for_new


def _add_done(flight: Flight, done: Tokens) -> None:
    """Add the tokens that this run has computed for a request."""
    for row in flight.request.rows:
        result = flight.results.get(row)
        new = max(0, len(row.progress.token_ids) - flight.resumed[row])
        has_result = result is not None and not isinstance(result, Exception)
        if new or has_result:
            done.prompt += _prompt_tokens(flight, row)
            done.new += new


def _prompt_tokens(flight: Flight, row: Row) -> int:
    is_further_choice = row.max_new_tokens and row is not flight.request.rows[0]
    return 0 if is_further_choice else len(row.ids)


def _limit_of(row: Row) -> int:
    return min(row.max_new_tokens, _MOST_NEW_TOKENS)
