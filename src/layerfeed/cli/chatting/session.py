"""The loop of `layerfeed chat`: it reads a message or a command, and answers it."""

import contextlib
import copy
import itertools
import time
from collections.abc import Mapping
from typing import Any

from layerfeed.batch.options.asked import Asked
from layerfeed.cli.chatting.conversation import Conversation
from layerfeed.cli.chatting.keyboard import COMMAND, Keyboard
from layerfeed.cli.chatting.turn import Turn
from layerfeed.cli.screen import Screen
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.models.running.feed import runtime_of
from layerfeed.serving.service import Service

_GREETING = "Ctrl-C stops a reply, and Ctrl-D ends the chat. /help lists the commands."
_HELP = '''\
/clear     Start afresh
/continue  Go on with a reply that was cut short
/exit      End the chat, as Ctrl-D does
"""        Begin or end a message of several lines'''


class Session:
    """One chat. At a terminal it outlives Ctrl-C and errors, and with piped input they end it."""

    def __init__(
        self,
        service: Service,
        sampling: Mapping[str, Any],
        *,
        system: str | None,
        max_new_tokens: int,
    ) -> None:
        self._service = service
        self._max_new_tokens = max_new_tokens
        self._asked = Asked(service.encoder, {**sampling, "separate_reasoning": True})
        self._conversation = Conversation(service.encoder, system)
        self._keyboard = Keyboard()
        self._screen = Screen(runtime_of(service.model).pipeline.metrics.progress)
        self._numbers = itertools.count()  # Each reply has a seed of its own.
        self._turn: Turn | None = None  # The latest, which joins the conversation at the next.

    def run(self) -> None:
        is_interactive = self._keyboard.is_interactive
        if is_interactive:
            self._say(_GREETING)
        while True:
            try:
                message = self._keyboard.read_message()
                if message is None or message.strip() == "/exit":
                    return
                self._handle(message)
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                with contextlib.suppress(KeyboardInterrupt):  # The key may be held down.
                    self._say("")
            except OptionError as error:
                if not is_interactive:
                    raise
                self._say(f"layerfeed: error: {error}\n")

    def _handle(self, message: str) -> None:
        word = message.strip()
        if word == "/clear":
            self._conversation.clear()
            self._turn = None
            self._say("The conversation starts afresh.\n")
        elif word == "/continue":
            if self._turn is None or self._turn.is_finished:
                raise OptionError("No reply was cut short. Type a message.")
            self._run_turn(self._turn)
        elif word in ("/help", "/?"):
            self._say(f"{_HELP}\n")
        elif COMMAND.fullmatch(word):  # A slip should not cost minutes.
            raise OptionError(f"There is no command {word}. /help lists them.")
        elif word:
            self._run_turn(self._begin_turn(message))

    def _begin_turn(self, question: str) -> Turn:
        conversation = copy.copy(self._conversation)  # A refused message changes nothing.
        if self._turn and self._turn.is_answered:
            conversation.add(self._turn.question, self._turn.reply)
        prompt, dropped = conversation.prompt_for(question, self._max_new_tokens)
        if dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            self._say(f"The model's context is nearly full, so it forgets the oldest {turns}.")
        (row,) = self._asked.rows(None, prompt, self._max_new_tokens, next(self._numbers))
        turn = Turn(self._service, self._screen, question, row)
        self._conversation, self._turn = conversation, turn
        return turn

    def _run_turn(self, turn: Turn) -> None:
        limit = self._room_for(turn)
        if not limit:
            raise OptionError("The model's context is full. Send a new message, or /clear.")
        tokens_before = len(turn.tokens)
        began = time.perf_counter()
        try:
            turn.run(limit)
        except KeyboardInterrupt:
            if not self._keyboard.is_interactive or turn.is_finished:
                raise
            self._say(f"Stopped. {_how_to_go_on(turn)}\n")
            return
        except LayerfeedError as error:
            if not self._keyboard.is_interactive or self._service.lasting_fault:
                raise
            self._say(f"layerfeed: error: {error}\n{_how_to_go_on(turn)}\n")
            return

        if not turn.is_finished:
            if self._room_for(turn):
                self._say(f"The reply was cut at the limit of -n. {_how_to_go_on(turn)}")
            else:
                self._say("The reply was cut, since the model's context is full.")
        seconds = time.perf_counter() - began
        self._say(f"{_speed(turn, len(turn.tokens) - tokens_before, seconds)}\n")

    def _room_for(self, turn: Turn) -> int:
        """The most tokens that the reply may gain at one go."""
        context = self._service.encoder.context
        if not context:
            return self._max_new_tokens
        return min(self._max_new_tokens, context - len(turn.row.ids) - len(turn.tokens))

    def _say(self, line: str) -> None:
        self._screen.write(f"{line}\n", is_aside=True)


def _how_to_go_on(turn: Turn) -> str:
    if turn.is_answered:
        return "/continue goes on from there."
    return "/continue goes on, and a new message replaces this one."


def _speed(turn: Turn, tokens: int, seconds: float) -> str:
    row = turn.row
    speed = f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.3g} tokens/s"
    return f"{speed}, {row.reused_tokens:,} of {len(row.ids):,} prompt tokens cached"
