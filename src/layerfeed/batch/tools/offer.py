"""The tools that a request offers, and what it demands of the model."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from transformers.utils.chat_template_utils import get_json_schema

from layerfeed.batch.grammars.schemas import Schema
from layerfeed.common.errors import OptionError

NAMES = ("tools", "tool_choice", "parallel_tool_calls")
Tool = dict[str, Any]
_NAME = re.compile(r"[\w.-]{1,128}")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Offer:
    """Tools in OpenAI's form. If `named` is set, the model must call that one."""

    tools: list[Tool]
    needs_call: bool = False
    named: str | None = None
    allows_several: bool = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self | None:
        """Check the options in `NAMES`. None if there is no tool that the model may call."""
        tools = _parse_tools(options.get("tools"))
        choice = options.get("tool_choice")
        parallel = options.get("parallel_tool_calls")
        if tools and parallel not in (None, True, False):
            raise OptionError("parallel_tool_calls must be True or False.")
        allows_several = parallel is None or bool(parallel)

        if choice == "none":
            return None
        if choice in (None, "auto"):
            return cls(tools, allows_several=allows_several) if tools else None
        named = None if choice == "required" else _name_in(choice)
        if not tools:
            raise OptionError("tool_choice demands a call, but there are no tools. Give some.")
        offer = cls(tools, True, named, allows_several and named is None)
        if named is not None and named not in offer.schemas:
            raise OptionError(
                f"tool_choice names {named[:50]!r}, which is not among the tools. "
                f"Name one of: {', '.join(offer.schemas)[:200]}."
            )
        return offer

    @property
    def schemas(self) -> dict[str, Schema]:
        """The schema of each tool's arguments, by its name."""
        functions = (tool["function"] for tool in self.tools)
        return {each["name"]: each.get("parameters") or {} for each in functions}

    @property
    def is_strict(self) -> bool:
        """Whether any tool asks for its schema to be enforced."""
        return any(tool["function"].get("strict") for tool in self.tools)

    def callable_schemas(self) -> dict[str, Schema]:
        """For each tool that the model may call, the schema that a grammar holds it to."""
        schemas = {}
        for name, schema in self.schemas.items():
            if self.named in (None, name):
                lists_nothing = not schema or schema.get("properties") == {}
                is_bare = lists_nothing and not schema.get("required")
                schemas[name] = (_NO_ARGUMENTS if is_bare else {"type": "object"}) | schema
        return schemas


def _parse_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise OptionError("tools must be a list. For a single one, pass [tool].")
    parsed: dict[str, Tool] = {}
    for number, given in enumerate(tools):
        try:
            tool = _parse_tool(given)
        except OptionError as error:
            raise OptionError(f"tools[{number}] {error}") from None
        name = tool["function"]["name"]
        if name in parsed:
            raise OptionError(f"Two tools have the name {name!r}. Rename one.")
        parsed[name] = tool
    return list(parsed.values())


def _parse_tool(given: Any) -> Tool:
    """A tool in OpenAI's form, from that form, from its "function" or from a Python function."""
    try:
        tool = json.loads(json.dumps(get_json_schema(given) if callable(given) else given))
    except Exception as error:  # transformers has errors of its own for a function's docstring.
        raise OptionError(f"cannot be written as JSON: {error}. Correct it.") from None
    if isinstance(tool, dict) and "function" not in tool:
        kind = tool.pop("type", "function")
        tool = {"type": kind, "function": tool}
    function = tool["function"] if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type", "function") != "function":
        raise OptionError('must be {"type": "function", "function": {"name": ...}}.')
    name = function.get("name")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise OptionError('needs a "name" of letters, digits, "_", "." and "-".')
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise OptionError('must have the JSON schema of an object as its "parameters".')
    return {"type": "function", **tool}


def _name_in(choice: object) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise OptionError(
            'tool_choice must be "none", "auto", "required" or '
            '{"type": "function", "function": {"name": ...}}.'
        )
    return name
