"""Giving messages to a chat template in the form that it expects.

Templates differ. Some take a message's content as a string and some as a list of parts, and the
same goes for a tool call's arguments as an object or as JSON. Given the other form, most raise no
error: they leave the text out, or write it escaped. So each form is tried on a sample chat first.
"""

import functools
import inspect
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from layerfeed.batch.tokens.messages import Message, text_parts
from layerfeed.batch.tools.arguments import Call
from layerfeed.batch.tools.formats import CallFormat, find_format
from layerfeed.common.errors import OptionError

log = logging.getLogger("layerfeed")
_WORD = "quokka"
_MOST_ROLES = 16
_QUESTION = "Hello"
# Each has a backslash, which is doubled if the template merely dumps the list that holds it.
_FIRST = rf"{_WORD}\first"
_SECOND = rf"{_WORD}\second"
_ARGUMENTS = {"animal": _WORD}
_CALL_ID = "call12345"  # Mistral's templates insist on nine letters and digits.
_PROPERTIES = {"animal": {"type": "string", "description": "Its name."}}
_FUNCTION = {
    "name": "find",
    "description": f"Find a {_WORD}.",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["animal"]},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
# transformers gives these to the template itself, or has an argument of this name further in.
_OWN_VARIABLES = {"messages", "conversations", "sanitize_control_tokens"}
# The word alone may be prose. In the text of a dict of templates, quotes may be escaped.
_QUOTED_DEVELOPER = re.compile(r"""["']developer\\?["']""")


@dataclass(frozen=True)
class _ContentForms:
    """The forms in which the text of one role reaches the prompt."""

    string: bool
    one_part: bool
    several_parts: bool


@dataclass(frozen=True)
class _ArgumentForms:
    """What the template does with the arguments of a tool call."""

    writes_json_as_it_is: bool
    takes_object: bool
    refuses_object: bool


