"""The forms that a row of training data may have, which are those of TRL's SFT datasets."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from layerfeed.batch.tokens.messages import Message, parse_message, strings_in
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size

COLUMNS = ("messages", "prompt", "completion", "text", "tools", "chat_template_kwargs")
_FORMS = (("messages",), ("prompt", "completion"), ("text",))
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_BYTES = 16_000_000  # Tokenizing takes up to 100 times the memory of the text.
_MOST_COLUMNS_SHOWN = 10
_SHAREGPT = (
    'It is in ShareGPT\'s form. Put the turns in "messages", with "role" for "from", "content" for '
    '"value", "user" for "human" and "assistant" for "gpt".'
)
_ALPACA = (
    'It is in Alpaca\'s form. Give "messages": one from the "user" with the instruction and the '
    'input, and one from the "assistant" with the output.'
)


class PlainRow(NamedTuple):
    """Text that no chat template touches. A row of `text` is a completion with no prompt."""

    prompt: str
    completion: str


class ChatRow(NamedTuple):
    """A chat, the indices of the messages that are `trained` on, and the template's variables."""

    messages: list[Message]
    trained: list[int]
    variables: dict[str, Any]


class TrainingColumns:
    """Tells the header of a CSV file."""

    def fits(self, columns: Collection[str]) -> bool:
        return _form_among(columns) is not None

    def columns_among(self, columns: Collection[str], label: str) -> dict[str, str]:
        if not self.fits(columns):
            raise OptionError(f"{label}: {_no_form(columns)}")
        return {column: column for column in columns if column in COLUMNS}


def parse_row(cells: Mapping[str, Any]) -> PlainRow | ChatRow:
    """A row in the first form that it has. Public datasets often have others beside that one."""
    given = {name: cell for name, cell in cells.items() if cell is not None}
    if given.get("messages") == "":  # A CSV has no other way to leave it out.
        del given["messages"]
    if given.get("messages") == [] and _form_among(given.keys() - {"messages"}):
        del given["messages"]
    if given.get("completion") == "" and given.get("text"):
        del given["completion"]
    form = _form_among(given)
    if form is None:
        raise OptionError(_no_form(given))

    row: PlainRow | ChatRow
    if form == ("messages",):
        row = _chat_row([], _list_in(given, "messages"), given)
    elif form == ("text",):
        row = _plain_row("", given, "text")
    elif isinstance(given["prompt"], list) and isinstance(given["completion"], list):
        row = _chat_row(_list_in(given, "prompt"), _list_in(given, "completion"), given)
    elif isinstance(given["prompt"], str) and isinstance(given["completion"], str):
        row = _plain_row(given["prompt"], given, "completion")
    else:
        raise OptionError(
            'Its "prompt" and "completion" must both be strings, or both be lists of messages.'
        )
    _check_text(row)
    return row


def without_nulls(value: Any) -> Any:
    """A value from Parquet, where each object has the fields of all the others in its column."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's map.
        return dict(value)
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _form_among(columns: Collection[str]) -> tuple[str, ...] | None:
    return next((form for form in _FORMS if all(name in columns for name in form)), None)


def _no_form(columns: Collection[str]) -> str:
    if "conversations" in columns:
        return _SHAREGPT
    if "instruction" in columns and "output" in columns:
        return _ALPACA
    shown = ", ".join(repr(column[:50]) for column in list(columns)[:_MOST_COLUMNS_SHOWN])
    return (
        f'It has {shown or "no values"}. Give it "messages", or "prompt" and "completion", '
        'or "text".'
    )


def _plain_row(prompt: str, cells: Mapping[str, Any], column: str) -> PlainRow:
    completion = cells[column]
    if not isinstance(completion, str):
        raise OptionError(f'Its "{column}" must be a string.')
    if not completion.strip():
        raise OptionError(f'Its "{column}" is empty. Give one, or remove the row.')
    for name in ("tools", "chat_template_kwargs"):
        if _decoded(cells.get(name), name):
            raise OptionError(f'Only a chat template takes "{name}". Give the row as messages.')
    return PlainRow(prompt, completion)


def _chat_row(prompt: list[Any], completion: list[Any], cells: Mapping[str, Any]) -> ChatRow:
    messages = []
    trained = []
    for index, item in enumerate([*prompt, *completion]):
        try:
            message = _message(item)
            is_trained = _takes_loss(message) and index >= len(prompt)
            if is_trained:
                _check_reply(message)
                trained.append(index)
        except OptionError as error:
            raise OptionError(f"Message {index + 1}: {error}") from None
        messages.append(message)
    if not trained:
        part = 'Its "completion"' if prompt else "It"
        raise OptionError(
            f'{part} has no message of the "assistant" to train on. Add one, or remove the row.'
        )
    return ChatRow(messages, trained, _variables(cells))


def _message(item: object) -> Message:
    if isinstance(item, dict) and "from" in item and "role" not in item:
        raise OptionError(_SHAREGPT)
    if isinstance(item, dict) and item.get("content") is None and item.get("tool_calls") is None:
        raise OptionError('It has no "content". Give it some, or "tool_calls".')
    message = parse_message(item)
    if message["role"] not in _ROLES:
        raise OptionError(
            f"The role {message['role'][:50]!r} is unknown. Use one of {', '.join(_ROLES)}."
        )
    if "function_call" in message:
        raise OptionError('Chat templates do not know "function_call". Give it in "tool_calls".')
    return message


def _takes_loss(message: Message) -> bool:
    """Whether a message is trained on. Its weight is taken out, since no template should see it."""
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise OptionError('Its "weight" must be 0 or 1.')
    return bool(weight) and message["role"] == "assistant"


def _check_reply(message: Message) -> None:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    if "tool_calls" not in message and not "".join(texts).strip():
        raise OptionError('The assistant says nothing. Give it content, or "weight": 0.')


def _variables(cells: Mapping[str, Any]) -> dict[str, Any]:
    variables = _decoded(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise OptionError('Its "chat_template_kwargs" must be an object.')
    if "tools" in variables:
        raise OptionError('Its "chat_template_kwargs" has "tools". Give them as a column.')
    tools = _list_in(cells, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise OptionError('Its "tools" must be a list of objects.')
    return variables | {"tools": tools} if tools else variables


def _list_in(cells: Mapping[str, Any], column: str) -> list[Any]:
    items = _decoded(cells.get(column), column)
    if items is None:
        return []
    if not isinstance(items, list):
        raise OptionError(f'Its "{column}" must be a list of objects.')
    return [_decoded(item, column) for item in items]


def _decoded(cell: object, column: str) -> object:
    """CSV, and Parquet whose objects differ in their fields, hold lists and objects as JSON."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell.strip() or "null")
    except ValueError:
        raise OptionError(
            f'Its "{column}" has text that is not JSON. Give objects, or their JSON.'
        ) from None


def _check_text(row: PlainRow | ChatRow) -> None:
    try:
        size = len("".join(strings_in(list(row))).encode())
    except UnicodeEncodeError:
        raise OptionError("It has half of a surrogate pair. Remove that.") from None
    if size > _MOST_BYTES:
        raise OptionError(f"It has {format_size(size)} of text. Split it into shorter rows.")
