import io
import os
import re
import select
import shutil
import signal
import string
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from layerfeed.cli.main import main
from tests.support.chats import template, write_scripted
from tests.support.checkpoints import TINY, edit_json, edit_tensors, reference, write_confident
from tests.support.file_server import FileServer, Response

N = 6


@pytest.fixture(scope="module")
def speller(ram):
    """A model that writes letters without end, so that its replies tokenize as they were made."""
    folder = write_confident(ram / "speller", num_hidden_layers=2)
    (folder / "chat_template.jinja").write_text(template())
    letters = AutoTokenizer.from_pretrained(folder).encode(string.ascii_lowercase)
    others = [token for token in range(TINY["vocab_size"]) if token not in letters]
    edit_json(folder / "generation_config.json", suppress_tokens=others)

    def mute_others(tensors):  # For a draft, which guesses without the generation config.
        tensors["lm_head.weight"][others] = 0
        return tensors

    edit_tensors(folder / "model.safetensors", mute_others)
    return folder


@pytest.fixture(scope="module")
def reply_to(speller):
    """transformers' reply to a prompt, which is given as the template writes it."""
    model, tokenizer = reference(speller), AutoTokenizer.from_pretrained(speller)

    def reply_to(prompt, count=N):
        ids = torch.tensor([tokenizer.encode(prompt)])
        tokens = model.generate(ids, max_new_tokens=count, do_sample=False)
        return tokenizer.decode(tokens[0, ids.shape[1] :])

    return reply_to


def asking(*texts):
    """The prompt for these messages, which the user and the assistant say in turn."""
    roles = ["user", "assistant"] * len(texts)
    return "".join(f"[{r}]{text}" for r, text in zip(roles, texts, strict=False)) + "[assistant]"


class Typist(io.TextIOBase):
    """A terminal's input, on which each line comes when it is asked for. A function is called."""

    def __init__(self, steps, idle_descriptor):
        self._steps = iter(steps)
        self.fileno = lambda: idle_descriptor

    def isatty(self):
        return True

    def readline(self):
        while callable(step := next(self._steps, None)):
            step()
        return "" if step is None else f"{step}\n"


@pytest.fixture
def chat(capsys, monkeypatch):
    """Run a chat on a text, which is piped, or on a list of steps, which is typed."""
    idle = os.pipe()

    def chat(source, given, *flags):
        stdin = io.StringIO(given) if isinstance(given, str) else Typist(given, idle[0])
        monkeypatch.setattr(sys, "stdin", stdin)
        status = main(["chat", str(source), "--device", "cpu", "-n", str(N), *map(str, flags)])
        out, err = capsys.readouterr()
        return status, out.splitlines(), err

    yield chat
    for descriptor in idle:
        os.close(descriptor)


