"""Writing the grammar of a whole reply, in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping

from layerfeed.batch.grammars.answers import Answer, quoted
from layerfeed.batch.grammars.schemas import json_rule
from layerfeed.batch.tokens.markers import Markers, Stage
from layerfeed.batch.tools.formats import Layout
from layerfeed.batch.tools.offer import Offer

_ANY_TEXT = "/(?s:.*)/"
_LINE_BREAKS = r"/\n{1,2}/?"


class ReplyRules:
    """The rules for one reply. Say what it may end with, then what comes first, and `write` them.

    `special_ids` has the tokens that llguidance matches by their ids, and never by their text.
    """

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._rules: list[str] = []
        self._before = ""
        self._endings: list[str] = []

    def allow_answer(self, answer: Answer, header: str, *, after_space: bool) -> None:
        """Let the reply end with an answer, which follows the `header` of the model's format."""
        self._rules.append(f"answer: {answer.rule}")
        space = '" "?' if after_space else ""
        self._endings.append(f"{self._literal(header)} {space} answer")

    def allow_calls(self, offer: Offer, layout: Layout) -> None:
        """Let the reply end with calls of the tools on offer."""
        calls = []
        for number, (name, schema) in enumerate(offer.callable_schemas().items()):
            self._rules.append(f"arguments_{number}: {json_rule(schema)}")
            head = self._literal(layout.before_name + name + layout.after_name)
            calls.append(f"{head} arguments_{number}")
        self._rules.append(f"call: ({' | '.join(calls)}) {self._literal(layout.after_arguments)}")
        sequence = "call"
        if offer.allows_several and layout.separator is not None:
            sequence = f"call ({self._literal(layout.separator)} call)*"
        opening = self._literal(layout.opening)
        self._endings.append(f"{opening} {sequence} {self._literal(layout.closing)}")

    def allow_reasoning(self, markers: Markers, stage: Stage) -> None:
        """Let the model reason first, unless the prompt has closed its reasoning."""
        if stage is Stage.CLOSED:
            return
        closing = self._literal(markers.closing)
        if closing.startswith('"'):  # A lazy rule ends where its text first matches.
            self._rules.append(f"thought[lazy]: {_ANY_TEXT} {quoted(markers.closing)}")
        else:
            self._rules.append(f"thought: {_ANY_TEXT} {closing}")
        self._before = f"thought {_LINE_BREAKS}"
        if stage is Stage.NOT_BEGUN:
            # Some templates leave a line break before the reasoning to the model.
            self._before = f'("\\n"? {self._literal(markers.opening)} {self._before})?'

    def write(self) -> str:
        """The whole grammar."""
        start = f"start: {self._before} ({' | '.join(self._endings)})"
        return "\n".join([start, *self._rules])

    def _literal(self, text: str) -> str:
        """Exactly this text, in which the name of a special token stands for that token."""
        if not text:
            return ""
        present = sorted((name for name in self._special_ids if name in text), key=len)
        names = "|".join(re.escape(name) for name in reversed(present))
        pieces = re.split(f"({names})", text) if present else [text]
        ids = self._special_ids
        return " ".join(f"<[{ids[p]}]>" if p in ids else quoted(p) for p in pieces if p)
