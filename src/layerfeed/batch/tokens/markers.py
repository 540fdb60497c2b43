"""The markers around a model's reasoning, whether they are special tokens or ordinary text."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from transformers import PreTrainedTokenizerBase

TOKENS_OF_A_MARKER = 32  # So much of a prompt's end shows whether it has opened the reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
HARMONY_MARKERS = ("<|channel|>", "<|message|>")
# The tokens that open and close the reasoning in other families, and the label after the first.
PAIRS = (
    ("<|channel>", "<channel|>", "thought"),  # Gemma 4
    ("[THINK]", "[/THINK]", ""),  # Mistral
    ("<|START_THINKING|>", "<|END_THINKING|>", ""),  # Command
    ("<|inner_prefix|>", "<|inner_suffix|>", ""),  # Apertus
    ("<think>", "</think>", ""),
)


class Parted(NamedTuple):
    """A reply's answer, and its reasoning if it has any."""

    text: str
    reasoning: str | None


class Stage(enum.Enum):
    """How far the end of a prompt has taken the reasoning of its reply."""

    NOT_BEGUN = enum.auto()
    OPEN = enum.auto()
    CLOSED = enum.auto()


@dataclass(frozen=True)
class Markers:
    """What a model writes before and after its reasoning, and at the head of its answer."""

    opening: str
    closing: str
    answer_header: str = ""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        """The markers that a tokenizer or its templates know. None if the model does not reason."""
        added = {str(token) for token in getattr(tokenizer, "added_tokens_decoder", {}).values()}
        if added.issuperset(HARMONY_MARKERS):
            analysis, final = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))
            return cls(analysis, "<|end|><|start|>assistant", final)

        fields = _response_fields(tokenizer)
        header = _literal(fields.get("content"), "open")
        for name in REASONING_FIELDS:
            opening, closing = (_literal(fields.get(name), key) for key in ("open", "close"))
            if opening and closing:
                return cls(opening, closing, header)

        chat_template = str(getattr(tokenizer, "chat_template", None))
        for first, last, label in PAIRS:
            if last in added or first in chat_template or last in chat_template:
                return cls(first + label, last, header)
        return None

    def stage_after(self, prompt: str) -> Stage:
        """Where the reply to this prompt starts. The prompt's end is enough."""
        end = prompt.rstrip()
        if end.endswith(self.opening.rstrip()):
            return Stage.OPEN
        # gpt-oss's closing is also how every one of its turns begins.
        if end.endswith(self.closing.rstrip()) and not self.answer_header:
            return Stage.CLOSED
        return Stage.NOT_BEGUN

    def split(self, stage: Stage, reply: str, *, is_whole: bool = True) -> Parted:
        """Part a reply that starts with its reasoning. Any other is all answer.

        Unless the reply `is_whole`, text that may turn out to be a marker is held back.
        """
        if stage is not Stage.OPEN:
            start = reply.lstrip()
            if not is_whole and self.opening.startswith(start):
                return Parted("", None)
            if not start.startswith(self.opening):
                return Parted(reply, None)
            reply = start.removeprefix(self.opening)

        thought, closing, answer = reply.partition(self.closing)
        if not (closing or is_whole):
            beginnings = (self.closing[:end] for end in range(len(self.closing), -1, -1))
            thought = thought.removesuffix(next(b for b in beginnings if thought.endswith(b)))
        return Parted(answer.lstrip("\n"), thought.strip() or None)


def has_reasoning_field(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer's response template says that the model reasons."""
    return any(name in _response_fields(tokenizer) for name in REASONING_FIELDS)


def _response_fields(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    template = getattr(tokenizer, "response_template", None) or {}
    return dict(template.get("fields", {}))


def _literal(field: dict[str, Any] | None, key: str) -> str:
    """A delimiter of a response template's field, or the first of several. Empty for a pattern."""
    delimiter = (field or {}).get(key) or ""
    return str(delimiter[0] if isinstance(delimiter, list) else delimiter)
