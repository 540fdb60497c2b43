"""`layerfeed finetune`, in processes that are really killed."""

import inspect
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import layerfeed
from layerfeed.cli.main import main, make_parser
from tests.support.finetuning import (
    FINISHED,
    OPTIONS,
    assert_same,
    names_in,
    train,
    write_rows,
    write_small,
)

FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
# One process pays for the imports. Its child gets SIGTERM in step 3. Then it resumes the job
# itself, and is killed before the state of step 5 is whole.
TWO_KILLS = """
import os, signal, sys
import layerfeed.api.finetuning
from layerfeed.cli.main import main
from tests.support.finetuning import at_update, during_step

def kill(number):
    os.kill(os.getpid(), number)

def die_in_next_save():
    def cut_and_die(descriptor):
        os.ftruncate(descriptor, 9000)
        kill(signal.SIGKILL)
    os.fsync = cut_and_die

if not os.fork():
    with during_step(3, lambda: kill(signal.SIGTERM)):
        main(sys.argv[1:])
print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
with at_update(3, die_in_next_save):
    main([*sys.argv[1:], "--save-every", "0"])
"""


def test_every_argument_of_the_function_has_a_flag():
    flags = ["--eval-data=e", "--max-length=9", "--save-every=1", "--alpha=2", "--seed=3", *FLAGS]
    flags += ["--no-progress", "--target-modules", "a", "b"]
    parsed = vars(make_parser().parse_args(["finetune", "model", "-i", "in", "-o", "out", *flags]))
    arguments = inspect.signature(layerfeed.finetune).parameters
    assert parsed.keys() - {"run", "debug"} == arguments.keys() - {"options"}
    assert parsed["target_modules"] == ["a", "b"]


def test_a_job_that_is_killed_twice_ends_with_the_adapter_of_an_unbroken_one(ram_path, capsys):
    base, rows = write_small(ram_path / "base"), write_rows(ram_path / "rows.jsonl")
    output = ram_path / "out"
    arguments = ["finetune", str(base), "-i", str(rows), "-o", str(output), "--device=cpu", *FLAGS]
    command = [sys.executable, "-c", TWO_KILLS, *arguments]
    killed = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (killed.stdout, killed.returncode) == ("143\n", -signal.SIGKILL), killed.stderr
    assert "Step 2 of 6 is saved" in killed.stderr
    assert "Resuming after step 2 of 6" in killed.stderr
    assert "Traceback" not in killed.stderr
    assert any(name.endswith(".unfinished") for name in names_in(output))

    assert main([*arguments, "--progress"]) == 0
    shown = capsys.readouterr().err
    assert "Resuming after step 4 of 6" in shown
    assert "100%|" in shown
    assert "| step 6 of 6, loss" in shown
    assert names_in(output) == FINISHED
    assert_same(output, train(base, rows, ram_path / "unbroken", progress=False))
    assert "tokens/s" not in capsys.readouterr().err


def test_a_glob_that_the_shell_expanded_gets_a_hint(capsys):
    with pytest.raises(SystemExit):
        main(["finetune", "model", "-i", __file__, __file__, "-o", "out"])
    assert "put a glob in quotes" in capsys.readouterr().err
