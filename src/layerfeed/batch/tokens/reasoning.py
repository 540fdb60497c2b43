"""Telling a model's reasoning from its answer, where only special tokens part the two.

Decoding drops special tokens, so the two would run together. Markers that are ordinary text, as
`<think>` is for Qwen3 and DeepSeek, are left to `markers.py`. The parsing is transformers' own,
by a response template.
"""

import logging
import re
from collections.abc import Collection
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from layerfeed.batch.tokens.markers import HARMONY_MARKERS, PAIRS, REASONING_FIELDS, Parted

log = logging.getLogger("layerfeed")
ResponseTemplate = dict[str, Any]
_HEADER = "header"
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")

# In gpt-oss's format, a reply is a series of messages, and the header of each names its channel.
# A message with a recipient is a tool call, on any channel.
_RECIPIENT = re.compile(r"\bto=[^\s<]+")
_HARMONY: ResponseTemplate = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning": {
            "open_pattern": r"(?:<\|start\|>[^<=]*)?<\|channel\|>analysis[^<=]*<\|message\|>",
            "close": "<|end|>",
        },
        _HEADER: {"open": ["<|start|>", "<|channel|>"], "close": "<|message|>"},
        "content": {},
    },
}


class ReasoningParser:
    """Parts the replies of one model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: ResponseTemplate, special: set[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)))

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, special: set[str]) -> Self | None:
        """The parser for a tokenizer with these special tokens. None if none marks reasoning."""
        if special.issuperset(HARMONY_MARKERS):  # Ours also keeps the text of other channels.
            return cls(tokenizer, _HARMONY, special)
        template = _own_template(tokenizer, special) or _template_of_a_pair(special)
        return cls(tokenizer, template, special) if template else None

    def part(self, prompt: str, reply: str, *, is_whole: bool) -> Parted | None:
        """Part a reply that still has its special tokens. None if there is nothing to part.

        The prompt may have opened the reasoning. Unless the reply `is_whole`, text that may turn
        out to be a marker is held back.
        """
        parser = self._tokenizer.get_response_parser(self._template, prefix=prompt)
        events = parser.feed(reply)
        if is_whole:
            events += parser.finalize()[1]

        of_prompt = self._held_back_from(prompt)
        texts: list[str] = []
        thoughts: list[str] = []
        thinks_first = False  # Later thoughts must not change an answer that has been printed.
        for event in events:
            if event["field"] == _HEADER:
                for recipient in _RECIPIENT.findall(event.get("value", "")):
                    texts.append(f"\n{recipient}" if "".join(texts).strip() else recipient)
                continue
            pieces = thoughts if event["field"] in REASONING_FIELDS else texts
            if event["type"] == "region_open" and "".join(pieces).strip():
                pieces.append("\n")
            elif event["type"] == "region_chunk":
                pieces.append(event["text"].removeprefix(of_prompt.pop(event["field"], "")))
                if pieces is thoughts and not thinks_first:
                    thinks_first = not self._special.sub(_kept_in_answer, "".join(texts)).strip()
        if not (thoughts or self._special.search(reply)):
            return None
        text = self._special.sub(_kept_in_answer, "".join(texts))
        reasoning = self._special.sub("", "".join(thoughts))
        return Parted(text.lstrip() if thinks_first else text, reasoning.strip() or None)

    def _held_back_from(self, prompt: str) -> dict[str, str]:
        """By field, the end of a prompt that may start a marker. It comes out with the reply."""
        _, events = self._tokenizer.get_response_parser(self._template, prefix=prompt).finalize()
        return {each["field"]: each["text"] for each in events if each["type"] == "region_chunk"}


def _kept_in_answer(token: re.Match[str]) -> str:
    """What stays of a special token: nothing, unless it ends reasoning that was never opened.

    That reasoning cannot move out of the answer, as it may have been printed there already.
    """
    ends_reasoning = any(token[0] == last for _, last, _ in PAIRS)
    return token[0] if ends_reasoning and token.string[: token.start()].strip() else ""


def _own_template(
    tokenizer: PreTrainedTokenizerBase, special: Collection[str]
) -> ResponseTemplate | None:
    """The tokenizer's response template, if a special token opens or closes its reasoning.

    Only the delimiters of each field are kept, so that a malformed tool call stays as text.
    """
    template = getattr(tokenizer, "response_template", None)
    if not template:
        return None
    try:
        tokenizer.get_response_parser(template, prefix="")
    except (TypeError, ValueError) as error:
        log.warning(
            "transformers refuses the tokenizer's response_template (%s), so a reply's reasoning "
            "may stay in its text. Upgrade transformers, or correct tokenizer_config.json.",
            error,
        )
        return None
    fields = {
        name: {key: field[key] for key in _DELIMITERS if key in field} | {"transform": "{content}"}
        for name, field in template["fields"].items()
    }
    markers = str([fields.get(name) for name in REASONING_FIELDS]).replace("\\", "")
    if not any(token in markers for token in special):
        return None
    calls = fields.get("tool_calls", {})
    if "(?P<" in calls.get("open_pattern", "") and "close" in calls:
        # The opening holds the function's name, so it must stay in the text. With a
        # `close_pattern`, which may match nothing too, the parser might never advance.
        calls["open_pattern"] = f"(?={calls['open_pattern']})"
    return {**template, "defaults": {}, "fields": fields}


def _template_of_a_pair(special: Collection[str]) -> ResponseTemplate | None:
    for first, last, label in PAIRS:
        if last in special:
            opening = f"{re.escape(first)}(?:{label})?"
            return {
                # Of the prompt, only an opening at its very end counts.
                "start_anchor_pattern": rf"\A.*?(?=(?:{opening}\s*)?\Z)",
                "fields": {"reasoning": {"open_pattern": opening, "close": last}, "content": {}},
            }
    return None
