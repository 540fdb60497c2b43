"""The ways in which models write the name and the arguments of a call.

Each reader is given the match of a call's start. It returns the calls that begin there and the
index at which they end, or raises `ValueError` if they are malformed.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from layerfeed.batch.grammars.schemas import Schema


class Call(NamedTuple):
    """A call as the model wrote it, which has not been checked."""

    name: Any
    arguments: Any


Found = tuple[list[Call], int]
Reader = Callable[[re.Match[str], Mapping[str, Schema]], Found]
_PYTHON_WORDS = ("True", "False", "None")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_END = "<tool_call|>"
_BARE_KEY = re.compile(r"([{,])\s*([^\s{}\[\],:]+)\s*:")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse, strict=False)  # Models break lines in strings.


def read_objects(start: re.Match[str], schemas: Mapping[str, Schema]) -> Found:
    """A JSON object that has the name and the arguments, or a list of those."""
    value, end = _JSON.raw_decode(start.string, start.end())
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            raise ValueError("A call is not an object")
        arguments = item.get("arguments", item.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments)
        calls.append(Call(item.get("name", item.get("tool_name")), arguments))
    return calls, end


def read_json(start: re.Match[str], schemas: Mapping[str, Schema]) -> Found:
    """Arguments in JSON, after the name."""
    arguments, end = _JSON.raw_decode(start.string, start.end())
    return [Call(start["name"], arguments)], end


def read_gemma(start: re.Match[str], schemas: Mapping[str, Schema]) -> Found:
    """Gemma 4's arguments, which are like JSON with bare keys and a special token for a quote."""
    end = start.string.index(_GEMMA_END, start.end())
    pieces = start.string[start.end() : end].split(_GEMMA_QUOTE)
    pieces[0::2] = [_BARE_KEY.sub(r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[1::2] = [json.dumps(piece) for piece in pieces[1::2]]
    return [Call(start["name"], _JSON.decode("".join(pieces)))], end


def tag_reader(pattern: str) -> Reader:
    """A reader of arguments that each match this pattern, with a `key` and a `value`."""
    tag = re.compile(rf"\s*{pattern}", re.DOTALL)

    def read_tags(start: re.Match[str], schemas: Mapping[str, Schema]) -> Found:
        properties = schemas.get(start["name"], {}).get("properties")
        arguments = {}
        end = start.end()
        while match := tag.match(start.string, end):
            schema = properties.get(match["key"]) if isinstance(properties, dict) else None
            arguments[match["key"]] = _typed(match["value"], set(_types_of(schema)))
            end = match.end()
        return [Call(start["name"], arguments)], end

    return read_tags


def _typed(text: str, types: set[str]) -> object:
    """The value of an argument. A string has no quotes, so only its schema tells "7" from 7."""
    word = text.strip()
    if "string" in types:
        return None if "null" in types and word in ("null", "None") else text
    try:
        return _JSON.decode(word)
    except ValueError:
        pass
    try:  # Some templates teach the model Python's way, as in {'dry': True}.
        return ast.literal_eval(word) if word.startswith(("[", "{", *_PYTHON_WORDS)) else text
    except (MemoryError, SyntaxError, ValueError):
        return text


def _types_of(schema: object) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    declared = schema.get("type")
    yield from map(str, declared if isinstance(declared, list) else [declared])
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            for choice in schema[keyword]:
                yield from _types_of(choice)