@pytest.fixture
def computed():
    """The tokens of each call of any model."""
    calls = []

    def note(module, args):
        if isinstance(module, torch.nn.Embedding):
            calls.append(args[0].flatten().tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield calls


def test_each_turn_is_transformers_reply_and_computes_only_what_is_new(
    chat, speller, reply_to, computed
):
    questions = ["a long first question", "second", "third"]
    flags = ["--system", "Be brief", "--host-memory", "min"]
    status, replies, err = chat(speller, "\n".join(questions), *flags)
    lengths = [len(call) for call in computed]

    said = []
    for question in questions:
        said += [question, reply_to("[system]Be brief" + asking(*said, question))]
    assert (status, replies) == (0, said[1::2])
    # This tokenizer has a token for each byte. The last token of a reply is not yet computed.
    new = [len("[system]Be brief" + asking(questions[0]))]
    new += [1 + len(asking(question)) for question in questions[1:]]
    assert lengths == [length for first in new for length in [first, *[1] * (N - 1)]]
    assert f"{sum(new[:2]) + 2 * (N - 1)} of {sum(new) + 2 * (N - 1)} prompt tokens cached" in err


def test_commands_empty_lines_and_messages_of_several_lines(chat, speller, reply_to):
    lines = ["\ufeffone\r", "", "  ", "/help", "/clear", '"""', "  two", "", '/exit"""', "/exit"]
    status, replies, err = chat(speller, "\n".join([*lines, "never read"]))
    assert (status, replies) == (0, [reply_to(asking("one")), reply_to(asking("  two\n\n/exit"))])
    assert "/continue  Go on" in err
    assert chat(speller, '"""/etc/hosts\nis')[1] == [reply_to(asking("/etc/hosts\nis"))]
    quoting = '"""Add.""" Good?'
    assert chat(speller, f"{quoting}\n/exit\nno")[1] == [reply_to(asking(quoting))]


def test_a_reply_that_is_cut_goes_on_and_is_kept_whole(chat, speller, reply_to):
    _, replies, err = chat(speller, "one\n/continue\ntwo")
    whole = reply_to(asking("one"), 2 * N)
    assert replies == [whole[:N], whole[N:], reply_to(asking("one", whole, "two"))]
    assert "cut at the limit of -n. /continue" in err


def test_a_refused_message_leaves_a_cut_reply_to_go_on(chat, speller, reply_to):
    _, replies, err = chat(speller, ["one", "y" * 5000, "/continue"])
    assert "Shorten it" in err
    assert "".join(replies) == reply_to(asking("one"), 2 * N)


def test_sampling_follows_the_seed_and_differs_between_replies(chat, speller):
    runs = [
        chat(speller, "hi\n/clear\nhi", "--temperature", 50, "--seed", seed)[1]
        for seed in (1, 1, 7)
    ]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_a_draft_gives_the_same_replies_in_fewer_passes(chat, speller, reply_to, tmp_path):
    trace = tmp_path / "trace.json"
    flags = ["--draft", speller, "--trace", trace, "--host-memory", "min"]
    _, replies, _ = chat(speller, "one\ntwo", *flags)
    first = reply_to(asking("one"))
    assert replies == [first, reply_to(asking("one", first, "two"))]
    assert 2 <= len(re.findall(r'"pass \d+"', trace.read_text())) < 2 * N


def test_the_oldest_turns_give_way_in_a_full_context(chat, speller, reply_to, ram_path):
    short = shutil.copytree(speller, ram_path / "short")
    edit_json(short / "config.json", max_position_embeddings=120)
    filling = "x" * (118 - len("[system]s" + asking("")))
    steps = ["a", "b", "c", "d", "e", "y" * 120, "f", filling, "/continue"]
    status, replies, err = chat(short, steps, "--system", "s")

    assert status == 0
    assert replies[4] == reply_to("[system]s" + asking("d", replies[3], "e"))
    assert err.count("forgets the oldest 3 turns") == 2
    assert "prompt of 146 tokens, and the model's context holds 120" in err
    assert replies[5] == reply_to("[system]s" + asking("d", replies[3], "e", replies[4], "f"))
    assert replies[6:] == [reply_to("[system]s" + asking(filling), 2)]
    assert "cut, since the model's context is full" in err
    assert "error: The model's context is full" in err


@pytest.mark.parametrize(
    ("markers", "field"), [((), "reasoning_content"), (("<think>", "</think>"), "thinking")]
)
def test_reasoning_is_printed_apart_and_goes_back_to_the_template(
    chat, ram_path, computed, markers, field
):
    write_scripted(ram_path, "<think>Hm</think>Yes</s>", markers)
    thought = "{% if m.F %}<think>{{ m.F }}</think>{% endif %}".replace("F", field)
    (ram_path / "chat_template.jinja").write_text(template(thought + "{{ m.content }}"))
    status, replies, err = chat(ram_path, "one\ntwo\n/continue", "-n", 30)

    assert (status, replies) == (1, ["Yes", "Yes"])
    assert len(re.findall("^Hm$", err, re.MULTILINE)) == 2
    assert "No reply was cut short" in err
    # Had the reasoning been left out, the answer would have moved, and been computed again.
    _, second = [call for call in computed if len(call) > 1]
    assert AutoTokenizer.from_pretrained(ram_path).decode(second) == asking("two")


def test_a_store_that_fails_loses_nothing(chat, speller, reply_to, computed, monkeypatch):
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "0")
    with FileServer(speller) as server:

        def fail_after(calls):
            last = len(computed) + calls
            server.fault = lambda *_: Response(403) if len(computed) > last else None

        steps = ["one", lambda: fail_after(3), "two", lambda: fail_after(1000), "/continue"]
        steps += [lambda: fail_after(0), "lost", lambda: fail_after(1000), "three"]
        status, replies, err = chat(server.url, steps, "--host-memory", "min")
        fail_after(2)
        piped = chat(server.url, "one\ntwo", "--host-memory", "min")

    first, begun, rest, nothing, third = replies
    assert (status, nothing) == (0, "")
    assert begun
    assert begun + rest == reply_to(asking("one", first, "two"), len(begun) + N)
    assert third == reply_to(asking("one", first, "two", begun + rest, "three"))
    assert err.count("layerfeed: error: ") == 2
    assert "a new message replaces this one" in err
    assert (piped[0], len(piped[1])) == (1, 1)


