"""The small files beside the weights, put where transformers can open them."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from layerfeed.checkpoint.source import Source
from layerfeed.common import text
from layerfeed.common.errors import ChangedError, CheckpointError
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.file_types import check_file_type
from layerfeed.storage.files import (
    MAX_JSON_BYTES,
    check_relative,
    for_each,
    list_if_possible,
    read_json_text,
    stat_if_present,
)
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from layerfeed.storage.protocol import FileInfo

# Tried by name where a store cannot list.
_USUAL_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json", "bpe.codes"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "sentencepiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "target_vocab.json", "dict.txt"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_LISTED_FILES = re.compile(
    r"additional_chat_templates/[^/]+\.jinja"
    r"|[^/]*(tokenizer|vocab|merges|processor|emoji)[^/]*\.(json|txt)"
    r"|[^/]*\.(model(\.v\w+)?|tiktoken|spm|bpe|codes|tokenizer)"
)
_VOCABULARY = re.compile(r"tokenizer\.json|vocab|\.(model|spm)|tekken")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+(?:\.\w+)*)", re.MULTILINE)


def open_source(location: Location, cleanup: ExitStack) -> tuple[Source, "SideFiles"]:
    loop = StoreLoop(location)
    cleanup.callback(loop.close)
    source = Source(loop)
    side_files = SideFiles(source)
    cleanup.callback(side_files.remove)
    loop.run(source.connect())
    return source, side_files


def _as_utf8(name: str, data: bytearray) -> bytes:
    """The text as transformers needs it: in UTF-8, and without a byte order mark."""
    try:
        return text.encode(text.decode(data))
    except UnicodeError as error:
        raise CheckpointError(
            f"{name} is not valid text: {error}. Save it as UTF-8, or download it again."
        ) from None


class SideFiles:
    """A temporary folder. Weights never go into it."""

    def __init__(self, source: Source) -> None:
        self._source, self._loop = source, source.loop
        self.label = self._loop.label
        self._temporary = Path(tempfile.mkdtemp(prefix="layerfeed-"))
        self.folder = self._temporary / "checkpoint"
        self.folder.mkdir()
        self.impostors: list[str] = []
        self.pinned_file: FileInfo | None = None
        self._has_tokenizer = False

    def write_json(self, name: str, table: dict[str, Any]) -> None:
        self._write(name, json.dumps(table).encode())

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def fetch(self, names: Iterable[str]) -> None:
        """Those that the store lacks are left out, unless a packed copy lists them."""
        wanted = {name for name in names if not (self.folder / name).exists()}
        self._loop.run(for_each(sorted(wanted), self._fetch))

    def prefer_tokenizer_of(self, other: "SideFiles") -> None:
        """An adapter may bring its own tokens and chat template."""
        other.fetch_for_tokenizer()
        self._has_tokenizer = any(_VOCABULARY.search(name) for name in other.names())
        for name in other.names():
            if self._has_tokenizer or "template" in name:
                self._write(name, (other.folder / name).read_bytes())

    def fetch_for_tokenizer(self) -> None:
        if self._has_tokenizer:
            return
        store = self._loop.store
        # These files are fetched late, and must still belong to the weights that were opened.
        if (
            self.pinned_file
            and self._loop.run(store.stat(self.pinned_file.name)) != self.pinned_file
        ):
            raise ChangedError.of(f"{self._loop.label}/{self.pinned_file.name}")
        names = self._loop.run(list_if_possible(store))
        listed = self._source.packed.manifest.plain if self._source.packed else ()
        names = [*(_USUAL_FILES if names is None else names), *listed]
        self.fetch(n for n in names if n in _USUAL_FILES or _LISTED_FILES.fullmatch(n))

    def refuse_impostors(self) -> None:
        """Raise if they leave the tokenizer without a vocabulary."""
        present = (path.name for path in self.folder.iterdir() if path.suffix != ".py")
        if self.impostors and not any(map(_VOCABULARY.search, present)):
            raise CheckpointError(self.impostors[0])

    def fetch_code(self, auto_map: dict[str, Any]) -> None:
        """The modules that an `auto_map` names, and those that they import."""
        named = [
            reference
            for value in auto_map.values()
            for reference in (value if isinstance(value, list) else [value])
            if reference and "--" not in reference  # Those lie in another Hub repository.
        ]
        wanted = {check_relative(f"{name.rpartition('.')[0]}.py", "auto_map") for name in named}
        seen: set[str] = set()
        while wanted := wanted - seen:
            self.fetch(wanted)
            seen |= wanted
            for path in [self.folder / name for name in wanted]:
                code = text.decode(path.read_bytes(), "replace") if path.exists() else ""
                wanted |= {
                    f"{name.replace('.', '/')}.py" for name in _RELATIVE_IMPORT.findall(code)
                }

    def fetch_tokenizer_code(self) -> None:
        for name in ("tokenizer", "processor", "preprocessor"):
            auto_map = self.read_json(f"{name}_config.json").get("auto_map") or {}
            self.fetch_code(auto_map if isinstance(auto_map, dict) else {name: auto_map})

    def remove(self) -> None:
        if not self._loop.forked:
            shutil.rmtree(self._temporary, ignore_errors=True)

    def names(self) -> list[str]:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return [path.relative_to(self.folder).as_posix() for path in files]

    async def _fetch(self, name: str) -> None:
        store = self._source.files
        if not (file := await stat_if_present(store, check_relative(name, "The checkpoint"))):
            return
        if name.endswith(".json"):
            content = await read_json_text(store, file)
            # In JSON, the backslash form of a lone surrogate means the same.
            self._write(name, content.encode("utf-8", "backslashreplace"))
            return
        if file.size > MAX_JSON_BYTES:
            raise CheckpointError(f"{name} is over the limit of 200 MB. Remove it from the folder.")
        data = await read_bytes(store, file, 0, file.size)
        try:
            if data and not name.endswith(".jinja"):
                check_file_type(name, data[:256])
        except CheckpointError as error:  # Often the tokenizer has no need of this file.
            self.impostors.append(str(error))
            return
        if name.endswith((".txt", ".jinja")):
            self._write(name, _as_utf8(name, data))
        else:
            self._write(name, data)

    def _write(self, name: str, data: bytes | bytearray) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
