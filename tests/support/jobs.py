"""Running `layerfeed batch` in this process, and stopping it half way."""

import contextlib
import itertools
import json
import signal
import time

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from layerfeed.cli import stop_signals
from layerfeed.cli.main import main


class Place:
    """A folder on this machine, or under a bucket's prefix if there is a server for `s3`."""

    def __init__(self, folder, s3=None):
        self._folder = folder
        self._s3 = s3
        self._bucket = s3 and s3.new_bucket()
        folder.mkdir()

    def url(self, name):
        return f"s3://{self._bucket}/out/{name}" if self._s3 else str(self._folder / name)

    def names(self):
        if not self._s3:
            return sorted(path.name for path in self._folder.iterdir())
        listed = self._s3.client.list_objects_v2(Bucket=self._bucket).get("Contents", [])
        keys = [item["Key"] for item in listed]
        assert all(key.startswith("out/") for key in keys), keys
        return [key.removeprefix("out/") for key in keys]

    def read(self, name):
        if self._s3:
            return self._s3.client.get_object(Bucket=self._bucket, Key=f"out/{name}")["Body"].read()
        return (self._folder / name).read_bytes()

    def read_each(self, names):
        """The contents of those that still exist, since a running job removes some files."""
        gone = self._s3.client.exceptions.NoSuchKey if self._s3 else FileNotFoundError
        contents = []
        for name in names:
            with contextlib.suppress(gone):
                contents.append(self.read(name))
        return contents

    def write(self, name, data):
        if self._s3:
            self._s3.put(self._bucket, f"out/{name}", data)
        else:
            (self._folder / name).write_bytes(data)
        return self.url(name)

    def files_of_tokens(self):
        names = [name for name in self.names() if ".layerfeed-tokens" in name]
        return [name for name in names if not name.endswith(".unfinished")]


def open_place(request, tmp_path):
    """The place that a fixture's parameter names: "local" or "s3"."""
    s3 = request.getfixturevalue("s3") if request.param == "s3" else None
    return Place(tmp_path / "place", s3)


def run_batch(capsys, *arguments, status=0):
    """Run a job that is to end with `status`. Returns its summary, with stderr as "errors"."""
    capsys.readouterr()
    try:
        found = main(["batch", *map(str, arguments), "--device", "cpu", "--json"])
    except SystemExit as stop:
        found = stop.code
    printed = capsys.readouterr()
    assert found == status, printed.err
    return json.loads(printed.out or "{}") | {"errors": printed.err}


@contextlib.contextmanager
def at_each_call(event):
    """Call `event(number, ids)` whenever any model embeds tokens. Numbers count from 1."""
    numbers = itertools.count(1)

    def hook(module, inputs, _):
        if isinstance(module, torch.nn.Embedding):
            event(next(numbers), inputs[0])

    with register_module_forward_hook(hook):
        yield


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def interrupted(call, place):
    """Press Ctrl-C during a call of the model, which then stands still until tokens are saved."""

    def stored():
        return set(place.read_each(place.files_of_tokens()))

    def interrupt(number, _):
        if number == call:
            before = stored()
            signal.raise_signal(signal.SIGINT)
            wait_until(lambda: stored() - before)

    with pytest.MonkeyPatch.context() as patch, at_each_call(interrupt):
        patch.setattr(stop_signals, "GRACE_SECONDS", 200)  # Or a busy machine would end pytest.
        patch.setattr("layerfeed.batch.jobs.saving.tokens._LEAST_SECONDS", 200)
        yield


@contextlib.contextmanager
def failing_on(token):
    """Make the model fail on each row that has this token."""

    def fail(_, ids):
        if (ids == token).any():
            raise ValueError("a passing fault")

    with at_each_call(fail):
        yield
