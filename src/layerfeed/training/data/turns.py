"""Finding the assistant's turns in the text that a chat template writes.

Few templates mark them, and many write a turn differently once another follows it, so the text of
a chat's beginning need not begin the text of the whole. So a copy of the chat gets an anchor, a
made-up word, at the end of each message. A beginning is laid over the whole at the last anchor
that both have. A turn starts where the prompt for it ends, and ends where the chat up to it does.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from layerfeed.batch.rows import shared_length
from layerfeed.batch.tokens.chat_template import ChatTemplate
from layerfeed.batch.tokens.markers import REASONING_FIELDS, Markers
from layerfeed.batch.tokens.messages import Message, strings_in
from layerfeed.common.errors import OptionError

# Letters and digits come through `trim` and `tojson` as they are.
_ANCHOR = re.compile(r"qz7xv(\d+)([ct])vx7zq")
_CONTENT = "c"
_CALL = "t"
_TAG = r"</?\|?\w+\|?>"
_REPLY = "quokka"
_SAMPLE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]


class Span(NamedTuple):
    """Some characters of a text. `end` is the first one after them."""

    start: int
    end: int


class _Overlay(NamedTuple):
    """A chat's beginning and the whole agree from `anchor` to `end`, which count in the whole.

    The `rest` of the beginning differs.
    """

    anchor: int
    end: int
    rest: str


class TurnFinder:
    """Finds the turns that one template writes. `end_ids` are the tokens that end generation."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        end_ids: Collection[int],
        warn: Callable[[str], None],
    ) -> None:
        self.template = ChatTemplate(tokenizer)
        self._tokenizer = tokenizer
        self._warn = warn
        self._markers = Markers.of(tokenizer)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._control = _any_of([str(token).strip() for token in added.values()])
        self._piece = re.compile(rf"{self._control.pattern}|{_TAG}|\w+|.", re.DOTALL)

        sample = [self.template.fit(message) for message in _SAMPLE]
        text = self._write(sample)
        if not self._has_tokens_of(text, _SAMPLE, {}):
            raise OptionError(
                "The model's tokenizer does not make a chat's tokens from its text, so the "
                'assistant\'s cannot be found. Give "prompt" and "completion" as strings.'
            )
        before, _, ending = text.rpartition(_REPLY)
        prompt = self._write(sample[:1], is_prompt=True)
        ends = [str(tokenizer.decode([end], clean_up_tokenization_spaces=False)) for end in end_ids]
        self._stop = self._find_stops(ends, ending)
        self._rest_of_header = self._find_rest_of_header(prompt, before)
        # Some templates write the next header whether it is asked for or not.
        is_header = ending.strip() and prompt.endswith(ending) and not self._control.search(ending)
        self._unasked_header = ending if is_header else ""

    def find(
        self, messages: list[Message], trained: list[int], variables: Mapping[str, Any]
    ) -> tuple[str, list[Span]]:
        """The text of a chat, and where in it the messages with the `trained` indices are."""
        write = functools.partial(self._write, variables=variables)
        fitted = [self.template.fit(message) for message in messages]
        text = write(fitted)
        if _ANCHOR.search(text):
            raise OptionError("It has a word that layerfeed uses as a marker. Remove that.")
        escapes = getattr(self._tokenizer, "sanitize_control_tokens", False)
        if escapes and not self._has_tokens_of(text, messages, variables):
            raise OptionError(
                "It has a control token in its text, which this tokenizer would escape. Remove it."
            )
        chat, whole = _anchored(fitted, text, write)
        self._check_losses(chat, trained, whole)

        spans = []
        for index in trained:
            self._check_has_no_stop(messages[index], index)
            try:
                start = self._start(chat[:index], whole, write)
                upto = whole if index == len(chat) - 1 else write(chat[: index + 1])
                span = Span(start, self._end(upto, whole, start))
                _check_span(span, index, whole)
            except OptionError as error:
                raise OptionError(
                    f"The tokens of message {index + 1} cannot be told from the others. {error} "
                    'Give it "weight": 0, or give the row as "prompt" and "completion" strings.'
                ) from None
            spans.append(Span(*(len(_ANCHOR.sub("", whole[:place])) for place in span)))
        return text, spans

    def _write(
        self,
        chat: list[Message],
        *,
        is_prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        return self.template.write(chat, add_generation_prompt=is_prompt, variables=variables or {})

    def _has_tokens_of(self, text: str, chat: list[Message], variables: Mapping[str, Any]) -> bool:
        ids = self.template.encode(chat, add_generation_prompt=False, variables=variables)
        return ids == list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _find_stops(self, ends: list[str], ending: str) -> re.Pattern[str]:
        """The tokens that end a turn. A base model's config may not know the template's."""
        closing = self._control.search(ending)
        if closing is None or any(end in ending for end in ends):
            return _any_of(ends)
        self._warn(
            f"The chat template ends a turn with {closing[0]}, and generation does not stop "
            "there. Add it to eos_token_id when you generate."
        )
        return _any_of([*ends, closing[0]])

    def _find_rest_of_header(self, prompt: str, before_reply: str) -> str:
        """What a turn's header has past the point where a prompt's differs. It is mostly empty."""
        overlay = self._overlay(prompt, before_reply)
        rest = before_reply[overlay.end :]
        markers = (self._markers.opening, self._markers.closing) if self._markers else ()
        if not overlay.rest or any(marker.strip() in overlay.rest + rest for marker in markers):
            return ""
        if overlay.rest.strip() and rest.strip():
            self._warn(
                "The chat template has one header for the assistant's turn in a prompt and another "
                "in a finished chat, so what is trained may not show when you generate."
            )
        return rest

    def _start(self, before: list[Message], whole: str, write: Callable[..., str]) -> int:
        if not before:
            raise OptionError("No message comes before it.")
        prompt = write(before, is_prompt=True)
        overlay = self._overlay(prompt, whole)
        if not overlay.rest:
            return overlay.end
        # A prompt may go on past the header, as when it opens the reasoning. Only that may differ.
        without_header = write(before).removesuffix(self._unasked_header)
        shared = shared_length(list(map(ord, prompt)), list(map(ord, without_header)))
        header = prompt[shared:]
        if len(overlay.rest) > len(header):
            raise OptionError("The chat template rewrites what comes before it.")
        if whole.startswith(self._rest_of_header, overlay.end):
            return overlay.end + len(self._rest_of_header)
        return overlay.end

    def _end(self, upto: str, whole: str, start: int) -> int:
        overlay = self._overlay(upto.removesuffix(self._unasked_header), whole)
        body_end = max(start, overlay.anchor)
        stop = self._stop.search(whole, body_end, overlay.end)
        if stop:
            return stop.end()
        following = self._control.match(whole, overlay.end)
        rest = overlay.rest.strip()
        if rest and not self._control.fullmatch(rest):
            raise OptionError("The chat template rewrites it when another follows.")
        is_closed = self._control.search(whole, body_end, overlay.end)
        # gpt-oss ends earlier turns with another token, and GLM stops at the next role's header.
        if following and (self._stop.fullmatch(following[0]) or (rest and not is_closed)):
            return following.end()
        if not is_closed:
            self._warn(
                "The chat template puts no end-of-turn token after a message of the assistant, "
                "so that message does not teach the model to stop."
            )
        return overlay.end

    def _overlay(self, beginning: str, whole: str) -> _Overlay:
        own = anchor = 0
        for match in reversed(list(_ANCHOR.finditer(beginning))):
            # A template may write a tool's name several times.
            count = beginning.count(match[0])
            parts = whole.split(match[0], count)
            if len(parts) > count:
                own = match.end()
                anchor = len(whole) - len(parts[-1])
                break
        tail = beginning[own:]
        if whole.startswith(tail, anchor):
            return _Overlay(anchor, anchor + len(tail), "")
        # By whole pieces, since all control tokens begin alike.
        pairs = zip(self._piece.finditer(tail), self._piece.finditer(whole, anchor), strict=False)
        same = itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
        size = sum(len(piece[0]) for piece, _ in same)
        return _Overlay(anchor, anchor + size, tail[size:])

    def _check_has_no_stop(self, message: Message, index: int) -> None:
        stop = self._stop.search("\n".join(strings_in(message)))
        if stop:
            raise OptionError(
                f"Message {index + 1} has {stop[0]}, which would teach the model to stop there. "
                "Remove it: the chat template ends each turn."
            )

    def _check_losses(self, chat: list[Message], trained: list[int], whole: str) -> None:
        """Tell of text that the template leaves out."""
        for index, message in enumerate(chat):
            anchors = [match[0] for match in _ANCHOR.finditer(str(message))]
            lost = [anchor for anchor in anchors if anchor not in whole]
            if index in trained and lost and (lost == anchors or _anchor(index, _CALL) in lost):
                what = "tool calls" if "tool_calls" in message else "text"
                raise OptionError(
                    f"The chat template leaves out the {what} of message {index + 1}. Remove the "
                    "message, or use a model whose template takes it."
                )
            if lost:
                self._warn(
                    f"The chat template leaves out the text of a {message['role']!r} message, so "
                    "the model does not see it. Put it in another message."
                )
            if index in trained and self._reasoning_of(message) not in whole:
                self._warn(
                    "The chat template leaves out the reasoning of a message, so that is not "
                    "trained on. Give each turn a row of its own, since many templates keep the "
                    'last one\'s, or give "prompt" and "completion" as strings.'
                )

    def _reasoning_of(self, message: Message) -> str:
        for name in REASONING_FIELDS:
            if isinstance(message.get(name), str):
                return str(message[name]).strip()
        if self._markers is None or not isinstance(message["content"], str):
            return ""
        thought, closing, _ = message["content"].partition(self._markers.closing)
        return str(thought).rpartition(self._markers.opening)[2].strip() if closing else ""


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _anchor(index: int, kind: str) -> str:
    return f"qz7xv{index}{kind}vx7zq"


def _anchored(
    messages: list[Message], text: str, write: Callable[[list[Message]], str]
) -> tuple[list[Message], str]:
    """The chat with anchors, and its text, which is `text` but for them."""

    def text_if_same(chat: list[Message]) -> str | None:
        try:
            written = write(chat)
        except OptionError:
            return None
        return written if _ANCHOR.sub("", written) == text else None

    with_anchors = [_with_anchors(message, index) for index, message in enumerate(messages)]
    whole = text_if_same(with_anchors)
    if whole is not None:
        return with_anchors, whole

    # A template may look at how a message ends, as for "/nothink". Such a one goes without.
    chat = messages
    whole = text
    for index, message in enumerate(with_anchors):
        trial = [*chat[:index], message, *chat[index + 1 :]]
        written = text_if_same(trial)
        if written is not None:
            chat, whole = trial, written
    return chat, whole


def _with_anchors(message: Message, index: int) -> Message:
    def ended(text: str) -> str:
        words = text.rstrip()
        return words + _anchor(index, _CONTENT) + text[len(words) :] if words else text

    def named(call: Message) -> Message:
        if isinstance(call.get("function"), dict):
            return call | {"function": named(call["function"])}
        return call | {"name": f"{call.get('name')}{_anchor(index, _CALL)}"}

    content = message["content"]
    if isinstance(content, str):
        changed: Message = {"content": ended(content)}
    else:
        changed = {"content": [*content[:-1], content[-1] | {"text": ended(content[-1]["text"])}]}
    if "tool_calls" in message:
        *others, last = message["tool_calls"]
        changed["tool_calls"] = [*others, named(last)]
    return message | changed


def _check_span(span: Span, index: int, whole: str) -> None:
    """A turn must have all the anchors of its own message, and none of another."""
    inside = {match[0] for match in _ANCHOR.finditer(whole, *span)}
    own = {anchor for kind in (_CONTENT, _CALL) if (anchor := _anchor(index, kind)) in whole}
    if inside != own or span.start >= span.end:
        raise OptionError("The chat template mixes it with another message.")
