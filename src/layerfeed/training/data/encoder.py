"""From rows to token ids, and to which of those are targets."""

import bisect
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerfeed.batch.rows import shared_length
from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.training.data.rows import ChatRow, PlainRow
from layerfeed.training.data.turns import Span, TurnFinder

_CLOCK = "strftime_now"  # The function from which templates have today's date.


class Passage(NamedTuple):
    """A row as text, with the spans that the loss covers.

    If a template writes today's date, `undated` is what tells this row from others on any day.
    """

    text: str
    spans: list[Span]
    is_chat: bool
    undated: str | None = None


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]


class RowEncoder:
    """Encodes rows for one model, in two stages so that many can be tokenized at once."""

    def __init__(self, model: StreamedModel, warn: Callable[[str], None]) -> None:
        self._tokenizer = model.tokenizer
        self._warn = warn
        self._added = getattr(self._tokenizer, "added_tokens_decoder", {})
        self._embedding_size = len(cast(Tensor, model.get_input_embeddings().weight))
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = configured if isinstance(configured, list) else [configured]
        self._end_ids = [end for end in (self._tokenizer.eos_token_id, *ends) if end is not None]
        self._end_texts = tuple(str(self._added[n]) for n in self._end_ids if n in self._added)

    @functools.cached_property
    def turns(self) -> TurnFinder:
        """It is made on first use, since plain text needs no chat template."""
        return TurnFinder(self._tokenizer, self._end_ids, self._warn)

    def write(self, row: PlainRow | ChatRow) -> Passage:
        if isinstance(row, PlainRow):
            text = row.prompt + row.completion
            if row.completion.rstrip().endswith(self._end_texts):
                text = text.rstrip()  # Or it would get a second end token.
            return Passage(text, [Span(len(row.prompt), len(text))], is_chat=False)

        template = self.turns.template
        for name in row.variables.keys() - {"tools"}:
            template.check_variable(name)
        if "tools" in row.variables:
            _ = template.call_format  # It raises if the template leaves tools out.
        text, spans = self.turns.find(*row)
        undated = None
        if template.has_variable(_CLOCK):
            undated = json.dumps([self._tokenizer.chat_template, row], sort_keys=True, default=str)
        return Passage(text, spans, is_chat=True, undated=undated)

    def tokenize(self, passages: list[Passage]) -> Iterator[Tokens]:
        """Each text is tokenized whole. A token that lies partly in a span is a target."""
        if not passages:
            return
        has_offsets = getattr(self._tokenizer, "is_fast", False)
        texts = [passage.text for passage in passages]
        batch = self._call(texts, return_offsets_mapping=has_offsets)
        for number, passage in enumerate(passages):
            ids = batch["input_ids"][number]
            is_target = np.zeros(len(ids), np.bool_)
            for span in passage.spans:
                if has_offsets:
                    covered = self._by_offsets(span, ids, batch["offset_mapping"][number])
                else:
                    covered = self._by_prefixes(span, ids, passage.text)
                is_target[covered] = True
            yield Tokens(np.array(ids, np.int32), is_target)

    def finish(self, passage: Passage, tokens: Tokens) -> Tokens:
        """Add the special tokens that plain text lacks, and check the result."""
        ids, is_target = tokens if passage.is_chat else self._with_special_tokens(tokens)
        is_target[:1] = False
        if not is_target.any():
            raise OptionError("It has no token to train on. Give more text, or remove the row.")
        if ids.max() >= self._embedding_size:
            token = self._tokenizer.convert_ids_to_tokens(int(ids.max()))
            raise OptionError(
                f"It has the token {token!r}, whose id {ids.max()} is beyond the model's "
                f"{self._embedding_size} embeddings. Remove it, or use this model's tokenizer."
            )
        return Tokens(ids, is_target)

    def _call(self, text: str | list[str], **options: Any) -> Any:
        return self._tokenizer(
            text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )

    def _by_offsets(self, span: Span, ids: list[int], offsets: list[tuple[int, int]]) -> slice:
        first = bisect.bisect_right(offsets, span.start, key=lambda offset: offset[1])
        if first < len(ids) and ids[first] in self._added and offsets[first][0] < span.start:
            token = self._added[ids[first]]
            first += token.rstrip  # Phi-3's headers swallow the white space after them.
        # An offset may leave out a token's spaces, so a token of spaces may start at its own end.
        after = bisect.bisect_left(offsets, (span.end, span.end + 1))
        return slice(first, after)

    def _by_prefixes(self, span: Span, ids: list[int], text: str) -> slice:
        """Tokenizers that are written in Python give no offsets."""
        before, through = self._call([text[: span.start], text[: span.end]])["input_ids"]
        return slice(shared_length(before, ids), len(through))

    def _with_special_tokens(self, tokens: Tokens) -> Tokens:
        if not self._end_ids:
            raise OptionError(
                "The model has no end token. Set eos_token in its tokenizer's config."
            )
        ids, is_target = tokens
        if ids[: len(self._opening)].tolist() != self._opening:
            ids = np.insert(ids, 0, self._opening)
            is_target = np.insert(is_target, 0, [False] * len(self._opening))
        if not len(ids) or ids[-1] not in self._end_ids:
            ids = np.append(ids, np.int32(self._end_ids[0]))
            is_target = np.append(is_target, True)
        is_target[: len(self._opening)] = False
        return Tokens(ids, is_target)

    @functools.cached_property
    def _opening(self) -> list[int]:
        """The tokens that the tokenizer puts before any text."""
        ids = list(self._tokenizer("a")["input_ids"])
        return ids[: ids.index(self._call("a")["input_ids"][0])]
