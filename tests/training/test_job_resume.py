"""Stopping and resuming a job, and keeping what is in its output safe."""

import json
import shutil
import signal
import socket
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import BitsAndBytesConfig

from layerfeed import LayerfeedError
from layerfeed.training import tensor_files
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.fault_proxy import FaultProxy, error_reply
from tests.support.finetuning import (
    FINISHED,
    TEXTS,
    assert_same,
    at_update,
    during_step,
    names_in,
    stop,
    train,
    weights_of,
    write_rows,
    write_small,
)
from tests.support.s3_server import KEY, SECRET

RECORD = "layerfeed-finetune.json"
press_ctrl_c = partial(signal.raise_signal, signal.SIGINT)


@pytest.fixture(scope="module")
def base(ram):
    return write_small(ram / "small-to-resume")


@pytest.fixture(scope="module")
def rows(ram):
    return write_rows(ram / "rows-to-resume.jsonl")


@pytest.fixture(scope="module")
def unbroken(base, rows, ram):
    return train(base, rows, ram / "unbroken")


@pytest.fixture(scope="module")
def stopped_once(base, rows, ram):
    with pytest.raises(KeyboardInterrupt), during_step(5, press_ctrl_c):
        train(base, rows, ram / "stopped")
    return ram / "stopped"


@pytest.fixture
def stopped(stopped_once, ram_path):
    """A job that has saved step 4 of 6."""
    return shutil.copytree(stopped_once, ram_path / "stopped")


def saved_steps(output):
    return [int(path.name.split("-")[2]) for path in sorted(output.glob("*state*.safetensors"))]


def content_of(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_a_stopped_job_resumes_to_the_adapter_of_an_unbroken_one(
    base, rows, stopped, unbroken, ram_path, capsys, monkeypatch
):
    assert saved_steps(stopped) == [4]
    (state,) = stopped.glob("*state*")
    assert len(load_file(state)) == 4 * len(weights_of(unbroken))
    moved = shutil.copytree(base, ram_path / "moved")
    monkeypatch.setattr(tensor_files, "_READ_BYTES", 1000)
    capsys.readouterr()
    train(moved, shutil.copy(rows, ram_path / "moved.jsonl"), stopped, save_every=0)
    shown = capsys.readouterr().err
    assert "Resuming after step 4 of 6" in shown
    assert shown.count("tokens/s") == 2
    assert_same(stopped, unbroken)
    assert names_in(stopped) == FINISHED


def test_sigterm_lets_an_update_end_and_restores_the_handlers(base, rows, unbroken, ram_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(saved_steps(ram_path)))
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]

    def send_twice():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)

    try:
        with pytest.raises(SystemExit, match="143"), at_update(2, send_twice):
            train(base, rows, ram_path)
        assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == handlers
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [[2]]
    assert signal.set_wakeup_fd(-1) == -1
    assert_same(train(base, rows, ram_path), unbroken)


def test_a_signal_saves_while_the_main_thread_is_held_up(base, rows, ram_path):
    """The signal goes to another thread, so the main one stays in `recv` as in native code."""
    seen = []

    def send_and_watch(connection):
        with connection:
            connection.recv(1)
            time.sleep(0.1)  # Were the main thread not waiting yet, it would save, and so pass too.
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            deadline = time.monotonic() + 60
            while not saved_steps(ram_path) and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.extend(saved_steps(ram_path))

    def hold_up():
        with ours:
            ours.send(b".")
            ours.recv(1)

    ours, theirs = socket.socketpair()
    sender = threading.Thread(target=send_and_watch, args=[theirs], daemon=True)
    sender.start()
    with pytest.raises(KeyboardInterrupt), during_step(2, hold_up):
        train(base, rows, ram_path)
    sender.join()
    assert seen == [1]


def test_an_update_that_fails_half_way_is_not_saved(base, rows, stopped, unbroken):
    def fail():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError), at_update(2, fail):
        train(base, rows, stopped)
    assert saved_steps(stopped) == [4]
    assert_same(train(base, rows, stopped), unbroken)


