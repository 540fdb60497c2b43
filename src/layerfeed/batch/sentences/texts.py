"""From a text to the tokens that are embedded: its prompt, its case, its template and its cut."""

import copy
import functools
import sys
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from tokenizers import normalizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models import traits
from layerfeed.models.running.streamed_model import StreamedModel

# Tokenizing takes up to 100 times the memory of the text, although most of it is then cut.
_MOST_BYTES = 16_000_000
# Options that sentence-transformers keeps among a chat template's variables.
_NOT_FOR_TEMPLATES = ("max_length", "padding", "truncation", "restore_suffix")


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """What a checkpoint does to a text.

    With `most_tokens` of 0, the tokenizer and the model set the length. With `as_chat` of None, a
    text is a user's message if the tokenizer has a chat template. A `chat_format` of "structured"
    gives that template a message's content as a list of parts.
    """

    prompt: str = ""
    most_tokens: int = 0
    lower_case: bool = False
    as_chat: bool | None = False
    chat_format: str = "auto"
    chat_options: dict[str, Any] = field(default_factory=dict)


class Tokens(NamedTuple):
    """What the model is given for one text. The first `skipped` are left out of the pooling."""

    ids: list[int]
    skipped: int = 0
    type_ids: list[int] | None = None  # Only if they are not all 0, which is a model's default.


class TextEncoder:
    """Turns texts and lists of token ids into the tokens that one model embeds."""

    def __init__(
        self,
        model: StreamedModel,
        settings: TextSettings,
        *,
        pools_prompt: bool,
        has_own_tokenizer: bool,
    ) -> None:
        self._model = model
        self._has_own_tokenizer = has_own_tokenizer
        self._settings = settings
        self._pools_prompt = pools_prompt
        self._id_checker = PromptEncoder(model)

    def encode(self, text: object) -> Tokens:
        """Encode a string, which is cut to fit, or check a list of ids, which is never changed."""
        if hasattr(text, "tolist"):  # A tensor or an array.
            text = text.tolist()
        if isinstance(text, str):
            tokens = self._encode_text(text)
        elif isinstance(text, list | tuple) and all(map(_is_id, text)):
            tokens = Tokens([int(number) for number in text])
            self._check_length(tokens.ids)
        else:
            raise OptionError("Give a string or a list of token ids.")

        self._id_checker.encode(tokens.ids)
        if tokens.skipped >= len(tokens.ids):
            raise OptionError("It has no token apart from the model's prompt. Give some text.")
        return tokens

    def _check_length(self, ids: list[int]) -> None:
        most = self._settings.most_tokens or traits.context_length(self._model)
        if most and len(ids) > most:
            raise OptionError(
                f"It has {len(ids):,} token ids, and the model embeds at most {most:,}. Give "
                "fewer, or give the text, which is cut to fit."
            )

    def _encode_text(self, text: str) -> Tokens:
        _check_text(text)
        as_chat = self._settings.as_chat
        if as_chat or (as_chat is None and self._tokenizer.chat_template):
            return Tokens(self._encode_as_chat(text))
        encoded = self._tokenize(self._settings.prompt + text, self._most_tokens)
        type_ids = encoded.get("token_type_ids") or []
        return Tokens(encoded["input_ids"], self._skipped, type_ids if any(type_ids) else None)

    def _tokenize(self, text: str, most: int, *, special: bool = True) -> Any:
        tokenizer = self._tokenizer
        if self._settings.lower_case and not isinstance(tokenizer, TokenizersBackend):
            text = text.lower()
        return tokenizer(text, truncation=True, max_length=most, add_special_tokens=special)

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        """It is loaded on first use, since token ids need none."""
        tokenizer = self._model.tokenizer
        if not (self._settings.lower_case and isinstance(tokenizer, TokenizersBackend)):
            return copy.deepcopy(tokenizer) if self._has_own_tokenizer else tokenizer
        # Inside the tokenizer, special tokens keep their case. `model.tokenizer` must not change.
        tokenizer = copy.deepcopy(tokenizer)
        backend = tokenizer.backend_tokenizer
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        return tokenizer

    @functools.cached_property
    def _most_tokens(self) -> int:
        if self._settings.most_tokens:
            return self._settings.most_tokens
        positions = traits.setting(self._model.config.get_text_config(), "max_position_embeddings")
        limits = (self._tokenizer.model_max_length, positions, sys.maxsize)
        return int(min(limit for limit in limits if limit and limit > 0))

    @functools.cached_property
    def _skipped(self) -> int:
        """How many tokens of a text are the prompt's, if the pooling leaves those out."""
        if self._pools_prompt or not self._settings.prompt:
            return 0
        ids = self._tokenize(self._settings.prompt, self._most_tokens)["input_ids"]
        has_ending = bool(ids) and ids[-1] in self._tokenizer.all_special_ids
        return len(ids) - has_ending

    def _encode_as_chat(self, text: str) -> list[int]:
        ids = self._chat_ids(text, self._most_tokens)
        keeps_ending = self._settings.chat_options.get("restore_suffix", True)
        if len(ids) < self._most_tokens or not keeps_ending:
            return ids
        # The cut must not take the template's ending, whose last token is often the one pooled.
        ending = self._chat_ending[-len(ids) :]
        return ids[: len(ids) - len(ending)] + ending

    def _chat_ids(self, text: str, most: int) -> list[int]:
        rendered = self._render(text, in_parts=self._takes_parts)
        return list(self._tokenize(rendered, most, special=False)["input_ids"])

    @functools.cached_property
    def _chat_ending(self) -> list[int]:
        """The tokens that the template puts after any text."""
        one = self._chat_ids("0", sys.maxsize)
        other = self._chat_ids("1 2 3 4", sys.maxsize)
        ending: list[int] = []
        for token, other_token in zip(reversed(one), reversed(other), strict=False):
            if token != other_token:
                return ending
            ending.insert(0, token)
        return []

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template wants a list of parts, as the files say or else as a trial shows."""
        if self._settings.chat_format != "auto":
            return self._settings.chat_format == "structured"
        sample = "a sample text"
        try:
            return sample not in self._render(sample, in_parts=False)
        except OptionError:
            return True

    def _render(self, text: str, *, in_parts: bool) -> str:
        settings = self._settings
        turns = [("system", settings.prompt)] if settings.prompt else []
        turns.append(("user", text))
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": said}] if in_parts else said}
            for role, said in turns
        ]
        options = settings.chat_options.items()
        variables = {name: value for name, value in options if name not in _NOT_FOR_TEMPLATES}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # A template can raise anything.
            raise OptionError(
                f"The model's chat template failed on it: {error} Give token ids instead."
            ) from error


def _is_id(item: object) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def _check_text(text: str) -> None:
    """Refuse text that a tokenizer would fail on, or would run out of memory for."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise OptionError("The text has half of a surrogate pair. Remove it.") from None
    if size > _MOST_BYTES:
        raise OptionError(
            f"The text has {format_size(size)}, and the limit is {format_size(_MOST_BYTES)}. "
            "Split it into shorter texts."
        )
