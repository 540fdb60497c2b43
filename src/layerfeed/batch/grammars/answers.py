"""From a JSON schema, a regular expression or a list of choices to a rule of a grammar."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from layerfeed.batch.grammars.schemas import json_rule, parse_schema
from layerfeed.common.errors import OptionError

NAMES = ("json_schema", "regex", "choices")


class Answer(NamedTuple):
    """The answers that are allowed: what a message calls them, and their rule in Lark."""

    name: str
    rule: str


def parse_answer(options: Mapping[str, Any]) -> Answer | None:
    """Check the option among `NAMES` that is given. None if the answer is free."""
    given = [name for name in NAMES if options.get(name) is not None]
    if len(given) > 1:
        raise OptionError(f"A reply cannot follow both {given[0]} and {given[1]}. Remove one.")
    if "json_schema" in given:
        return Answer("JSON schema", json_rule(parse_schema(options["json_schema"])))
    if "regex" in given:
        return Answer("regex", _regex_rule(options["regex"]))
    if "choices" in given:
        return Answer("list of choices", _choices_rule(options["choices"]))
    return None


def quoted(text: str) -> str:
    """The text as a literal in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _regex_rule(regex: object) -> str:
    if not (isinstance(regex, str) and regex):
        raise OptionError('regex must be a regular expression in a string, such as "[0-9]+".')
    from layerfeed.batch.grammars.compiler import regex_in_lark

    return regex_in_lark(regex)


def _choices_rule(choices: Any) -> str:
    if hasattr(choices, "tolist"):
        choices = choices.tolist()
    is_list = isinstance(choices, list | tuple) and len(choices) > 0
    if not (is_list and all(isinstance(choice, str) and choice for choice in choices)):
        raise OptionError("choices must be a list of one or more strings, none of them empty.")
    return " | ".join(quoted(choice) for choice in choices)
