"""The options of `layerfeed batch` that say what to ask of each row of a table."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerfeed.cli import arguments
from layerfeed.common.errors import OptionError

if TYPE_CHECKING:
    from layerfeed.batch.jobs.tables.question import Question

_OTHERS = ("system", "raw", "max_new_tokens", "json_schema", "choices", "regex", "seed")


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("tables")
    add = group.add_argument
    add("--prompt", metavar="TEXT", help="what to ask of each row, with {column} for its cells")
    add("--raw", action="store_true", help="skip the chat template")
    arguments.add_reply(add, default_tokens=256)

    add_one = group.add_mutually_exclusive_group().add_argument
    add_one("--json-schema", metavar="FILE", help="each reply is JSON that fits this schema")
    add_one("--choices", nargs="+", metavar="TEXT", help="each reply is one of these")
    add_one("--regex", metavar="PATTERN", help="each reply matches this")


def take_question(options: dict[str, Any], *, has_prompt: bool) -> "Question":
    """Remove these options, which are an error without `--prompt`."""
    from layerfeed.batch.jobs.tables.question import Question

    given = {name: options.pop(name) for name in (*_OTHERS, *arguments.SAMPLING) if name in options}
    if given and not has_prompt:
        flag = "--" + next(iter(given)).replace("_", "-")
        raise OptionError(
            f"{flag} is for a table, and needs --prompt. A file of requests has its settings in "
            "the body of each."
        )
    return Question(
        system=given.get("system"),
        is_raw=given.get("raw", False),
        max_new_tokens=given.get("max_new_tokens"),
        json_schema=_read_schema(given["json_schema"]) if "json_schema" in given else None,
        choices=given.get("choices"),
        regex=given.get("regex"),
        seed=given.get("seed"),
        sampling={name: given[name] for name in arguments.SAMPLING if name in given},
    )


def _read_schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise OptionError(
            f"Cannot read the schema {path[:200]!r}: {error.strerror}. Give --json-schema the name "
            "of a file on this machine."
        ) from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(schema, dict):
        raise OptionError(f'{path} must hold a JSON object, such as {{"type": "object"}}.')
    return schema
