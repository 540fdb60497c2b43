import gc
import os
import re
import signal
from collections import defaultdict
from pathlib import Path

import pytest

from tests import simulated_cuda
from tests.simulated_cuda import build

gc.set_threshold(50_000)  # Collections would otherwise take a good part of the time.
# A shell's background job ignores Ctrl-C, and would pass that on to the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Before any library reads them: no test may reach a real cloud account or a metadata address.
for name in list(os.environ):
    if name.startswith(("AWS_", "AZURE_", "GCE_", "GOOGLE_")):
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test-access-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GCSFS_NO_TELEMETRY": "1",  # It would ask the metadata server.
    "FETCH_RAW_TOKEN_EXPIRY": "false",  # Or gcsfs would send a token to Google.
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # The emulator has no gRPC.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "AZURE_STORAGE_ANON": "true",  # Or adlfs would look for a managed identity.
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, it keeps Ray on loopback.
    "OMP_NUM_THREADS": "1",  # For the programs that tests start, which share the cores too.
    "TOKENIZERS_PARALLELISM": "false",
    "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
}

GPU_TESTS = Path(__file__).with_name("gpu")
NO_GPU = pytest.StashKey[str]()
QUICK_TESTS_PER_FILE = 2


def runs_gpu_tests(config):
    """They have a process to themselves, since the simulator gives every test a GPU."""
    if re.search(r"(?<!not )\bgpu\b", config.option.markexpr):
        return True
    paths = [config.invocation_params.dir / name.partition("::")[0] for name in config.args]
    return all(path.resolve().is_relative_to(GPU_TESTS.resolve()) for path in paths)


def find_a_gpu():
    """Real CUDA if there is some, and else the simulator. Returns why there is neither."""
    if not build.is_cpu_only(build.torch_build()):
        import torch

        if torch.cuda.is_available():
            return None
    try:
        simulated_cuda.load()
    except simulated_cuda.UnavailableError as error:
        return f"There is no CUDA device, and no simulated one: {error}."
    return None


def pytest_configure(config):
    reason = "Run the GPU tests by themselves: pytest -m gpu"
    if runs_gpu_tests(config):
        reason = find_a_gpu()
        if reason and os.environ.get("LAYERFEED_REQUIRE_GPU_TESTS"):
            raise pytest.UsageError(reason)
    config.stash[NO_GPU] = reason
    only_lists = config.option.collectonly or config.option.showfixtures
    if config.getoption("numprocesses", None) and not only_lists:
        return  # xdist's controller runs no test, and its workers would wait for these imports.
    # Only now, because the simulator must be loaded before torch.
    config.pluginmanager.import_plugin("tests.support.fixtures")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` must also work on a machine that lacks what the other tests import."""
    if not collection_path.name.startswith("test_"):
        return None
    return collection_path.is_relative_to(GPU_TESTS) != runs_gpu_tests(config) or None


def quick_tests(items):
    """One case of each of the first few tests in every file, but none that needs the Hub or Ray.

    A new file joins by itself, and the selection does not grow when a file does.
    """
    functions_of_file = defaultdict(set)
    for item in items:
        if item.get_closest_marker("hub") or "ray" in item.fixturenames:
            continue
        chosen = functions_of_file[item.path]
        if item.originalname not in chosen and len(chosen) < QUICK_TESTS_PER_FILE:
            chosen.add(item.originalname)
            yield item


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(GPU_TESTS):
            item.add_marker(pytest.mark.gpu)
            if reason := config.stash[NO_GPU]:
                item.add_marker(pytest.mark.skip(reason=reason))
    for item in quick_tests(items):
        item.add_marker(pytest.mark.quick)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all that has been imported.


def pytest_terminal_summary(terminalreporter, config):
    if simulated_cuda.is_loaded():
        terminalreporter.write_line("The GPU was simulated.")
    elif runs_gpu_tests(config) and config.stash[NO_GPU]:
        terminalreporter.write_line(config.stash[NO_GPU])