def test_a_cut_state_is_passed_over_for_the_one_before(base, rows, stopped, unbroken, caplog):
    (state,) = stopped.glob("*state*")
    for step, size in [(5, -1), (6, 20)]:
        (stopped / f"layerfeed-state-{step}-cut.safetensors").write_bytes(state.read_bytes()[:size])
    assert_same(train(base, rows, stopped), unbroken)
    assert caplog.text.count("Passing over the damaged state") == 2
    assert names_in(stopped) == FINISHED


def test_a_finished_job_does_nothing(base, rows, unbroken, capsys):
    before = content_of(unbroken)
    train(base, rows, unbroken)
    assert "This job is finished" in capsys.readouterr().err
    with pytest.raises(LayerfeedError, match="holds a job with epochs=2, and this one has 3"):
        train(base, rows, unbroken, epochs=3)
    assert content_of(unbroken) == before


def test_another_job_is_refused_with_what_differs(base, rows, stopped, ram_path):
    before = content_of(stopped)
    changes = {"rank": 8, "alpha": 1, "dropout": 0, "learning_rate": 1, "rows_per_step": 1}
    for name, value in (changes | {"seed": 1, "target_modules": ["q_proj"]}).items():
        with pytest.raises(LayerfeedError, match=f"holds a job with {name}="):
            train(base, rows, stopped, **{name: value})
    with pytest.raises(LayerfeedError, match="holds a job with other data"):
        train(base, write_rows(ram_path / "other.jsonl", TEXTS[::-1]), stopped)
    with pytest.raises(LayerfeedError, match="holds a job with another model"):
        train(write_small(ram_path / "other", seed=1), rows, stopped)
    assert content_of(stopped) == before


def test_nothing_else_is_overwritten(base, rows, stopped, unbroken, ram_path):
    adapter = shutil.copytree(unbroken, ram_path / "adapter", ignore=shutil.ignore_patterns(RECORD))
    (notes := ram_path / "notes").mkdir()
    (notes / "todo.txt").write_text("Train.")
    damaged = shutil.copytree(stopped, ram_path / "damaged")
    (damaged / RECORD).write_text("[")
    edit_json(stopped / RECORD, version=2)
    for output, message in [
        (adapter, "holds an adapter"),
        (base, "holds a model"),
        (notes, "holds other files, such as todo.txt"),
        (damaged, "is damaged"),
        (stopped, "has the version 2.*Upgrade layerfeed"),
    ]:
        before = content_of(output)
        with pytest.raises(LayerfeedError, match=message):
            train(base, rows, output)
        assert content_of(output) == before
    for output, message in [(rows, "is a file"), (base / "adapter", "inside the source")]:
        with pytest.raises(LayerfeedError, match=message):
            train(base, rows, output)


def test_an_unfinished_output_is_no_adapter(base, stopped, stream):
    for open_it in (partial(stream, base, adapter=stopped), partial(stream, stopped)):
        with pytest.raises(LayerfeedError, match=r"not finished.*layerfeed finetune"):
            open_it()


def test_of_two_runs_the_later_one_has_the_job(base, rows, stopped, unbroken):
    def run_another():
        """It saves step 5 and is stopped, while the first run is in that same step."""
        with pytest.raises(KeyboardInterrupt), during_step(2, stop):
            train(base, rows, stopped)

    with pytest.raises(LayerfeedError, match="taken over"), at_update(1, run_another):
        train(base, rows, stopped, save_every=0)
    assert saved_steps(stopped) == [5]
    assert_same(train(base, rows, stopped), unbroken)


def test_a_later_run_that_saves_nothing_leaves_the_job_to_the_first(base, rows, unbroken, ram_path):
    def run_another():
        with pytest.raises(KeyboardInterrupt), at_update(1, stop):
            train(base, rows, ram_path)
        assert names_in(ram_path) == []

    with during_step(2, run_another):
        train(base, rows, ram_path)
    assert_same(ram_path, unbroken)
    assert names_in(ram_path) == FINISHED