def test_a_slip_or_ctrl_c_ends_a_piped_chat_and_not_a_typed_one(chat, speller, reply_to):
    def interrupt():
        raise KeyboardInterrupt

    status, replies, err = chat(speller, ["/claer", "/continue", interrupt, "one"])
    assert (status, replies) == (0, [reply_to(asking("one"))])
    assert "There is no command /claer" in err
    assert chat(speller, "/claer\none")[:2] == (1, [])


def test_ctrl_c_that_is_held_down_does_not_end_the_chat(chat, speller, reply_to):
    pressed = []

    def press_again(_):
        del sys.stderr.write
        pressed.append(True)
        signal.raise_signal(signal.SIGINT)

    def hold_down():
        sys.stderr.write = press_again  # The key repeats while the first press is answered.
        signal.raise_signal(signal.SIGINT)

    status, lines, _ = chat(speller, [hold_down, "one"])
    assert (status, pressed) == (0, [True])
    assert lines == [reply_to(asking("one"))]


def test_what_cannot_chat_is_refused_at_the_start(chat, copy):
    refusal = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    (copy / "chat_template.jinja").write_text(refusal + template())
    status, _, err = chat(copy, [], "--system", "Be brief")
    assert (status, "No system role" in err) == (1, True)

    (copy / "chat_template.jinja").unlink()
    status, _, err = chat(copy, [])
    assert status == 1
    assert re.fullmatch("layerfeed: error: .*no chat template.*layerfeed generate.\n", err)


class Terminal:
    """A program on a real pseudo-terminal, which turns Ctrl-C into a signal."""

    def __init__(self, *arguments):
        import termios

        self._keys, self._other_end = os.openpty()
        modes = termios.tcgetattr(self._other_end)
        modes[3] |= termios.NOFLSH  # Or Ctrl-C would drop what has not been read yet.
        termios.tcsetattr(self._other_end, termios.TCSANOW, modes)
        self._unread = ""
        # The leader of a session that opens a terminal gets its signals.
        shell = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._other_end)]
        variables = {"PYTHONPATH": str(Path(__file__).parents[2] / "src"), "TERM": "xterm"}
        self.process = subprocess.Popen(
            [*shell, sys.executable, "-m", "layerfeed", *arguments],
            env=os.environ | variables | {"NO_COLOR": "1", "INPUTRC": os.devnull},
            start_new_session=True,
        )

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern, self._unread)):
            assert self.process.poll() is None, self._unread
            if select.select([self._keys], [], [], 1)[0]:
                self._unread += os.read(self._keys, 4096).decode(errors="replace")
                self._unread = re.sub(r"\r|\^C|\x1b\[[\d?]*[a-zA-Z]", "", self._unread)
        self._unread = self._unread[match.end() :]
        return match

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)
        os.close(self._other_end)


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's pseudo-terminals.")
def test_ctrl_c_on_a_terminal_stops_a_reply_in_the_middle_of_a_pass(speller, reply_to, request):
    is_held, is_released = threading.Event(), threading.Event()

    def hold(*_):
        is_held.set()
        is_released.wait()

    with FileServer(speller) as server:
        flags = ["--device", "cpu", "--host-memory", "min", "--no-progress"]
        terminal = Terminal("chat", server.url, *flags)
        request.addfinalizer(terminal.close)
        try:
            terminal.expect(">>> ")
            terminal.type("one\nmore\n")  # As a paste comes.
            said = terminal.expect(r"\.\.\. .*\n([a-z]{3})")[1]
            server.fault = hold
            is_held.wait()
            terminal.type("\x03")
            rest = terminal.expect(r"(.*)\nStopped. /continue goes on from there.")[1]
        finally:
            is_released.set()
        said += rest
        assert said == reply_to(asking("one\nmore"), len(said))

        terminal.expect(">>> ")
        terminal.type("two\n")
        second = terminal.expect(r"two\n([a-z]{6})")[1]
        assert second == reply_to(asking("one\nmore", said, "two"))
        terminal.type("\x03")
        terminal.expect(">>> ")
        terminal.type("/clear\n/help\n")  # Typed ahead, they are two commands and no paste.
        assert terminal.expect(r"starts afresh|\.\.\. ")[0] == "starts afresh"
        terminal.expect("(?s)End the chat.*>>> ")
        terminal.type("\x04")
        assert terminal.process.wait() == 0
