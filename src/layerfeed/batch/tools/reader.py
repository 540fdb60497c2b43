"""Finding the tool calls in a reply."""

import hashlib
import json
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from layerfeed.batch.tools.arguments import Call
from layerfeed.batch.tools.formats import CallFormat
from layerfeed.batch.tools.offer import Offer

ToolCall = dict[str, Any]
_ID_LENGTH = 9  # Mistral's templates insist on nine letters and digits.
_MALFORMED = (AttributeError, KeyError, RecursionError, TypeError, ValueError)


class Written(NamedTuple):
    """The text of a prompt and of its reply, with their special tokens."""

    prompt: str
    whole: str  # With the reasoning, and with the token that ended it.
    answer: str  # Without either.


def has_template_for_calls(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer has a response template with tool calls, which transformers takes."""
    template = getattr(tokenizer, "response_template", None)
    if not template or "tool_calls" not in template.get("fields", {}):
        return False
    try:
        tokenizer.get_response_parser(template, prefix="")
    except (TypeError, ValueError):  # `ReasoningParser` warns of it.
        return False
    return True


@dataclass(frozen=True)
class CallReader:
    """Reads one row's calls in a `format`, or without one by the tokenizer's response template."""

    offer: Offer
    format: CallFormat | None

    def read(
        self, tokenizer: PreTrainedTokenizerBase, reply: Written, seed: int
    ) -> tuple[str, list[ToolCall]] | None:
        """The text beside the calls, and the calls. None if there are none, or one is malformed."""
        try:
            if self.format:
                text, calls = self.format.take_calls(reply.answer, self.offer.schemas)
            else:
                text, calls = self._read_by_template(tokenizer, reply)
            json.dumps(calls, allow_nan=False)  # A number such as 1e999 is read as infinite.
        except _MALFORMED:
            return None
        if not calls or not all(self._is_valid(call) for call in calls):
            return None
        kept = calls if self.offer.allows_several else calls[:1]
        return text, [_with_id(call, reply, seed, number) for number, call in enumerate(kept)]

    def words_before(self, tokenizer: PreTrainedTokenizerBase, reply: Written) -> str:
        """How the text beside the calls will begin, if an unfinished reply comes to have any."""
        if self.format:
            return self.format.before_calls(reply.answer)
        template = _joining_words(tokenizer.response_template)
        content = template["fields"].get("content", {})
        if "join" not in content or "transform" in content:
            return ""
        try:
            parser = tokenizer.get_response_parser(template, prefix=reply.prompt)
            events = parser.initial_events + parser.feed(reply.whole)
        except _MALFORMED:
            return ""
        of_content = (event for event in events if event["field"] == "content")
        first_part = takewhile(lambda event: event["type"] != "region_close", of_content)
        return "".join(event.get("text", "") for event in first_part)

    def _read_by_template(
        self, tokenizer: PreTrainedTokenizerBase, reply: Written
    ) -> tuple[str, list[Call]]:
        tools: list[Any] = self.offer.tools
        template = _joining_words(tokenizer.response_template)
        message = tokenizer.parse_response(reply.whole, template, prefix=reply.prompt, tools=tools)
        found = message.get("tool_calls") or []
        listed = found if isinstance(found, list) else [found]
        functions = [each.get("function", each) for each in listed]
        calls = [Call(each["name"], each.get("arguments", {})) for each in functions]
        return str(message.get("content") or ""), calls

    def _is_valid(self, call: Call) -> bool:
        is_offered = isinstance(call.name, str) and call.name in self.offer.schemas
        return is_offered and isinstance(call.arguments, dict)


def _joining_words(template: dict[str, Any]) -> dict[str, Any]:
    """The response template, such that the words after a call do not replace those before it."""
    content = template["fields"].get("content")
    if content is None or content.get("content", "text") != "text":
        return template
    if content.get("repeats") or content.get("transform"):
        return template
    joined = content | {"repeats": True, "join": "\n"}
    return template | {"fields": template["fields"] | {"content": joined}}


def _with_id(call: Call, reply: Written, seed: int, number: int) -> ToolCall:
    """A call as a chat takes it back. Its id is the same whenever its row is run."""
    digest = hashlib.sha256(json.dumps([reply, seed, number]).encode()).hexdigest()
    return {"id": digest[:_ID_LENGTH], "type": "function", "function": call._asdict()}