@pytest.mark.parametrize("is_free", [True, False])
def test_a_state_that_is_gone_is_not_called_saved(is_free, base, rows, stopped, capsys):
    def empty_and_stop():
        for path in stopped.iterdir():
            path.unlink()
        if not is_free:
            (stopped / "notes.txt").write_text("Mine.")
        stop()

    with pytest.raises(KeyboardInterrupt), during_step(2, empty_and_stop):
        train(base, rows, stopped, save_every=0)
    assert ("Step 5 of 6 is saved" in capsys.readouterr().err) == is_free
    assert saved_steps(stopped) == [5] * is_free
    assert (stopped / RECORD).exists() == is_free


@pytest.mark.parametrize("upload", ["layerfeed-state", "adapter_model"])
def test_another_job_is_refused_during_the_first_upload(upload, base, rows, s3):
    """The bucket shows nothing of it yet, and the adapter would end up under the other's record."""
    bucket, refusals = s3.new_bucket(), []
    output = f"s3://{bucket}/out"

    def start_another(request):
        if request.is_write and upload in request.target and not refusals:
            try:
                refusals.append(train(base, rows, output, rank=8, rows_per_step=5))
            except LayerfeedError as error:
                refusals.append(error)

    with FaultProxy(s3.port) as proxy:
        proxy.script = start_another
        options = {"storage_options": {"endpoint_url": proxy.url}, "rows_per_step": 5}
        train(base, rows, output, save_every=0 if "state" in upload else 300, **options)
    assert "holds a job with rank=4" in str(refusals[0])
    record = s3.client.get_object(Bucket=bucket, Key=f"out/{RECORD}")["Body"].read()
    assert json.loads(record)["job"]["rank"] == 4


def test_a_job_that_was_killed_in_its_first_save(base, rows, stopped, unbroken):
    with pytest.raises(LayerfeedError, match=r"give another output\.$"):
        train(base, rows, stopped, rank=2)
    (state,) = stopped.glob("*state*")
    state.rename(f"{state}.unfinished")
    with pytest.raises(LayerfeedError, match=r"saved nothing.*you can empty the folder"):
        train(base, rows, stopped, rank=2)

    before = rows.read_bytes()
    (stopped / f"{RECORD}.unfinished").symlink_to(mine := shutil.copy(rows, stopped.parent))
    assert_same(train(base, rows, stopped), unbroken)
    assert names_in(stopped) == FINISHED
    assert Path(mine).read_bytes() == before


def test_a_record_that_is_removed_is_written_again(base, rows, stopped, unbroken):
    with during_step(2, (stopped / RECORD).unlink):
        train(base, rows, stopped, save_every=0)
    assert_same(stopped, unbroken)
    assert names_in(stopped) == FINISHED


def test_a_run_that_was_taken_over_leaves_the_later_ones_record(base, rows, ram_path):
    def take_over():
        edit_json(ram_path / RECORD, run="later")

    with pytest.raises(LayerfeedError, match="taken over"), at_update(1, take_over):
        train(base, rows, ram_path, save_every=0)
    assert names_in(ram_path) == [RECORD]


def test_outputs_in_the_data_folder_are_not_data(base, rows, stopped, unbroken):
    folder = stopped.parent
    shutil.copy(rows, folder)
    shutil.copytree(unbroken, folder / "finished")
    shutil.copytree(stopped, folder / "another")
    assert_same(train(base, folder, stopped), unbroken)