class ChatTemplate:
    """A tokenizer's chat template, with what has been learned of the forms that it takes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise OptionError("The model has no chat template. Give plain text, and not messages.")
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)
        self._forms_of_role: dict[str, _ContentForms] = {}
        self._has_tried_text_beside_call = False

    def encode(
        self, messages: list[Message], *, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> list[int]:
        """The token ids of a chat. The template's `variables` may include its "tools"."""
        fitted = [self.fit(message) for message in messages]
        encoding = self._apply(
            fitted,
            add_generation_prompt=add_generation_prompt,
            tokenize=True,  # Some tokenizers' own classes have another default.
            return_dict=True,
            tokenizer_kwargs={"verbose": False},
            **variables,
        )
        return list(encoding["input_ids"])

    def write(
        self, fitted: list[Message], *, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        """The text that `encode` tokenizes, for messages that have been through `fit`."""
        text = self._apply(
            fitted, add_generation_prompt=add_generation_prompt, tokenize=False, **variables
        )
        return str(text)

    def has_variable(self, name: str) -> bool:
        """Whether the template mentions this name."""
        return name in self._source

    def check_variable(self, name: str) -> None:
        """Refuse a name that would replace the template, or change how it is tokenized."""
        if name in self._reserved_names:
            raise OptionError(
                f"chat_template_kwargs cannot set {name!r}, which is the tokenizer's. Remove it."
            )

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        """How the model writes a tool call, if that is known. It must be one that takes tools."""
        question = self._sample_message("user")
        prompt = self.render([question], tools=_TOOLS)
        if prompt is None or _WORD not in prompt:
            raise OptionError(
                "The model's chat template leaves out tools, so the model would not see them. "
                "Remove the tools, or use a model that was made for them."
            )
        # `_fit_arguments` would warn of calls that the template leaves out, and there are none yet.
        calls = (self._sample_call(form) for form in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        chat = next(
            filter(None, (self.render([question, call], tools=_TOOLS) for call in calls)), ""
        )
        # Instructions have examples of calls, so only what follows the question counts.
        if chat.startswith(prompt):
            written = chat.removeprefix(prompt)
        else:
            written = chat.rpartition(_QUESTION)[2]
        return find_format(Call("find", _ARGUMENTS), written, prompt + self._source)

    def fit(self, message: Message) -> Message:
        """The message in the forms that the template takes. A form that works is left as it is."""
        role = self.name_of_role(message["role"])
        fitted = message | {"role": role, "content": self._fit_content(role, message["content"])}
        if "tool_calls" in message:
            fitted["tool_calls"] = [self._fit_call(call) for call in message["tool_calls"]]
            if _has_text(message["content"]):
                self._try_text_beside_call()
        return fitted

    def name_of_role(self, role: str) -> str:
        """OpenAI now calls the system "developer", which most templates do not know."""
        if role == "developer" and not _QUOTED_DEVELOPER.search(self._source):
            return "system"
        return role

    def render(self, messages: list[Message], **variables: Any) -> str | None:
        """The prompt for exactly these messages, or None if the template raises."""
        try:
            prompt = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception:
            return None
        return str(prompt)

    def _apply(self, fitted: list[Message], /, **arguments: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(fitted, **arguments)
        except MemoryError:
            raise
        except Exception as error:
            reason = f"The model's chat template refuses these messages: {error}"
            raise OptionError(reason) from None

    @functools.cached_property
    def _reserved_names(self) -> set[str]:
        names = {*_OWN_VARIABLES, *self._tokenizer.special_tokens_map}
        for kind in (PreTrainedTokenizerBase, type(self._tokenizer)):
            names.update(inspect.signature(kind.apply_chat_template).parameters)
        return names - {"documents"}  # These only go to the template.

    def _fit_content(self, role: str, content: str | list[Message]) -> str | list[Message]:
        forms = self._content_forms(role)
        if isinstance(content, str):
            return text_parts(content) if forms.one_part and not forms.string else content
        if forms.several_parts:
            return content
        text = "\n".join(part["text"] for part in content)
        return text_parts(text) if forms.one_part else text

    def _fit_call(self, call: Message) -> Message:
        if isinstance(call.get("function"), dict):
            return call | {"function": self._fit_call(call["function"])}
        if "arguments" not in call:
            return call
        return call | {"arguments": self._fit_arguments(call["arguments"])}

    def _fit_arguments(self, arguments: object) -> object:
        forms = self._argument_forms
        if not isinstance(arguments, str):
            if forms.refuses_object and forms.writes_json_as_it_is:
                return json.dumps(arguments, ensure_ascii=False, default=str)
            return arguments
        if not forms.takes_object:
            return arguments
        try:
            return json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            if forms.writes_json_as_it_is:
                return arguments
        raise OptionError('The "arguments" of a tool call are not valid JSON. Correct them.')

    def _content_forms(self, role: str) -> _ContentForms:
        forms = self._forms_of_role.get(role)
        if forms is None:
            if len(self._forms_of_role) >= _MOST_ROLES:  # A server's clients may invent any number.
                self._forms_of_role.clear()
            forms = self._forms_of_role[role] = self._try_content(role)
        return forms

    def _try_content(self, role: str) -> _ContentForms:
        contents = (_FIRST, text_parts(_FIRST), text_parts(_FIRST, _SECOND))
        prompts = [self.render(self._sample_chat(role, content)) for content in contents]
        if _all_leave_it_out(prompts):
            _warn_of_loss(f"the messages of the role {role[:50]!r}")
        from_string, from_one, from_two = (prompt or "" for prompt in prompts)
        return _ContentForms(
            string=_WORD in from_string,
            one_part=_FIRST in from_one,
            several_parts=_FIRST in from_two and _SECOND in from_two,
        )

    @functools.cached_property
    def _argument_forms(self) -> _ArgumentForms:
        as_json = json.dumps(_ARGUMENTS, separators=(",", ":"))
        question = self._sample_message("user")
        prompts = [self.render([question, self._sample_call(a)]) for a in (_ARGUMENTS, as_json)]
        if _all_leave_it_out(prompts):
            _warn_of_loss("tool calls")
        from_object, from_json = (prompt or "" for prompt in prompts)
        return _ArgumentForms(
            writes_json_as_it_is=as_json in from_json,
            takes_object=_WORD in from_object and repr(_ARGUMENTS) not in from_object,
            refuses_object=prompts[0] is None,
        )

    def _try_text_beside_call(self) -> None:
        if self._has_tried_text_beside_call:
            return
        self._has_tried_text_beside_call = True
        question, call, result = self._sample_chat("tool", "Done")
        call |= self._sample_message("assistant", _WORD)
        if _all_leave_it_out([self.render([question, call, *rest]) for rest in ([], [result])]):
            _warn_of_loss("the words beside a tool call")

    def _sample_chat(self, role: str, content: object) -> list[Message]:
        """A chat that any template should accept, in which one message has this content."""
        message = {"role": role, "content": content}
        if role == "user":
            return [message]
        question = self._sample_message("user")
        if role in ("system", "developer"):
            return [message, question]
        if role == "assistant":
            return [question, message, question]
        call = self._sample_call(self._fit_arguments('{"animal": "any"}'))
        return [question, call, message | {"tool_call_id": _CALL_ID, "name": "find"}]

    def _sample_message(self, role: str, text: str = _QUESTION) -> Message:
        return {"role": role, "content": self._fit_content(role, text)}

    def _sample_call(self, arguments: object) -> Message:
        function = {"name": "find", "arguments": arguments}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return self._sample_message("assistant", "") | {"tool_calls": [call]}


def _has_text(content: str | list[Message]) -> bool:
    parts = text_parts(content) if isinstance(content, str) else content
    return any(part["text"].strip() for part in parts)


def _all_leave_it_out(prompts: list[str | None]) -> bool:
    """Whether the template accepts a sample in some form, and writes its word in none."""
    accepted = [prompt for prompt in prompts if prompt is not None]
    return bool(accepted) and not any(_WORD in prompt for prompt in accepted)


def _warn_of_loss(what: str) -> None:
    log.warning(
        "The model's chat template leaves out %s, so the model does not see them. "
        "Put their text in a message that the template takes.",
        what,
    )
