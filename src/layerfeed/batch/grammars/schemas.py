"""JSON schemas: the forms that users give them in, and the JSON that a model may write for one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from layerfeed.common.errors import OptionError

Schema = dict[str, Any]
# JSON has the spaces of `json.dumps` and no others, so that a model cannot ramble in whitespace,
# and the grammar can force the keys.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = "x-guidance"
_OPENS_OBJECT = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"),
}
_ABOUT_KEYS = {"properties", "required", *_OPENS_OBJECT}


def parse_schema(schema: Any) -> Schema:
    """A schema as a dict, from one, from JSON text or from a pydantic class."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, str | Mapping):
        raise OptionError("The JSON schema must be a dict, JSON text or a pydantic class.")
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
        parsed = json.loads(text)
    except (RecursionError, TypeError, ValueError) as error:
        raise OptionError(f"The JSON schema is not valid JSON: {error}. Correct it.") from None
    if not isinstance(parsed, dict):
        raise OptionError('The JSON schema must be an object, such as {"type": "string"}.')
    return parsed


def json_rule(schema: Schema) -> str:
    """The rule in Lark for JSON on one line that this schema accepts."""
    try:
        if not any(_joins_schemas(part) for part in _parts_of(schema)):
            schema = json.loads(json.dumps(schema))
            for part in _parts_of(schema):
                _forbid_other_keys(part)
    except RecursionError:
        raise OptionError("The JSON schema is nested too deeply. Simplify it.") from None
    own_options = schema.get(_OPTIONS)
    options = _ONE_LINE | own_options if isinstance(own_options, dict) else _ONE_LINE
    return f"%json {json.dumps(schema | {_OPTIONS: options})}"


def _parts_of(schema: object) -> Iterator[Schema]:
    """The schema, and all the schemas within it."""
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(keyword), dict):
            inner += schema[keyword].values()
    for keyword in ("anyOf", "prefixItems"):
        if isinstance(schema.get(keyword), list):
            inner += schema[keyword]
    for each in inner:
        yield from _parts_of(each)


def _joins_schemas(schema: Schema) -> bool:
    """Whether the keys of one object may be listed in several places."""
    if schema.keys() & {"allOf", "oneOf"}:
        return True
    return bool(schema.keys() & {"$ref", "anyOf"} and schema.keys() & _ABOUT_KEYS)


def _forbid_other_keys(schema: Schema) -> None:
    """JSON Schema allows keys that it does not list, and small models invent them without end."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return
    lists_all = all(isinstance(key, str) and key in properties for key in required)
    if lists_all and not schema.keys() & _OPENS_OBJECT:
        schema["additionalProperties"] = False
