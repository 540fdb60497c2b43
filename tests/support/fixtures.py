"""The fixtures that all tests share."""

import contextlib
import dataclasses
import gc
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from layerfeed import AutoModel
from layerfeed.api.options import parse_options
from layerfeed.models.open import open_model
from tests.support.checkpoints import write_confident, write_llama, write_tokenizer
from tests.support.file_server import FileServer
from tests.support.s3_server import S3Server
from tests.support.threads import on_one_core

SHARED_MEMORY = Path("/dev/shm")
# These test numbers, with threads that only take turns. Tests of what runs at once keep every core.
ON_ONE_CORE = (
    *("batch", "gradients", "training", "weights/quantized", "gpu/test_zoo.py"),
    *("models/loading", "models/speculation"),
)

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def _own_core(request):
    tests = request.config.rootpath / "tests"
    is_listed = any(request.path.is_relative_to(tests / name) for name in ON_ONE_CORE)
    with on_one_core() if is_listed else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_stays():
    """Trainers and tests collect garbage, which would go through every imported architecture."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def stream():
    """`AutoModel.from_pretrained` on the CPU at the least memory, closed after the test.

    It also takes `least_cap`, the size of a unit, and the keyword arguments of `open_model`.
    """
    feeds = []

    def open_and_note(source, least_cap=None, **options):
        parts = {name: options.pop(name) for name in open_model.__kwdefaults__ if name in options}
        options = {"device": "cpu", "host_memory": "min"} | options
        if least_cap or parts:
            location, settings = parse_options(source, options)
            limits = dataclasses.replace(settings.limits, least_cap=least_cap)
            model = open_model(location, dataclasses.replace(settings, limits=limits), **parts)
        else:
            model = AutoModel.from_pretrained(source, **options)
        feeds.append(model.feed)
        return model

    yield open_and_note
    for feed in feeds:
        feed.close()


@pytest.fixture(scope="session")
def ram(tmp_path_factory):
    """A folder in memory, where Linux has room for one.

    Weights are read around the page cache, so on a disk each pass of a tiny model waits for dozens
    of small reads. Models in `tmp_path` are still read from the disk.
    """
    if not SHARED_MEMORY.is_dir() or shutil.disk_usage(SHARED_MEMORY).free < 10**9:
        yield tmp_path_factory.mktemp("ram")
        return
    with tempfile.TemporaryDirectory(prefix="layerfeed-tests-", dir=SHARED_MEMORY) as folder:
        yield Path(folder)


@pytest.fixture
def ram_path(ram):
    """Like `tmp_path`, but in `ram`."""
    with tempfile.TemporaryDirectory(dir=ram) as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def tiny(ram):
    """A sharded Llama with a tokenizer. Tests that change it take `copy`."""
    folder = write_llama(ram / "tiny", shard_size="200KB")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def shared_model(tiny):
    """`tiny` on the CPU, which the tests of one file share."""
    model = AutoModel.from_pretrained(tiny, device="cpu")
    with model.feed:
        yield model


@pytest.fixture(scope="session")
def target(ram):
    return write_confident(ram / "target")


@pytest.fixture(scope="session")
def draft(ram):
    return write_confident(ram / "draft", 0.01)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture
def server(copy):
    with FileServer(copy) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    return s3_server


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    from tests.support.cloud_servers import Azurite

    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    from tests.support.cloud_servers import GcsEmulator

    with GcsEmulator() as server:
        yield server


@pytest.fixture
def gcs(gcs_server):
    gcs_server.reset()
    return gcs_server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "1")


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    return tmp_path / "hub-cache"
