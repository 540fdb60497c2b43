"""An output in a bucket. An object cannot grow, so each save is a new part beside the output."""

import contextlib
import logging
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from layerfeed.batch.jobs.saving.joined import Form, JoinedOutput
from layerfeed.batch.jobs.saving.tally import VERSION, Tally
from layerfeed.common.errors import ChangedError, DeniedError, OptionError
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.urls import redact

log = logging.getLogger("layerfeed")
_PART_NAME = re.compile(r"v(?P<version>\d+)_(?P<job>[0-9a-f]+)_[0-9a-f]+\.jsonl")
_BLANK_PART = b"\n"
_LAST_PLACE = 16**12 - 1


class BucketOutput(JoinedOutput):
    """Its parts lie in `OUT.parts/`, and never change."""

    def __init__(
        self, url: str, options: Mapping[str, Any], job: str, total: int, form: Form
    ) -> None:
        label = redact(url)
        folder, _, name = url.rpartition("/")
        if not name or folder.endswith(":/"):
            raise OptionError(f"{label} is not a file. Give the name of one in a bucket.")
        super().__init__(label, job, total, Destination(folder, options), name, form)
        self._parts_folder = f"{name}.parts"
        self._may_remove = True
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._resume()
            if not self._is_joined:
                self._try_the_rights()
            on_failure.pop_all()

    def _reopen(self) -> None:
        if self._is_joined:
            self._try_the_rights()
        super()._reopen()

    def _try_the_rights(self) -> None:
        """Write, read and remove a blank part, so that a missing right shows before any work."""
        part = FileInfo(self._new_part_name(self.count), len(_BLANK_PART), "")
        self._folder.write(part.name, [_BLANK_PART])
        try:
            with contextlib.suppress(ChangedError):  # Another worker has removed it.
                self._folder.read(part.name, 0, part.size)
        finally:
            self._remove([part])

    def _append(self, data: bytes) -> None:
        self._folder.write(self._new_part_name(self.count), [data])

    def _add_last_part(self, lines: Iterable[bytes]) -> None:
        self._folder.write(self._new_part_name(_LAST_PLACE), lines)

    def _remove(self, parts: list[FileInfo]) -> None:
        """Remove parts, if that is allowed. The output is whole either way."""
        if not self._may_remove:
            return
        try:
            self._folder.remove(*(part.name for part in parts))
        except DeniedError as error:
            self._may_remove = False
            log.warning("%s The job goes on, and leaves %s.parts behind.", error, self.label)

    def _list_parts(self, *, refuses_others: bool = False) -> list[FileInfo]:
        parts = []
        for name, size in self._folder.files_in(self._parts_folder).items():
            part_name = _PART_NAME.fullmatch(name)
            if refuses_others:
                self._check(part_name)
            if part_name and part_name["job"] == self.job:
                parts.append(FileInfo(f"{self._parts_folder}/{name}", size, ""))
        return parts

    def _check(self, part_name: re.Match[str] | None) -> None:
        """Refuse a file among the parts that is not this job's."""
        tally = Tally(f"{self.label}.parts", self.job, 0)
        if part_name is None:
            raise tally.foreign_content()
        tally.check_job(part_name)

    def _new_part_name(self, place: int) -> str:
        """A name that sorts by `place`, and that no other worker would choose."""
        unique = f"{place:012x}{uuid.uuid4().hex[:12]}"
        return f"{self._parts_folder}/v{VERSION}_{self.job}_{unique}.jsonl"
