"""A reply as it is being written: its tokens, its place in a grammar, and where it ends."""

from collections import Counter
from collections.abc import Iterable

from layerfeed.batch.decoding.rules import Rules
from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.options.sampling import Sampling
from layerfeed.batch.rows import Progress, Row, TokenScore
from layerfeed.batch.tokens.replies import Completion, ReplyDecoder


class Reply(Sequence[Completion]):
    """Goes on from the row's `progress`, and keeps that up to date.

    The rules see `history` before the reply, which is the prompt unless an encoder takes that.
    """

    def __init__(self, row: Row, decoder: ReplyDecoder, rules: Rules, history: list[int]) -> None:
        self.sampling: Sampling = row.options
        logprobs = self.sampling.logprobs
        first_scored = 1 if self.sampling.echo else len(row.ids)
        super().__init__(row, None if logprobs is None else first_scored, logprobs or 0)
        self.wants_token = True
        self.new: list[int] = []
        self.counts: Counter[int] = Counter()
        self.history = history
        self.rules = rules.for_row(row, len(history))
        self.repetition_penalty = self.sampling.repetition_penalty or rules.repetition_penalty
        self.seen = set(history) if self.repetition_penalty != 1 else set()
        grammar = self.sampling.grammar
        self.constraint = grammar.start() if grammar else None
        self.end_ids = decoder.end_ids
        self._bans = rules.bans
        self._decoder = decoder
        self._completion = Completion(text="", token_ids=[], finish_reason="length")

        earlier, scores = row.progress
        self.scores += scores
        self._extend(earlier[:-1])
        if self.constraint:
            self.constraint.advance(earlier[:-1])
        if earlier:
            self.append(earlier[-1])
        elif not row.max_new_tokens:
            self.wants_token = False

    def append(self, token: int, score: TokenScore | None = None) -> None:
        """Add the next token, which may end the reply."""
        self._extend([token])
        self.add_scores([score] if score else [])
        completion = self._decoder.completion_if_ended(self.row, self.new)
        if completion:
            self._completion = completion
            self.wants_token = False
        elif self.constraint:
            self.constraint.advance([token])

    def append_forced(self) -> None:
        """Add the tokens that the grammar leaves no choice of, which need no pass."""
        while self.wants_token and self.constraint and (forced := self.constraint.forced()):
            for token in forced:
                if not self.wants_token or self._is_banned(token):
                    return
                self.append(token)

    def end(self) -> None:
        """End where it is, as some rule of the model's own has decided."""
        self._completion = self._decoder.completion(self.row, self.new)
        self.wants_token = False

    def add_scores(self, scores: Iterable[TokenScore]) -> None:
        super().add_scores(scores)
        self.row.progress = Progress(tuple(self.new), tuple(self.scores))

    def result(self) -> Completion:
        return self._decoder.with_scores(self.row, self._completion, self.scores)

    def _is_banned(self, token: int) -> bool:
        return bool(self.rules) and self._bans(self.rules, self.history + self.new, token)

    def _extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            self.new.append(token)
            self.counts[token] += 1
            self.seen.add(token)
