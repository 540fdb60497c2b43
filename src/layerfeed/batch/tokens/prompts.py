"""From what users give to token ids. Every command and function that takes a prompt comes here."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor
from transformers import PreTrainedModel

from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.chat_template import ChatTemplate
from layerfeed.batch.tokens.markers import Markers
from layerfeed.batch.tokens.messages import parse_message, strings_in
from layerfeed.batch.tokens.spelling import Spelling
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.traits import context_length

Encoded = TypeVar("Encoded")
log = logging.getLogger("layerfeed")
# Tokenizing takes up to 100 times the memory of the text, so the text's size is checked first.
# Prose has about 4 bytes for each token, so what fits the context is well within the limit.
_BYTES_PER_TOKEN = 8
_LEAST_LIMIT = 4_000_000
_MOST_LIMIT = 16_000_000
_MOST_WARNINGS = 20


class Prompt(NamedTuple):
    """The tokens that the model is given, and whether they came from messages."""

    ids: list[int]
    is_chat: bool


def encode_list(items: object, name: str, encode: Callable[[Any], Encoded]) -> list[Encoded]:
    """Encode each item of a caller's list. An error names the item, as in `texts[3]`."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        singular = name.removesuffix("s")
        raise OptionError(f"{name} must be a list. For a single one, pass [{singular}].")
    encoded = []
    for number, item in enumerate(items):
        try:
            encoded.append(encode(item))
        except OptionError as error:
            raise OptionError(f"{name}[{number}]: {error}") from None
    return encoded


def check_model(model: PreTrainedModel) -> None:
    """Refuse a model that is not streamed, or that does not continue text."""
    if not hasattr(model, "feed"):
        raise OptionError("The model must come from layerfeed.AutoModel.from_pretrained.")
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise OptionError(
            f"{type(model).__name__} does not generate text from text. "
            "Call it from Python, through layerfeed.AutoModel."
        )


class PromptEncoder:
    """Turns texts, chats and lists of token ids into prompts for one model.

    With `for_scoring`, a chat that ends with the assistant's turn is complete as it is. Any other
    chat is followed by the header of the assistant's next turn.
    """

    def __init__(self, model: StreamedModel, *, for_scoring: bool = False) -> None:
        self.model = model
        self._for_scoring = for_scoring
        self._has_warned = False
        self._warnings: set[str] = set()
        self.context = None if model.config.is_encoder_decoder else context_length(model)
        """The most tokens that a prompt and its reply are meant to have together, if known."""
        by_context = _BYTES_PER_TOKEN * (self.context or 0)
        self._most_bytes = min(max(by_context, _LEAST_LIMIT), _MOST_LIMIT)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """It is made on first use, since token ids need no tokenizer."""
        return ChatTemplate(self.model.tokenizer)

    @functools.cached_property
    def markers(self) -> Markers | None:
        """The markers around the model's reasoning, if it has any."""
        return Markers.of(self.model.tokenizer)

    @functools.cached_property
    def spelling(self) -> Spelling:
        """The bytes of the model's tokens."""
        return Spelling(self.model.tokenizer)

    @functools.cached_property
    def width(self) -> int:
        """The number of tokens that the model can write, which may differ from its tokenizer's."""
        size = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", None)
        return int(size or self._embedding_size())

    def encode_each(
        self, prompts: object, name: str, variables: Mapping[str, Any] | None = None
    ) -> list[Prompt]:
        """Encode a list of prompts. `name` is what an error calls the list, such as "texts"."""
        return encode_list(prompts, name, lambda prompt: self.encode(prompt, variables))

    def encode(self, prompt: object, variables: Mapping[str, Any] | None = None) -> Prompt:
        """Encode a text, a list of token ids, or chat messages with the template's `variables`."""
        if hasattr(prompt, "tolist"):  # A tensor or an array.
            prompt = prompt.tolist()
        is_chat = False
        if isinstance(prompt, str):
            self._check_text([prompt])
            ids = list(self.model.tokenizer(prompt, verbose=False)["input_ids"])
        elif not isinstance(prompt, list | tuple):
            raise OptionError("Give a string, a list of messages or a list of token ids.")
        elif all(isinstance(item, Integral) and not isinstance(item, bool) for item in prompt):
            ids = [int(item) for item in prompt]
        else:
            is_chat = True
            ids = self._encode_chat(prompt, variables or {})

        if variables and not is_chat:
            raise OptionError(
                f"Only a chat template takes {min(variables)[:50]!r}. Give a list of messages."
            )
        if not ids:
            raise OptionError("It is empty. Give some text.")
        size = self._embedding_size()
        if min(ids) < 0 or max(ids) >= size:
            raise OptionError(
                f"It has a token id outside 0 to {size - 1}. Use this model's tokenizer."
            )
        return Prompt(ids, is_chat)

    def warn_past_context(self, rows: Iterable[Row]) -> None:
        """Say once that rows may grow longer than the model's context. They run all the same."""
        longest = max((len(row.ids) + row.max_new_tokens for row in rows), default=0)
        if self._has_warned or not self.context or longest <= self.context:
            return
        self._has_warned = True
        log.warning(
            "A prompt and its new tokens come to as many as %d tokens, which exceeds the model's "
            "context of %d. Expect poor results past that point. Shorten the prompt, or ask for "
            "fewer new tokens.",
            longest,
            self.context,
        )

    def warn_once(self, message: str) -> None:
        """Give a warning that holds for many rows only for the first."""
        if message not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(message)
            log.warning("%s", message)

    def _embedding_size(self) -> int:
        return len(cast(Tensor, self.model.get_input_embeddings().weight))

    def _encode_chat(self, chat: Sequence[object], variables: Mapping[str, Any]) -> list[int]:
        try:
            messages = [parse_message(item) for item in chat]
            self._check_text(strings_in([messages, dict(variables)]))
        except RecursionError:
            raise OptionError("A message is nested too deeply. Simplify it.") from None
        is_complete = self._for_scoring and messages[-1]["role"] == "assistant"
        return self.template.encode(
            messages, add_generation_prompt=not is_complete, variables=variables
        )

    def _check_text(self, texts: Iterable[str]) -> None:
        """Refuse text that a tokenizer would fail on, or would run out of memory for."""
        try:
            size = sum(len(text.encode()) for text in texts)
        except UnicodeEncodeError:
            raise OptionError("The text has half of a surrogate pair. Remove it.") from None
        if size > self._most_bytes:
            raise OptionError(
                f"The text has {format_size(size)}, and the limit for one prompt is "
                f"{format_size(self._most_bytes)}. Shorten it, or give it as token ids."
            )
