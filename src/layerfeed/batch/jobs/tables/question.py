"""What a job asks of each row of a table, as a request in OpenAI's format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from layerfeed.common.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Question:
    """All that goes with a row's prompt. `sampling` has fields of a request, such as `top_p`."""

    system: str | None = None
    is_raw: bool = False
    max_new_tokens: int | None = None
    json_schema: Any = None
    choices: list[str] | None = None
    regex: str | None = None
    seed: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def body(self, prompt: str, index: int, *, has_template: bool) -> dict[str, Any]:
        """The body of the request for row `index`."""
        body = self._settings()
        if self.seed is not None:
            body["seed"] = self.seed + index  # Like rows would otherwise get the same draws.
        if has_template and not self.is_raw:
            earlier = [] if self.system is None else [{"role": "system", "content": self.system}]
            return body | {"messages": [*earlier, {"role": "user", "content": prompt}]}
        if self.system is not None:
            raise OptionError("--system needs a chat template. Put the text in the prompt instead.")
        return body | {"prompt": prompt}

    def digest(self, template: str) -> bytes:
        """Its part in the job's id. The order of a schema's properties is that of the reply."""
        described = [template, self.system, self.is_raw, self.seed, self._settings()]
        return hashlib.sha256(json.dumps(described).encode()).digest()

    def _settings(self) -> dict[str, Any]:
        settings = dict(sorted(self.sampling.items()))
        if self.max_new_tokens is not None:
            settings["max_tokens"] = self.max_new_tokens
        if self.json_schema is not None:
            named = {"name": "reply", "schema": self.json_schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": named}
        if self.choices is not None:
            settings["structured_outputs"] = {"choice": self.choices}
        if self.regex is not None:
            settings["structured_outputs"] = {"regex": self.regex}
        return settings
