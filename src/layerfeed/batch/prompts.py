"""From what users give to token ids, and back to text."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from layerfeed.common.errors import OptionError

CONTEXT_TOKENS = 4  # The end of a prompt decides whether what follows keeps a leading space.


def check_model(model: Any) -> None:
    if not hasattr(model, "feed"):
        raise OptionError("The model must come from layerfeed.AutoModel.from_pretrained.")
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise OptionError(
            f"{type(model).__name__} does not generate text from text. "
            "Call it from Python, through layerfeed.AutoModel."
        )


def decode(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def encode_each(model: Any, items: Any, name: str) -> list[list[int]]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise OptionError(f"{name} must be a list. For a single one, pass [{name[:-1]}].")
    encoded = []
    for number, item in enumerate(items):
        try:
            encoded.append(encode(model, item))
        except OptionError as error:
            raise OptionError(f"{name}[{number}]: {error}") from None
    return encoded


def encode(model: Any, prompt: Any) -> list[int]:
    """Text, a list of chat messages, or a list of token ids."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str):
        ids = _tokenize(model.tokenizer, prompt, add_special_tokens=True)
    elif not isinstance(prompt, list | tuple):
        raise OptionError("Give a string, a list of messages or a list of token ids.")
    elif all(isinstance(item, Integral) and not isinstance(item, bool) for item in prompt):
        ids = list(map(int, prompt))
    else:
        ids = _encode_chat(model.tokenizer, list(map(_plain_message, prompt)))
    if not ids:
        raise OptionError("It is empty. Give some text.")
    if not 0 <= min(ids) <= max(ids) < (size := len(model.get_input_embeddings().weight)):
        raise OptionError(f"It has a token id outside 0 to {size - 1}. Use this model's tokenizer.")
    return ids


def _tokenize(tokenizer: Any, text: str, *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError("The text has half of a surrogate pair. Remove it.") from None
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


def _plain_message(message: Any) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise OptionError('Each message must be an object with a "role" and a "content".')
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content", "" if "tool_calls" in fields else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") if part.get("type") == "text" else None for part in content]
        content = "\n".join(map(str, texts)) if {*map(type, texts)} <= {str} else None
    if not isinstance(content, str):
        raise OptionError(
            'A message\'s "content" must be text. Images and audio are not supported.'
        )
    return fields | {"content": content}


def _encode_chat(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    if not tokenizer.chat_template:
        raise OptionError("The model has no chat template. Give plain text, and not messages.")
    if "developer" not in str(tokenizer.chat_template):  # OpenAI's newer name for the same role.
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:
        raise OptionError(f"The model's chat template refuses these messages: {error}") from None
    return _tokenize(tokenizer, text, add_special_tokens=False)
