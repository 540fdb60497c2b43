"""Checking chat messages, as OpenAI's clients, Arrow and NumPy write them."""

from collections.abc import Iterator, Mapping
from typing import Any

from layerfeed.common.errors import OptionError

Message = dict[str, Any]
_TEXT_TYPES = ("text", "input_text", "output_text")


def parse_message(message: object) -> Message:
    """A message of plain Python values, whose content is a string or a list of text parts.

    Fields that are None are dropped, since templates test whether a field is there, and a table
    gives every message the fields of all the others.
    """
    fields = _plain(message)
    if not (isinstance(fields, dict) and isinstance(fields.get("role"), str)):
        raise OptionError('Each message must be an object with a "role" and a "content".')
    fields = _without_none(fields)
    if "tool_calls" in fields:
        fields.setdefault("content", "")
        calls = _parse_calls(fields.pop("tool_calls"))
        if calls:
            fields["tool_calls"] = calls
    fields["content"] = _parse_content(fields.get("content"))
    return fields


def text_parts(*texts: str) -> list[Message]:
    """Content in the form of a list of parts."""
    return [{"type": "text", "text": text} for text in texts]


def strings_in(value: object) -> Iterator[str]:
    """Every string in a message or a list of them, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def _plain(value: object) -> object:
    """The value with lists in place of arrays and tuples, and dicts in place of other mappings."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _without_none(fields: Message) -> Message:
    return {key: value for key, value in fields.items() if value is not None}


def _parse_content(content: object) -> str | list[Message]:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return text_parts(*(part["text"] for part in content)) or ""
    raise OptionError('A message\'s "content" must be text. Images and audio are not supported.')


def _is_text_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str)


def _parse_calls(calls: object) -> list[Message]:
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise OptionError('A message\'s "tool_calls" must be a list of objects.')
    return [_without_none(call) for call in calls]
