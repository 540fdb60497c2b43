"""The messages of a chat, and the prompt that they make within the model's context."""

from layerfeed.batch.tokens.markers import REASONING_FIELDS, Parted
from layerfeed.batch.tokens.messages import Message
from layerfeed.batch.tokens.prompts import Prompt, PromptEncoder
from layerfeed.common.errors import OptionError

_SHARE_FOR_A_REPLY = 1 / 4  # Of the context. Earlier turns give way to it.
# Leaving out a turn changes every later position, so all the others are computed again. Going well
# below the limit makes that rare.
_SHARE_TO_KEEP = 1 / 2


class Conversation:
    """The turns so far. A turn is a message of the user's and its reply. A copy is independent."""

    def __init__(self, encoder: PromptEncoder, system: str | None) -> None:
        self._encoder = encoder
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[list[Message]] = []
        self._encode([], "Hello")  # Some templates refuse a system message.

    def add(self, question: str, reply: Parted) -> None:
        answer = {"role": "assistant", "content": reply.text}
        if reply.reasoning:  # Templates differ in its name, and each decides how much to keep.
            names = filter(self._encoder.template.has_variable, REASONING_FIELDS)
            answer |= dict.fromkeys(names, reply.reasoning)
        self._turns = [*self._turns, [{"role": "user", "content": question}, answer]]

    def clear(self) -> None:
        self._turns = []

    def prompt_for(self, question: str, max_new_tokens: int) -> tuple[Prompt, int]:
        """The prompt for the next reply, and how many of the oldest turns were dropped for it."""
        prompt = self._encode(self._turns, question)
        context = self._encoder.context
        if not context:
            return prompt, 0
        room = context - min(max_new_tokens, int(context * _SHARE_FOR_A_REPLY))
        if len(prompt.ids) <= room:
            return prompt, 0

        least = len(self._encode([], question).ids)
        if least >= context:
            raise OptionError(
                f"That message makes a prompt of {least:,} tokens, and the model's context holds "
                f"{context:,}. Shorten it."
            )
        dropped = 0
        while self._turns[dropped:] and len(prompt.ids) > context * _SHARE_TO_KEEP:
            dropped += 1
            prompt = self._encode(self._turns[dropped:], question)
        self._turns = self._turns[dropped:]
        return prompt, dropped

    def _encode(self, turns: list[list[Message]], question: str) -> Prompt:
        earlier = [message for turn in turns for message in turn]
        asked = {"role": "user", "content": question}
        return self._encoder.encode([*self._opening, *earlier, asked])
