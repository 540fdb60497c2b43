"""From what users give to token ids, and back to text."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, cast

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel

CONTEXT_TOKENS = 4  # The end of a prompt decides whether what follows keeps a leading space.
Message = dict[str, Any]


def check_model(model: PreTrainedModel) -> None:
    """Refuse a model that is not streamed, or that does not continue text."""
    if not hasattr(model, "feed"):
        raise OptionError("The model must come from layerfeed.AutoModel.from_pretrained.")
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise OptionError(
            f"{type(model).__name__} does not generate text from text. "
            "Call it from Python, through layerfeed.AutoModel."
        )


def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    """The text of these tokens, with its spaces as they are and no special tokens."""
    return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def encode_each(model: StreamedModel, prompts: object, name: str) -> list[list[int]]:
    """Encode a list of prompts. `name` is what an error calls the list, such as "texts"."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        singular = name.removesuffix("s")
        raise OptionError(f"{name} must be a list. For a single one, pass [{singular}].")
    encoded = []
    for number, prompt in enumerate(prompts):
        try:
            encoded.append(encode(model, prompt))
        except OptionError as error:
            raise OptionError(f"{name}[{number}]: {error}") from None
    return encoded


def encode(model: StreamedModel, prompt: object) -> list[int]:
    """The token ids of a text, a list of chat messages, or a list of token ids."""
    if hasattr(prompt, "tolist"):  # A tensor or an array.
        prompt = prompt.tolist()
    if isinstance(prompt, str):
        ids = _tokenize(model.tokenizer, prompt, add_special_tokens=True)
    elif not isinstance(prompt, list | tuple):
        raise OptionError("Give a string, a list of messages or a list of token ids.")
    elif all(isinstance(item, Integral) and not isinstance(item, bool) for item in prompt):
        ids = [int(item) for item in prompt]
    else:
        messages = [_plain_message(item) for item in prompt]
        ids = _encode_chat(model.tokenizer, messages)

    if not ids:
        raise OptionError("It is empty. Give some text.")
    embedding = cast(Tensor, model.get_input_embeddings().weight)
    size = len(embedding)
    if min(ids) < 0 or max(ids) >= size:
        raise OptionError(f"It has a token id outside 0 to {size - 1}. Use this model's tokenizer.")
    return ids


def _tokenize(
    tokenizer: PreTrainedTokenizerBase, text: str, *, add_special_tokens: bool
) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError("The text has half of a surrogate pair. Remove it.") from None
    encoding = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
    return list(encoding["input_ids"])


def _plain_message(message: object) -> Message:
    """A message as chat templates expect it: its content is one string, and no field is None."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise OptionError('Each message must be an object with a "role" and a "content".')
    fields = {key: value for key, value in message.items() if value is not None}
    if "tool_calls" in fields:
        fields.setdefault("content", "")

    content = fields.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        fields["content"] = "\n".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise OptionError(
            'A message\'s "content" must be text. Images and audio are not supported.'
        )
    return fields


def _is_text_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def _encode_chat(tokenizer: PreTrainedTokenizerBase, messages: list[Message]) -> list[int]:
    if not tokenizer.chat_template:
        raise OptionError("The model has no chat template. Give plain text, and not messages.")
    if "developer" not in str(tokenizer.chat_template):
        messages = [_developer_as_system(message) for message in messages]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:
        raise OptionError(f"The model's chat template refuses these messages: {error}") from None
    return _tokenize(tokenizer, str(text), add_special_tokens=False)


def _developer_as_system(message: Message) -> Message:
    """Give the system role its older name. OpenAI now calls it "developer"."""
    if message["role"] == "developer":
        return message | {"role": "system"}
    return message
