"""The disk cache."""

import errno
import hashlib
import io
import subprocess
import sys
import threading

import pytest

from layerfeed import LayerfeedError, pack, plan
from layerfeed.cli.main import main
from layerfeed.models.running.feed import runtime_of
from layerfeed.storage import FileInfo
from layerfeed.storage.cache.entries import Entry
from layerfeed.storage.cache.folder import CacheFolder, key_of
from tests.support.checkpoints import (
    IDS,
    assert_right,
    bytes_per_pass,
    weight_bytes,
    write_llama,
)
from tests.support.file_server import FileServer

ROW = 64 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(
        tmp_path_factory.mktemp("model"), num_hidden_layers=12, intermediate_size=1600
    )


@pytest.fixture
def server(folder):
    with FileServer(folder) as server:
        yield server


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cached(stream, server, cache_dir):
    return lambda size="1GB", **options: stream(
        options.pop("source", server.url),
        **{"disk_cache": size, "cache_dir": cache_dir, "host_memory": "2MB"} | options,
    )


def entries(cache_dir):
    return sorted(cache_dir.rglob("*.range"))


def disk_use(cache_dir):
    return sum(path.stat().st_blocks * 512 for path in cache_dir.rglob("*"))


def run_once(model, folder):
    assert_right(model, folder)
    model.feed.close()
    return model.feed.stats()


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5, 0.9])
def test_it_keeps_a_fixed_subset_within_the_budget(cached, folder, cache_dir, share):
    size = weight_bytes(folder)
    model = cached(budget := int(size * share))
    assert_right(model, folder)
    kept = entries(cache_dir)
    assert bytes_per_pass(model) <= size * (1.04 - share)
    assert [path for path in kept if not path.exists()] == []
    assert 0.9 * budget < disk_use(cache_dir) <= budget
    assert model.feed.stats().bytes_from_cache > 10 * 0.8 * budget


@pytest.mark.parametrize(
    "later", [{}, {"host_memory": "min"}, {"host_memory": "auto", "dtype": None}]
)
def test_a_later_run_reads_nothing_whatever_its_budget(cached, folder, later):
    assert run_once(cached(), folder).bytes_read <= weight_bytes(folder)
    assert run_once(cached(**later), folder).bytes_read <= 320 * ROW  # The lookup table at most.


def test_auto(cached, folder, monkeypatch, cache_dir):
    margin = 2 << 30
    monkeypatch.setattr(
        "layerfeed.storage.cache.disk_cache.CacheFolder.free_bytes", lambda _: margin + 5_000_000
    )
    run_once(cached("auto"), folder)
    assert 4_000_000 < disk_use(cache_dir) <= 5_000_000


def test_a_budget_beyond_the_free_disk_is_capped(
    cached, server, folder, monkeypatch, cache_dir, caplog
):
    run_once(cached("3MB"), folder)
    monkeypatch.setattr(
        "layerfeed.storage.cache.disk_cache.CacheFolder.free_bytes", lambda _: 2_000_000
    )
    options = {"device": "cpu", "host_memory": "2MB", "cache_dir": cache_dir}
    found = plan(server.url, disk_cache="500TB", **options)
    assert 4_000_000 < found.kept_on_disk <= 5_000_000
    assert found.network_bytes_per_token > weight_bytes(folder) / 2
    assert caplog.text.count("disk_cache is capped") == 1


def test_no_notice_when_the_cache_holds_it_all(cached, caplog):
    cached()
    assert "every token" not in caplog.text


def test_nothing_is_written_by_default_or_for_a_local_source(cached, folder, cache_dir):
    run_once(cached(0), folder)
    run_once(cached(source=folder), folder)
    assert not cache_dir.exists()


def test_the_disk_is_read_while_the_network_is_busy(cached, server, folder):
    model = cached(weight_bytes(folder) // 2, host_memory="4MB")
    assert_right(model, folder)
    runtime_of(model).pipeline.lender.reset()
    cache, overlapped = runtime_of(model).pipeline.source.cache, threading.Event()
    hits = cache.bytes_hit

    def hold_until_the_disk_has_been_read(request, _):
        while len(request.range) > IDS.numel() * ROW and not overlapped.wait(0.01):
            if cache.bytes_hit > hits + 100 * ROW:
                overlapped.set()

    server.fault = hold_until_the_disk_has_been_read
    model(input_ids=IDS)
    assert overlapped.is_set()


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def swap_in_a_twin(path):
    twins = [
        p for p in path.parent.glob("*.range") if p.stem.split("-")[1] == path.stem.split("-")[1]
    ]
    path.write_bytes(twins[twins.index(path) - 1].read_bytes())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip(path, -5),
        lambda path: flip(path, 0),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
        swap_in_a_twin,
    ],
)
def test_damaged_entries_are_fetched_and_kept_again(cached, folder, cache_dir, damage):
    model = cached()
    assert_right(model, folder)
    for path in entries(cache_dir)[::3]:
        damage(path)
    before = model.feed.stats().bytes_read
    assert run_once(model, folder).bytes_read > before
    assert run_once(cached(), folder).bytes_read == 0


def test_a_new_version_never_uses_the_old_bytes(cached, tmp_path, cache_dir):
    with FileServer(tmp_path / "model") as server:
        for seed in (0, 1):
            write_llama(server.folder, seed=seed)
            run_once(cached("1.2MB", source=server.url), server.folder)
            assert disk_use(cache_dir) <= 1_200_000


