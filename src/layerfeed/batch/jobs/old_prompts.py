"""The prompts of version 1, to tell whether an output that was begun with them can resume.

Version 1 gave every template a message's content as one string, and a tool call's arguments as they
came. It took only the tokenizer and the template that transformers finds in one folder, which for
`adapter=` was the base model's.
"""

from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase

from layerfeed.batch.jobs.input import Line
from layerfeed.batch.tokens.messages import Message, parse_message
from layerfeed.batch.tokens.prompts import PromptEncoder
from layerfeed.models.loading.tokenizer import load_from_folder
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel

_PROMPT_FIELDS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}


class OldPrompts:
    """Builds a model's prompts as version 1 did, and compares them with today's."""

    def __init__(self, model: StreamedModel, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self.tokenizer: PreTrainedTokenizerBase = _old_tokenizer(model)
        self._has_same_tokenizer = _identity(self.tokenizer) == _identity(model.tokenizer)

    def first_wrong(self, lines: Iterable[Line]) -> Line | None:
        """The first request whose prompt was another than it is now."""
        for line in lines:
            try:
                if self._was_wrong(_prompt_of(line)):
                    return line
            except Exception:  # A request that cannot be encoded now gets an error row.
                continue
        return None

    def _was_wrong(self, prompt: object) -> bool:
        # Tokenizing all of a large input would take long, so only what may differ is tokenized.
        if isinstance(prompt, str) and not self._has_same_tokenizer:
            ids = self._encoder.encode(prompt).ids
            return ids != list(self.tokenizer(prompt, verbose=False)["input_ids"])
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
            return False
        fitted = [self._encoder.template.fit(parse_message(message)) for message in prompt]
        old_messages = [self._old_message(message) for message in prompt]
        if self._has_same_tokenizer and fitted == old_messages:
            return False
        return self._encoder.encode(prompt).ids != self._old_ids(old_messages)

    def _old_message(self, message: Message) -> Message:
        fields = {key: value for key, value in message.items() if value is not None}
        content = fields.get("content", "")
        if isinstance(content, list):
            content = "\n".join(part["text"] for part in content)
        role = fields["role"]
        if role == "developer" and "developer" not in str(self.tokenizer.chat_template):
            role = "system"
        return fields | {"role": role, "content": content}

    def _old_ids(self, messages: list[Message]) -> list[int] | None:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception:  # The row was saved as an error, and would never run.
            return None
        return list(self.tokenizer(str(text), add_special_tokens=False, verbose=False)["input_ids"])


def _old_tokenizer(model: StreamedModel) -> Any:
    runtime = runtime_of(model)
    files = runtime.side_files
    trusts = runtime.settings.trust_remote_code
    if runtime.settings.adapter and files.has_adapter_files:
        with files.without_adapter() as base:
            return load_from_folder("tokenizer", base, trusts)
    return load_from_folder("tokenizer", files, trusts)


def _identity(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    """All that decides a tokenizer's prompts."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return [
        type(tokenizer),
        backend.to_str() if backend else tokenizer.get_vocab(),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
    ]


def _prompt_of(line: Line) -> object:
    """The prompt of a request on one of the two routes that version 1 knew, or else None."""
    body = line.fields.get("body")
    field = _PROMPT_FIELDS.get(str(line.fields.get("url")))
    prompt = body.get(field) if isinstance(body, dict) else None
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        return prompt[0]
    return prompt
