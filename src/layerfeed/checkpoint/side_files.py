"""The small files beside the weights, copied to where transformers can open them."""

import contextlib
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from layerfeed.checkpoint.file_types import check_file_type
from layerfeed.checkpoint.json_files import MAX_JSON_BYTES, read_json
from layerfeed.checkpoint.sentence_files import read_sentence_files
from layerfeed.common import text
from layerfeed.common.errors import ChangedError, CheckpointError
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.files import (
    check_relative,
    for_each,
    list_folder_if_possible,
    stat_if_present,
)
from layerfeed.storage.loop import StoreLoop
from layerfeed.storage.protocol import FileInfo, Store

# Tried by name where a store cannot list.
_USUAL_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json", "bpe.codes"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "sentencepiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "target_vocab.json", "dict.txt"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
# Also taken where it can.
_LISTED_FILES = re.compile(
    r"additional_chat_templates/[^/]+\.jinja"
    r"|[^/]*(tokenizer|vocab|merges|processor|emoji)[^/]*\.(json|txt)"
    r"|[^/]*\.(model(\.v\w+)?|tiktoken|spm|bpe|codes|tokenizer)"
)
_MORE_TEMPLATES = "additional_chat_templates"
_TEMPLATE = "chat_template.jinja"
# Where else a chat template is kept. A tokenizer reads only the first.
_HOLDERS_OF_TEMPLATES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_VOCABULARY = re.compile(r"tokenizer\.json|vocab|\.(model|spm)|tekken")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+(?:\.\w+)*)", re.MULTILINE)