def test_an_adapter_is_not_trained_further_in_its_own_folder(base, rows, unbroken):
    with pytest.raises(LayerfeedError, match=r"from an adapter is a new job.*another output"):
        train(base, rows, unbroken, adapter=unbroken, rank=None)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({}, "go on with dtype"),
        ({"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}, "new output with dtype"),
    ],
)
def test_weights_that_are_not_finite_are_not_written(options, cure, base, rows, ram_path):
    def spoil(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.fill_(torch.inf)

    usual = {"epochs": 1, "rows_per_step": 5, "dtype": "float16", "cache_dir": ram_path / "cache"}
    with (
        pytest.raises(LayerfeedError, match=f"weights after step 1 are not finite.*{cure}"),
        register_optimizer_step_post_hook(spoil),
    ):
        train(base, rows, ram_path / "out", **usual, **options)
    assert names_in(ram_path / "out") == []


def test_a_loss_that_is_not_finite_stops_the_job_and_leaves_the_last_step(base, rows, ram_path):
    with pytest.raises(LayerfeedError, match=r"loss of step 2 is nan.*lower learning_rate"):
        train(base, rows, ram_path, learning_rate=1e30)
    assert saved_steps(ram_path) == [1]
    (state,) = ram_path.glob("*state*")
    assert all(tensor.isfinite().all() for tensor in load_file(state).values())


def test_a_job_that_saved_nothing_leaves_the_output_free(base, rows, ram_path):
    broken = shutil.copytree(base, ram_path / "broken")
    spoil = {"model.norm.weight": torch.full([64], torch.inf)}
    edit_tensors(broken / "model.safetensors", lambda tensors: tensors | spoil)
    with pytest.raises(
        LayerfeedError, match=r"held-out loss before training is nan. Check.*verify"
    ):
        train(broken, rows, ram_path / "out", eval_data=rows)
    assert names_in(ram_path / "out") == []


def test_a_job_in_a_bucket_outlives_a_fault_of_the_models_store(base, rows, unbroken, s3, capsys):
    source = s3.upload(base)
    bucket = s3.new_bucket()
    s3.put(bucket, "rows.jsonl", rows.read_bytes())
    places = source, f"s3://{bucket}/rows.jsonl", f"s3://{bucket}/out"

    def read(name):
        return s3.client.get_object(Bucket=bucket, Key=f"out/{name}")["Body"].read()

    with FaultProxy(s3.port) as proxy:
        keys = {"endpoint_url": proxy.url, "key": KEY, "secret": SECRET}
        options = {"storage_options": keys, "host_memory": "min"}

        def deny(is_denied):
            refusal = error_reply(403, "AccessDenied")
            proxy.script = lambda request: refusal if is_denied(request) else None

        deny(lambda request: request.is_write)
        with pytest.raises(LayerfeedError, match="s3:PutObject"):
            train(*places, **options)
        assert "tokens/s" not in capsys.readouterr().err

        deny(lambda _: False)
        lose_model = partial(deny, lambda request: "model.safetensors" in request.target)
        with pytest.raises(LayerfeedError, match="denied"), at_update(4, lose_model):
            train(*places, **options)
        assert "Step 4 of 6 is saved" in capsys.readouterr().err

    train(*places)
    assert "Resuming after step 4" in capsys.readouterr().err
    listed = s3.client.list_objects_v2(Bucket=bucket, Prefix="out/")["Contents"]
    assert [each["Key"] for each in listed] == [f"out/{name}" for name in FINISHED]
    found = load(read("adapter_model.safetensors"))
    torch.testing.assert_close(found, weights_of(unbroken), rtol=0, atol=1e-4)
    assert json.loads(read("adapter_config.json"))["base_model_name_or_path"] == source


@pytest.mark.usefixtures("impatient")
def test_training_goes_on_while_the_output_is_out_of_reach(base, rows, s3, caplog, capsys):
    with FaultProxy(s3.port) as proxy:
        outage = error_reply(500, "InternalError")
        proxy.script = lambda request: outage if "state-000002" in request.target else None
        options = {"storage_options": {"endpoint_url": proxy.url}, "save_every": 0, "epochs": 1}
        train(base, rows, f"s3://{s3.new_bucket()}/out", **options)
    assert "Step 2 is not saved, and training goes on" in caplog.text
    assert "The adapter is in s3://" in capsys.readouterr().err


def test_the_adapter_names_its_base_without_credentials(rows, server, ram_path):
    source = server.url.replace("://", "://user:hunter2@") + "?signature=hunter2"
    train(source, rows, ram_path, epochs=1, rows_per_step=5)
    assert server.url in (ram_path / "adapter_config.json").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in ram_path.iterdir())
