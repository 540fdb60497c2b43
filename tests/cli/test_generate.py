import io
import re
import sys

import pytest
from transformers import AutoTokenizer

from layerfeed.cli.main import main
from tests.support.checkpoints import edit_json, reference


def expected_text(folder, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    tokens = reference(folder).generate(ids, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True) + "\n"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(["generate", *map(str, arguments), "--device", "cpu", "-n", "12"])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ([], "[user]hello[bot]"),
        (["--raw"], "hello"),
        (["--system", "be brief"], "[system]be brief[user]hello[bot]"),
        (["--temperature", "0", "--host-memory", "min", "--exact"], "[user]hello[bot]"),
    ],
)
def test_generate_is_greedy_and_uses_the_template(run, copy, flags, prompt):
    edit_json(copy / "generation_config.json", do_sample=True, temperature=5.0)
    status, out, err = run(copy, "hello", *flags)
    assert (status, out) == (0, expected_text(copy, prompt))
    assert re.search(r"tokens/s, .* GB/s, limited by (reading|compute)\n$", err)


def test_prompt_from_standard_input(run, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffhello"))
    assert run(tiny, "-", "--raw")[1] == expected_text(tiny, "hello")


def test_sampling_follows_the_seed(run, tiny):
    texts = [run(tiny, "hi", "--temperature", "1.5", "--seed", seed)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["hi", "--host-memory", "1kB"], "too small"), (["", "--raw"], "prompt is empty")],
)
def test_an_error_is_one_line(run, tiny, arguments, message):
    status, out, err = run(tiny, *arguments)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"layerfeed: error: .*{message}.*\n", err)


@pytest.mark.parametrize("flag", [["-n", "0"], ["--top-p", "2"], ["--storage-options", "{key"]])
def test_bad_flags(run, tiny, flag):
    with pytest.raises(SystemExit, match="2"):
        run(tiny, "hi", *flag)