class SideFiles:
    """A temporary folder for a checkpoint's config, tokenizer and code. It never holds weights.

    `files` is the store to copy from. For a packed copy, `packed_with` names the small files that
    its manifest lists, and for any other checkpoint it is None.
    """

    def __init__(self, loop: StoreLoop, files: Store, packed_with: list[str] | None) -> None:
        self.label = loop.label
        self.rejections: list[str] = []
        """A message for each file that was left out because it is not what its name says."""
        self._loop = loop
        self._files = files
        self._packed_with = packed_with
        self._pinned_file: FileInfo | None = None
        self.has_adapter_files = False
        self._has_adapter_vocabulary = False
        self._adapter_template: Any = None
        self._sentence_files: dict[str, bytes] | None = None
        self._temporary = Path(tempfile.mkdtemp(prefix="layerfeed-"))
        self.folder = self._temporary / "checkpoint"
        self.folder.mkdir()

    def names(self) -> list[str]:
        """The files that are in the folder so far."""
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return [path.relative_to(self.folder).as_posix() for path in paths]

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a file of the folder, or an empty one if the file is not there."""
        path = self.folder / name
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, json.dumps(content).encode())

    def pin_to(self, weight_file: FileInfo) -> None:
        """Fetch the tokenizer only as long as this file is still the version that was opened.

        The tokenizer is fetched on first use, and the checkpoint may have been replaced by then.
        A packed copy is not pinned, because its weight files are not in the store by their names.
        """
        if self._packed_with is None:
            self._pinned_file = weight_file

    def fetch(self, names: Iterable[str]) -> None:
        """Copy these files into the folder.

        One that the store lacks is left out, unless a packed copy lists it, which is an error.
        """
        wanted = sorted({name for name in names if not (self.folder / name).exists()})
        contents = self._loop.run(for_each(wanted, self._download))
        for name, data in zip(wanted, contents, strict=True):
            if data is not None:
                self._write(name, data)

    def fetch_for_tokenizer(self) -> None:
        """Copy every file that a tokenizer or a processor might need."""
        self._check_unchanged()
        names = [name for name in self._candidates if _is_for_tokenizer(name)]
        if self._has_adapter_vocabulary:  # The files of two tokenizers must not mix.
            names = [name for name in names if "processor" in name]
        self.fetch(names)

    def sentence_files(self) -> dict[str, bytes]:
        """sentence-transformers' files by name, which are read on first use.

        They stay out of the folder, where they would be taken for a tokenizer's.
        """
        if self._sentence_files is None:
            self._check_unchanged()
            self._sentence_files = read_sentence_files(self._read_as_they_are)
        return self._sentence_files

    def fetch_sentence_files(self) -> None:
        """Put sentence-transformers' files in the folder, so that `names` has them."""
        for name, data in self.sentence_files().items():
            self._write(name, data)

    def prefer_tokenizer_of(self, other: "SideFiles") -> None:
        """Take an adapter's tokenizer in place of ours, or its chat template if that is all.

        Its way of embedding a text comes first too, if it has one.
        """
        self._sentence_files = other.sentence_files() or None
        other.fetch_for_tokenizer()
        other.check_rejections()
        names = [name for name in other.names() if _is_for_tokenizer(name)]
        self.has_adapter_files = bool(names)
        self._has_adapter_vocabulary = any(_VOCABULARY.search(name) for name in names)
        if not self._has_adapter_vocabulary and _TEMPLATE not in names:
            self._adapter_template = other._stored_template()
        for name in names:
            if self._has_adapter_vocabulary or "template" in name:
                self._write(name, (other.folder / name).read_bytes())

    @contextlib.contextmanager
    def without_adapter(self) -> Iterator["SideFiles"]:
        """A second folder for the same checkpoint, to which no adapter has added files."""
        base = SideFiles(self._loop, self._files, self._packed_with)
        try:
            base.write_json("config.json", self.read_json("config.json"))
            yield base
        finally:
            base.remove()

    def choose_chat_template(self, loaded: Any) -> Any:
        """The template to use, given the one that transformers `loaded` from the folder, if any.

        An adapter's comes first. transformers' tokenizers do not look where processors keep theirs.
        """
        template = self._adapter_template or loaded or self._stored_template()
        if template or not self._has_adapter_vocabulary:
            return template
        with self.without_adapter() as base:
            base.fetch([_TEMPLATE, *_HOLDERS_OF_TEMPLATES])
            return base._stored_template()

    def check_rejections(self) -> None:
        """Raise if the files that were rejected leave the tokenizer without a vocabulary."""
        present = (path.name for path in self.folder.iterdir() if path.suffix != ".py")
        if self.rejections and not any(_VOCABULARY.search(name) for name in present):
            raise CheckpointError(self.rejections[0])

    def fetch_code(self, auto_map: dict[str, Any]) -> None:
        """Copy the modules that an `auto_map` names, and those that they import in turn."""
        wanted = _modules_named_in(auto_map)
        seen: set[str] = set()
        while wanted:
            self.fetch(wanted)
            seen.update(wanted)
            imported = {module for name in wanted for module in self._modules_imported_by(name)}
            wanted = imported - seen

    def fetch_tokenizer_code(self) -> None:
        """Copy the modules of a custom tokenizer or processor, once its config is here."""
        for name in ("tokenizer", "processor", "preprocessor"):
            auto_map = self.read_json(f"{name}_config.json").get("auto_map") or {}
            self.fetch_code(auto_map if isinstance(auto_map, dict) else {name: auto_map})

    def remove(self) -> None:
        """Delete the folder. A forked child leaves it, since its parent still needs it."""
        if not self._loop.forked:
            shutil.rmtree(self._temporary, ignore_errors=True)

    @functools.cached_property
    def _candidates(self) -> list[str]:
        """The names that may be a tokenizer's. Other folders are not listed: they can be vast."""
        store = self._loop.store
        names = self._loop.run(list_folder_if_possible(store))
        if names is None:
            names = list(_USUAL_FILES)
        else:
            templates = self._loop.run(list_folder_if_possible(store, _MORE_TEMPLATES))
            names = names + (templates or [])
        return names + (self._packed_with or [])

    def _check_unchanged(self) -> None:
        pinned = self._pinned_file
        if pinned and self._loop.run(self._loop.store.stat(pinned.name)) != pinned:
            raise ChangedError.of(f"{self.label}/{pinned.name}")

    def _read_as_they_are(self, names: list[str]) -> dict[str, bytes]:
        """The bytes of those files that exist and are within the limit for a small file."""

        async def read(name: str) -> bytes | None:
            file = await stat_if_present(self._files, name)
            if file is None or file.size > MAX_JSON_BYTES:
                return None
            return bytes(await read_bytes(self._files, file, 0, file.size))

        contents = zip(names, self._loop.run(for_each(names, read)), strict=True)
        return {name: data for name, data in contents if data is not None}

    def _stored_template(self) -> Any:
        """The chat template in the folder's files: a string, a dict of named ones, or None."""
        if (self.folder / _TEMPLATE).exists():
            return (self.folder / _TEMPLATE).read_text("utf-8")
        for name in _HOLDERS_OF_TEMPLATES:
            template = self.read_json(name).get("chat_template")
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}
            if template:
                return template
        return None

    def _modules_imported_by(self, name: str) -> list[str]:
        path = self.folder / name
        if not path.exists():
            return []
        code = text.decode(path.read_bytes(), errors="replace")
        return [f"{module.replace('.', '/')}.py" for module in _RELATIVE_IMPORT.findall(code)]

    async def _download(self, name: str) -> bytes | bytearray | None:
        """The bytes to put in the folder, or None for a file that is absent or rejected."""
        file = await stat_if_present(self._files, check_relative(name, "The checkpoint"))
        if file is None:
            return None
        if name.endswith(".json"):
            # Written again, since the tokenizers library refuses a byte order mark or a key twice.
            return json.dumps(await read_json(self._files, file)).encode()
        if file.size > MAX_JSON_BYTES:
            raise CheckpointError(f"{name} is over the limit of 200 MB. Remove it from the folder.")
        data = await read_bytes(self._files, file, 0, file.size)
        try:
            if data and not name.endswith(".jinja"):  # A template may well look like HTML.
                check_file_type(name, data)
        except CheckpointError as error:  # Often the tokenizer has no need of this file.
            self.rejections.append(str(error))
            return None
        return _as_utf8(data) if name.endswith((".txt", ".jinja")) else data

    def _write(self, name: str, data: bytes | bytearray) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def _is_for_tokenizer(name: str) -> bool:
    return name in _USUAL_FILES or bool(_LISTED_FILES.fullmatch(name))


def _modules_named_in(auto_map: dict[str, Any]) -> set[str]:
    """The files that hold the classes, which an `auto_map` gives as "module.Class"."""
    modules = set()
    for value in auto_map.values():
        for reference in value if isinstance(value, list) else [value]:
            if reference and "--" not in reference:  # Those lie in another Hub repository.
                module = reference.rpartition(".")[0]
                modules.add(check_relative(f"{module}.py", "auto_map"))
    return modules


def _as_utf8(data: bytearray) -> bytes:
    """The text as transformers needs it: in UTF-8, and without a byte order mark."""
    try:
        return text.encode(text.decode(data))
    except UnicodeError:  # Damaged UTF-16 must not stop a tokenizer that has no need of the file.
        return text.encode(text.decode(data, errors="replace"))