def test_the_budget_covers_all_models_and_the_least_recent_goes_first(cached, tmp_path, cache_dir):
    with FileServer(tmp_path) as server:

        def run(name):
            model = cached("2.3MB", source=f"{server.url}/{name}", host_memory="300kB")
            return run_once(model, tmp_path / name).bytes_read

        for seed, name in enumerate("abc"):
            write_llama(tmp_path / name, seed=seed)
        reads = [run(name) for name in "abacab"]
    assert [size > 0 for size in reads] == [True, True, False, True, False, True]
    assert disk_use(cache_dir) <= 2_300_000


def test_a_smaller_budget_shrinks_the_cache(cached, folder, cache_dir):
    run_once(cached(), folder)
    run_once(cached("3MB"), folder)
    assert 2_500_000 < disk_use(cache_dir) <= 3_000_000


def test_a_full_disk(cached, folder, cache_dir, monkeypatch, caplog):
    def write(entry, file, data, real=Entry.write):
        real(entry, file, data)
        if len(entries(cache_dir)) >= 5:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Entry, "write", write)
    assert run_once(cached(), folder).bytes_from_cache > 0
    assert caplog.text.count("No space left") == 1
    assert list(cache_dir.rglob("*.unfinished")) == []


def test_cleared_while_running_and_leftovers_of_a_crash(cached, folder, cache_dir):
    run_once(cached(), folder)
    (leftover := entries(cache_dir)[3].with_suffix(".unfinished")).write_bytes(b"cut")
    entries(cache_dir)[3].unlink()
    model = cached()
    assert not leftover.exists()
    assert main(["cache", "clear", "--cache-dir", str(cache_dir)]) == 0
    assert_right(model, folder)


def test_processes_share_it(cached, server, folder, cache_dir):
    program = (
        "import sys, pathlib; from layerfeed import AutoModel\n"
        "from tests.support.checkpoints import assert_right\n"
        f"model = AutoModel.from_pretrained({server.url!r}, host_memory=sys.argv[1],\n"
        f"    device='cpu', disk_cache='8MB', cache_dir={str(cache_dir)!r})\n"
        f"print(flush=True); input(); assert_right(model, {str(folder)!r})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [
        subprocess.Popen([sys.executable, "-c", program, m], **pipes) for m in ("1MB", "3MB")
    ]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
        child.stdin.flush()
    for child in children:
        child.communicate()
        assert child.returncode == 0
    assert disk_use(cache_dir) <= 8_000_000
    assert run_once(cached("8MB"), folder).bytes_from_cache > 8_000_000


def test_packed_bytes_are_cached_packed(cached, folder, tmp_path, cache_dir):
    pack(folder, tmp_path / "packed")
    with FileServer(tmp_path / "packed") as server:
        run_once(cached(source=server.url), folder)
        assert run_once(cached(source=server.url), folder).bytes_read == 0
    assert disk_use(cache_dir) < 0.95 * weight_bytes(folder)


@pytest.mark.parametrize("hit", ["a table", "a frame", "every frame"])
def test_a_bad_response_does_not_poison_the_cache(cached, folder, tmp_path, hit):
    pack(folder, tmp_path / "packed")
    spoiled = []

    def spoil(request, response):
        is_embedding = response.body.endswith(b"LFZP")
        wanted = is_embedding if hit == "a table" else len(response.body) > 100_000
        if request.path.endswith(".lfz") and wanted and (hit == "every frame" or not spoiled):
            spoiled.append(request)
            response.body = bytes([response.body[0] ^ 1]) + response.body[1:]

    with FileServer(tmp_path / "packed") as server:
        server.fault = spoil
        if hit == "every frame":
            with pytest.raises(LayerfeedError, match="damaged"):
                run_once(cached(source=server.url), folder)
            server.fault = lambda *_: None
        run_once(cached(source=server.url), folder)
        assert spoiled
        assert run_once(cached(source=server.url), folder).bytes_read == 0


def test_the_command_lists_and_clears_only_what_it_wrote(cached, server, folder, cache_dir, capsys):
    run_once(cached(source=f"{server.url}?sig=hush"), folder)
    inside = entries(cache_dir)[0].parent
    foreign = [cache_dir / "notes.range", inside.parent / "1-2.range", inside / "model.safetensors"]
    for path in foreign:
        path.write_text("mine")
    arguments = ["--cache-dir", str(cache_dir)]
    assert main(["cache", *arguments]) == 0
    listing = capsys.readouterr().out
    assert server.url in listing
    assert float(listing.split()[0]) == pytest.approx(weight_bytes(folder) / 1e6, rel=0.03)
    assert not any(b"hush" in path.read_bytes() for path in cache_dir.rglob("*.json"))
    assert main(["cache", "clear", "s3://another/model", *arguments]) == 1
    assert main(["cache", "clear", server.url, *arguments]) == 0
    assert entries(cache_dir) == sorted(foreign[:2])
    assert [path.read_text() for path in foreign] == ["mine"] * 3


def test_the_first_format_version_is_unchanged(tmp_path):
    key = key_of("s3://bucket/model", FileInfo("model.safetensors", 10**6, "etag"))
    entry, file = Entry(CacheFolder(tmp_path).path, key, 1000, 300_000), io.BytesIO()
    entry.write(file, memoryview(bytes(range(250)) * 1200))
    path = "layerfeed-cache-v1/ae0c2847fb803ae269635dba2b0a7079/1000-300000.range"
    assert entry.path == tmp_path / path
    assert hashlib.sha256(file.getvalue()).hexdigest()[:16] == "1286c86aa00417a0"


def test_a_cache_dir_that_cannot_be_made(cached, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(LayerfeedError, match="cache_dir"):
        cached(cache_dir=tmp_path / "file" / "cache")
