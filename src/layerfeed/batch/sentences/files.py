"""Parsing sentence-transformers' files, with a clear error for one that is damaged."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

import safetensors.torch
import torch

from layerfeed.checkpoint.file_types import check_file_type
from layerfeed.common.errors import CheckpointError, UnsupportedError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Fields:
    """An object in the JSON file of this `name`."""

    name: str
    values: dict[str, Any]

    def get(self, field: str, default: Value) -> Value:
        """A field that has the type of its `default`, which also stands for null."""
        value = self.values.get(field)
        if value is None:
            return default
        is_flag_as_number = isinstance(default, bool) and value in (0, 1)
        if type(value) is not type(default) and not is_flag_as_number:
            raise damaged(self.name, f"{field} is {value!r:.60}")
        return value  # type: ignore[no-any-return]

    def count(self, field: str) -> int:
        """A field that is a whole number above 0, or else 0 if it is absent."""
        value = self.get(field, 0)
        if value < 0:
            raise damaged(self.name, f"{field} is {value}")
        return value

    def section(self, field: str) -> "Fields":
        """A field that is an object itself. It is empty if it is absent."""
        return Fields(self.name, self.get(field, {}))

    def require(self, field: str, only: str) -> None:
        """Refuse any other value of a field than the one that is reproduced."""
        if self.values.get(field) not in (None, only):
            raise not_reproduced(f"{field}={self.values[field]!r:.60} in {self.name}")

    def allow_only(self, *known: str) -> None:
        """Refuse any other field than these, since it might change the vectors."""
        for field in sorted(self.values.keys() - known):
            raise not_reproduced(f"the setting {field!r:.60} in {self.name}")


class SentenceFiles:
    """The contents of a checkpoint's files, given their bytes by name."""

    def __init__(self, contents: dict[str, bytes]) -> None:
        self._contents = contents

    def __contains__(self, name: str) -> bool:
        return name in self._contents

    def fields(self, name: str, *, required: bool = False) -> Fields:
        """The object in a JSON file. It is empty if the file is absent and not `required`."""
        if name not in self and not required:
            return Fields(name, {})
        values = self._json(name)
        if not isinstance(values, dict):
            raise damaged(name, "it is not an object")
        return Fields(name, values)

    def entries(self, name: str) -> list[Fields]:
        """The objects in a JSON file that holds a list of them."""
        entries = self._json(name)
        if not (isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
            raise damaged(name, "it is not a list of objects")
        return [Fields(name, entry) for entry in entries]

    def tensors(self, name: str) -> dict[str, torch.Tensor]:
        """The tensors in a safetensors file, in float32."""
        if name not in self:
            raise UnsupportedError(
                f"The checkpoint has no {name} of at most 200 MB, and a module's pickled weights "
                "are never read. Save the model again with sentence-transformers, which writes "
                "that file. If this is a packed copy, pack it again to a new place."
            )
        try:
            tensors = safetensors.torch.load(self._bytes(name))
        except safetensors.SafetensorError as error:
            raise damaged(name, str(error)) from None
        return {key: tensor.float() for key, tensor in tensors.items()}

    def _json(self, name: str) -> object:
        try:
            return json.loads(self._bytes(name))
        except (ValueError, RecursionError) as error:
            raise damaged(name, f"it is not valid JSON ({error})") from None

    def _bytes(self, name: str) -> bytes:
        if name not in self:
            raise CheckpointError(
                f"The checkpoint lacks {name}, which its modules.json needs. Copy the whole model, "
                "with its folders."
            )
        check_file_type(name, self._contents[name])
        return self._contents[name]


def damaged(name: str, fault: str) -> CheckpointError:
    return CheckpointError(f"{name} cannot be used: {fault}. Correct it or download it again.")


def not_reproduced(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"layerfeed cannot reproduce {what}, so its vectors would be wrong. Embed with "
        "sentence-transformers, or call the model yourself and pool its hidden states."
    )
