"""The tokens of texts that are to be scored, of which some have a context that is not."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from layerfeed.batch.rows import shared_length
from layerfeed.batch.tokens.prompts import PromptEncoder, encode_list
from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel


class Scored(NamedTuple):
    ids: list[int]
    first_scored: int


def encode_for_scoring(model: StreamedModel, encoder: PromptEncoder, texts: object) -> list[Scored]:
    def encode(text: Any) -> Scored:
        if _is_pair(text):
            return _encode_pair(model, encoder, *text)
        return Scored(encoder.encode(text).ids, 1)

    return encode_list(texts, "texts", encode)


def _is_pair(text: object) -> bool:
    """Two token ids, or two messages, are one text."""
    if not (isinstance(text, tuple) and len(text) == 2):
        return False
    return not any(isinstance(part, Integral | Mapping) for part in text)


def _encode_pair(
    model: StreamedModel, encoder: PromptEncoder, context: Any, continuation: Any
) -> Scored:
    is_blank = hasattr(context, "__len__") and not len(context)
    context_ids = [] if is_blank else encoder.encode(context).ids
    if isinstance(context, str) and isinstance(continuation, str):
        # As one text, since that is how the model has seen it. A token that reaches across the
        # joint belongs to the continuation.
        ids = encoder.encode(context + continuation).ids
        if is_blank:
            context_ids = model.tokenizer("")["input_ids"]
    elif isinstance(continuation, str):
        own = model.tokenizer(continuation, add_special_tokens=False, verbose=False)["input_ids"]
        ids = context_ids + own
    elif _is_chat(continuation):
        if not _is_chat(context):
            raise OptionError("Messages can continue only messages. Give both in the same form.")
        ids = encoder.encode([*context, *continuation]).ids
    else:
        ids = context_ids + encoder.encode(continuation).ids

    first_scored = shared_length(context_ids, ids)
    if first_scored == len(ids):
        raise OptionError("The continuation is empty. Give some text to score.")
    return Scored(ids, first_scored) if first_scored else Scored([_start_of_text(model), *ids], 1)


def _is_chat(text: object) -> bool:
    return isinstance(text, list | tuple) and any(isinstance(item, Mapping) for item in text)


def _start_of_text(model: StreamedModel) -> int:
    """A first token needs one before it to be scored."""
    tokenizer = model.tokenizer
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise OptionError("The context has no token of its own, and the model needs one. Lengthen it.")
