"""A streamed answer: what is new in each reply, as chunks that add up to the whole answer."""

import bisect
from collections.abc import Mapping
from typing import Any

from layerfeed.batch.openai import choices
from layerfeed.batch.openai.completions import CompletionRequest
from layerfeed.batch.rows import Progress, Row
from layerfeed.batch.tokens.replies import Completion, ReplyDecoder
from layerfeed.serving.http.encoding import event
from layerfeed.serving.http.errors import ApiError

Fields = dict[str, Any]


class Chunks:
    """Writes the events of one request. With `has_usage`, the last of them will count tokens."""

    def __init__(
        self, request: CompletionRequest, decoder: ReplyDecoder, serial: str, *, has_usage: bool
    ) -> None:
        self._request = request
        self._decoder = decoder
        self._heading = request.heading(serial)
        if request.is_chat:
            self._heading["object"] = "chat.completion.chunk"
        if has_usage:
            self._heading["usage"] = None
        self._unfinished = {index: _Choice(request, row) for index, row in enumerate(request.rows)}
        self._owes_roles = request.is_chat

    def news(self, results: Mapping[Row, Completion]) -> bytes:
        """The events for all that has come since the last call, given the rows that have ended."""
        events = []
        if self._owes_roles:  # The openai package counts the logprobs of a first chunk twice.
            self._owes_roles = False
            role = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
            events += [self._event(index, role) for index in self._unfinished]
        for index, choice in list(self._unfinished.items()):
            if choice.row in results:
                fields: Fields | None = choice.ending(results[choice.row])
                del self._unfinished[index]
            else:
                fields = choice.news(self._decoder)
            if fields:
                events.append(self._event(index, fields))
        return b"".join(events)

    def usage(self, usage: Fields) -> bytes:
        return event(self._heading | {"choices": [], "usage": usage})

    def _event(self, index: int, fields: Fields) -> bytes:
        return event(self._heading | {"choices": [{"index": index, **fields}]})


class _Choice:
    """What has been sent of one reply."""

    def __init__(self, request: CompletionRequest, row: Row) -> None:
        self.row = row
        self._is_chat = request.is_chat
        self._spelling = request.spelling
        self._seen = Progress()
        self._text = ""
        self._reasoning = ""
        self._scores = 0

    def news(self, decoder: ReplyDecoder) -> Fields | None:
        """The next piece of a reply that has not ended, if there is one."""
        progress = self.row.progress
        if progress == self._seen:
            return None
        self._seen = progress
        ids = list(progress.token_ids)
        text, reasoning = decoder.so_far(self.row, ids)
        start = Completion(text=text, token_ids=ids, finish_reason="length", reasoning=reasoning)
        start = decoder.with_scores(self.row, start, progress.scores)
        if not self._is_continued_by(start):  # Its row has begun again, and has yet to catch up.
            return None
        words, logprobs = self._new_words(start), self._new_logprobs(start, self._settled(start))
        return self._piece(words, logprobs, None) if words or logprobs else None

    def ending(self, completion: Completion) -> Fields:
        """All that is left of the reply. Tool calls come whole, as only now are they known."""
        if not self._is_continued_by(completion):
            message = "The reply has changed in a part that was sent. Ask for it without stream."
            raise ApiError(500, "model_error", message)
        words = self._new_words(completion)
        if completion.tool_calls:
            calls = map(choices.with_json_arguments, completion.tool_calls)
            words["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        elif not completion.text:
            words["content"] = ""
        logprobs = self._new_logprobs(completion, len(completion.token_ids))
        return self._piece(words, logprobs, completion.finish_reason)

    def _is_continued_by(self, completion: Completion) -> bool:
        reasoning = completion.reasoning or ""
        return completion.text.startswith(self._text) and reasoning.startswith(self._reasoning)

    def _new_words(self, completion: Completion) -> Fields:
        reasoning = completion.reasoning or ""
        words = {
            "reasoning_content": reasoning[len(self._reasoning) :],
            "content": completion.text[len(self._text) :],
        }
        self._text, self._reasoning = completion.text, reasoning
        return {name: text for name, text in words.items() if text}

    def _settled(self, start: Completion) -> int:
        """How many tokens of an unfinished reply have their `logprobs` for good."""
        scored = len(start.logprobs or ())
        if self._is_chat or not self._spelling:
            return scored
        if not start.text.strip(" "):  # Offsets depend on how many spaces the text starts with.
            return 0
        offsets = choices.text_offsets(start, self._spelling, self.row.options)
        return min(scored, bisect.bisect_left(offsets, len(start.text)))

    def _new_logprobs(self, completion: Completion, count: int) -> Fields | None:
        if not self._spelling or count <= self._scores:
            return None
        part = slice(self._scores, count)
        self._scores = count
        if self._is_chat:
            return choices.chat_logprobs(completion, self._spelling, part)
        return choices.text_logprobs(completion, self._spelling, self.row.options, part)

    def _piece(self, words: Fields, logprobs: Fields | None, finish_reason: str | None) -> Fields:
        said = {"delta": words} if self._is_chat else {"text": words.pop("content", ""), **words}
        return said | {"logprobs": logprobs, "finish_reason": finish_reason}
