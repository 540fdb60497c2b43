"""OpenAI's and vLLM's names for options, which batch files and Ray take."""

from collections.abc import Mapping
from typing import Any

from layerfeed.common.errors import OptionError

_GUIDED = {"guided_json": "json_schema", "guided_regex": "regex", "guided_choice": "choices"}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices"}
_ANY_OBJECT = {"type": "object"}
FORMAT_NAMES = ("response_format", "structured_outputs", *_GUIDED)


def with_own_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields, none of which is None, with these names replaced by `generate_batch`'s."""
    own = {name: value for name, value in fields.items() if name not in FORMAT_NAMES}
    formats = [(name, fields[alias]) for alias, name in _GUIDED.items() if alias in fields]
    formats += [(name, own.pop(name)) for name in _GUIDED.values() if name in own]
    if "response_format" in fields:
        formats += _from_response_format(fields["response_format"])
    if "structured_outputs" in fields:
        formats += _from_structured_outputs(fields["structured_outputs"])
    if len(formats) > 1:
        raise OptionError("A reply can follow only one schema, regex or list of choices. Keep one.")
    own.update(formats)

    # A chat has a flag and a number, where a completion has the number alone.
    alternatives = own.pop("top_logprobs", 0)
    if own.get("logprobs") is True:
        own["logprobs"] = alternatives
    elif alternatives != 0:
        raise OptionError('"top_logprobs" needs "logprobs": true. Add that.')
    elif own.get("logprobs") is False:
        own["logprobs"] = None
    return own


def _from_response_format(given: object) -> list[tuple[str, object]]:
    fields = given if isinstance(given, Mapping) else {}
    if fields.get("type") == "text":
        return []
    if fields.get("type") == "json_object":  # llama.cpp's clients put a schema beside the type.
        return [("json_schema", fields.get("schema") or _ANY_OBJECT)]
    if fields.get("type") != "json_schema":
        raise OptionError(
            'response_format must have the "type" "text", "json_object" or "json_schema".'
        )
    wrapper = fields.get("json_schema")
    schema = wrapper.get("schema") if isinstance(wrapper, Mapping) else None
    if schema is None:
        raise OptionError(
            'response_format has no schema. Write it as {"type": "json_schema", '
            '"json_schema": {"name": ..., "schema": ...}}.'
        )
    return [("json_schema", schema)]


def _from_structured_outputs(given: object) -> list[tuple[str, object]]:
    rule = 'structured_outputs must be an object with "json", "json_object", "regex" or "choice"'
    if not isinstance(given, Mapping):
        raise OptionError(f"{rule}.")
    formats: list[tuple[str, object]] = []
    for name, value in given.items():
        if value is None or value is False:
            continue
        if name == "json_object":
            formats.append(("json_schema", _ANY_OBJECT))
        elif name in _STRUCTURED:
            formats.append((_STRUCTURED[name], value))
        else:
            raise OptionError(f"{rule}. Remove {str(name)[:50]!r}.")
    return formats
