import os

# Before any library reads them: no test may reach a real cloud account or a metadata address.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test-access-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, it keeps Ray on loopback.
    "TOKENIZERS_PARALLELISM": "false",
    "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
}

import gc  # noqa: E402
import shutil  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from layerfeed import AutoModel  # noqa: E402
from tests.support.checkpoints import write_llama, write_tokenizer  # noqa: E402
from tests.support.file_server import FileServer  # noqa: E402
from tests.support.s3_server import S3Server  # noqa: E402

torch.set_num_threads(1)
gc.set_threshold(50_000)  # With torch and transformers loaded, each full collection is slow.
transformers.logging.disable_progress_bar()


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` must work on a machine that lacks what the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.name.startswith("test_"):
        return "mark.gpu" not in collection_path.read_text("utf-8") or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def stream():
    """`AutoModel.from_pretrained` on the CPU at the least memory, closed after the test."""
    feeds = []

    def open_model(source, **options):
        model = AutoModel.from_pretrained(
            source, **{"device": "cpu", "host_memory": "min"} | options
        )
        feeds.append(model.feed)
        return model

    yield open_model
    for feed in feeds:
        feed.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A sharded Llama with a tokenizer. Tests that change it take `copy`."""
    folder = write_llama(tmp_path_factory.mktemp("tiny"), shard_size="200KB")
    write_tokenizer(folder)
    return folder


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


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "1")


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    return tmp_path / "hub-cache"
