"""Every subcommand with a terminal, a pipe, a full disk and an interrupt."""

import json
import os
import pty
import re
import resource
import shlex
import shutil
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest
import safetensors
from support import ROOT, Step5

ERASE = "\r\x1b[K"
MODEL = "synth:mini:1:vocab_size=2048:num_hidden_layers=1"
DEEP = "synth:mini:1:vocab_size=2048:num_hidden_layers=92"
# Each runs in an empty folder beside the inputs, and writes `out`.
QUICK = {
    "synth": "mini --set vocab_size=512 --set num_hidden_layers=1 --out out",
    "record": f"--model {MODEL} --random-tokens 9 --out out",
    "check": f"--model {MODEL} ../trace.safetensors --html out",
    "check-weights": "--model ../model ../model --json out",
    "merge": "../part.json --json out",
    "diff": "../trace.safetensors ../trace.safetensors --json out",
    "bisect": f"--model {MODEL} --random-tokens 9 --out out -- {Step5.program} serve",
    "certify": f"--areas frame --out out -- {Step5.program} serve",
    "import": f"../trace.safetensors --map ../map.json --model {MODEL} --out out",
    "vectors": "add --size small --out out",
    "check-op": "../vectors --backend cpu --json out",
    "inspect": "../model --json out",
    "convert": "--model ../model --recipe all --out out",
    "generate": f"--model {MODEL} --raw ../text --max-tokens 2 --json out",
    "check-text": "frame ../answers.jsonl --json out",
    # These only print.
    "matrix": f"--model {MODEL} --tokens 16 --fault norm-plain-scale",
    "tokenize": "--tokenizer synth:mini ../text",
    "frame": "../messages.json",
    "parse": "../text",
    "text-cases": "frame",
    "tile": "640x480",
}
WRITERS = [name for name, words in QUICK.items() if " out" in words]
# These stop at their first line, or are stopped.
LONG = {
    "conform": "--json out",
    "synth": "mini --set num_hidden_layers=92 --out out",
    "record": f"--model {DEEP} --random-tokens 200 --taps logits --out out --digest digest",
    "check": f"--model synth:mini {ROOT}/golden/vendor/mini-layer-outputs.safetensors --html out",
    "vectors": "all --out out",
    "convert": f"--model {DEEP} --out out",
    "generate": f"--model {DEEP} --raw ../text --max-tokens 9999 --json out",
    "matrix": "",
}


@pytest.fixture(scope="module")
def inputs(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for words in (
        "synth mini --set vocab_size=512 --set num_hidden_layers=1 --out model",
        f"record --model {MODEL} --random-tokens 9 --out trace.safetensors",
        f"check --model {MODEL} trace.safetensors --shard 0/1 --json part.json",
        "vectors add --size small --out vectors",
    ):
        step5(*words.split(), cwd=folder)
    cases = step5("text-cases", "frame").stdout
    (folder / "answers.jsonl").write_text(step5("frame", "--jsonl", input=cases).stdout)
    (folder / "text").write_text("Name a tree.")
    (folder / "messages.json").write_text('[{"role": "user", "content": "Hi"}]')
    rules = [{"to": "embed", "tensor": "embed"}]
    (folder / "map.json").write_text(json.dumps({"tokens": {"tensor": "tokens"}, "taps": rules}))
    return folder


@pytest.fixture
def here(inputs, monkeypatch):
    """The working folder, which takes the temporary files too."""
    folder = inputs / "here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("TERM", "xterm")
    yield folder
    shutil.rmtree(folder)


def start(name, words, prepare=lambda: None, **streams):
    def prepare_child():
        for number in (signal.SIGINT, signal.SIGHUP):  # a test runner may ignore them
            signal.signal(number, signal.SIG_DFL)
        prepare()

    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [Step5.program, *name.split(), *shlex.split(words)]
    return subprocess.Popen(command, text=True, preexec_fn=prepare_child, **streams)


def ending(process):
    """The exit status, and all that went to standard error but warnings."""
    errors = process.communicate(timeout=300)[1]
    return process.returncode, re.sub(r"step5: warning: .*\n", "", errors)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def leftovers(folder):
    """All but the files that tell a later run that the folder is its own."""
    own = (".step5-jobs", "manifest.json", "conversion.unfinished.json")
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in own]
    return [*folder.glob("step5-*"), *files]


class Terminal:
    def __init__(self, name, words, columns=80):
        self.reader, writer = pty.openpty()
        termios.tcsetwinsize(writer, (24, columns))
        self.process = start(name, words, stdout=subprocess.DEVNULL, stderr=writer)
        os.close(writer)

    def read(self):
        try:
            return os.read(self.reader, 1 << 16).decode(errors="replace")
        except OSError:  # the other end is closed
            return ""

    def read_to_end(self):
        text = "".join(iter(self.read, ""))
        os.close(self.reader)
        return self.process.wait(), re.sub(r"step5: warning: .*\n", "", text)


def test_no_subcommand_is_forgotten():
    assert set(Step5.subcommands()) - set(QUICK) - set(LONG) == {"serve", "bench"}


@pytest.mark.parametrize("name", QUICK)
def test_a_pipe_gets_no_progress(here, name):
    assert ending(start(name, QUICK[name])) == (0, "")
    assert os.listdir() == (["out"] if name in WRITERS else [])


@pytest.mark.parametrize(
    "name",
    [
        "synth",
        "record",
        "check",
        "diff",
        "bisect",
        "certify",
        "import",
        "vectors",
        "check-op",
        "matrix",
    ],
)
def test_a_terminal_gets_progress_that_fits_and_is_erased(here, name):
    status, text = Terminal(name, QUICK[name], columns=20).read_to_end()
    lines = text.split(ERASE)
    assert (status, lines[0], lines[-1]) == (0, "", "")
    assert 0 < max(map(len, lines)) < 20


@pytest.mark.parametrize("name", [*QUICK, "conform", "--help", "--version"])
def test_output_that_is_lost_is_no_pass(here, name):
    reader, closed_pipe = os.pipe()
    os.close(reader)
    words = (LONG | QUICK).get(name, "")
    line = "step5: cannot write standard output: Broken pipe\n"
    assert ending(start(name, words, stdout=closed_pipe)) == (3, line)
    os.close(closed_pipe)
    assert not list(here.glob("step5-*"))


def test_standard_output_may_be_full_or_closed(here):
    with open("/dev/full", "w") as full:
        assert ending(start("check", QUICK["check"], stdout=full)) == (
            3,
            "step5: cannot write standard output: No space left on device\n",
        )
    os.remove("out")
    status, line = ending(start("generate", QUICK["generate"], lambda: os.close(1)))
    assert (status, os.listdir()) == (3, [])
    assert "cannot write standard output" in line


def test_a_lost_warning_changes_no_verdict(here):
    with open("/dev/full", "w") as full:
        assert start("import", QUICK["import"], stderr=full).wait() == 0


def test_a_report_can_be_appended_to_a_log(here):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        assert ending(start("merge", "../part.json --junit /dev/stdout", stdout=log)) == (0, "")
    assert re.match(r"earlier\n<\?xml.*\nPASS", Path("log").read_text(), re.S)


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_no_part_of_a_file(here, name):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    status, line = ending(start(name, QUICK[name], small_disk))
    assert (status, leftovers(here)) == (3, [])
    assert re.fullmatch(r"step5: \S+: cannot write: File too large\n", line)


@pytest.mark.parametrize("name", LONG)
def test_an_interrupt_ends_long_work_in_one_line(here, name):
    terminal = Terminal(name, LONG[name])
    assert terminal.read().startswith(ERASE)
    if name == "matrix":
        wait_until(lambda: list(here.glob("step5-*/*")))
    terminal.process.send_signal(signal.SIGINT)
    status, text = terminal.read_to_end()
    advice = "; run the same command again to resume" if name == "convert" else ""
    assert (status, text.split(ERASE)[-1]) == (-2, f"step5: interrupted by SIGINT{advice}\r\n")
    for file in leftovers(here):  # the cases and shards that were finished
        assert name in ("vectors", "convert")
        assert safetensors.deserialize(file.read_bytes())


def start_waiting_for_input(prepare=lambda: None):
    process = start("check-text", "frame --json out", prepare, stdin=subprocess.PIPE)
    files = Path(f"/proc/{process.pid}/fd")

    def has_opened_its_output():
        try:
            return any(os.readlink(file).startswith(os.getcwd()) for file in files.iterdir())
        except FileNotFoundError:  # a file was closed meanwhile
            return False

    wait_until(has_opened_its_output)
    return process


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_it_dies_of_the_signal_and_keeps_the_earlier_file(here, sent):
    Path("out").write_text("earlier")
    process = start_waiting_for_input()
    process.send_signal(sent)
    assert ending(process) == (-sent, f"step5: interrupted by {sent.name}\n")
    assert (os.listdir(), Path("out").read_text()) == (["out"], "earlier")


def test_under_nohup_a_hangup_is_ignored(here):
    process = start_waiting_for_input(lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.send_signal(signal.SIGHUP)
    process.communicate(Path("../answers.jsonl").read_text())
    assert process.returncode == 0


@pytest.mark.parametrize("twice", [False, True])
def test_an_interrupted_bisection_removes_its_checkpoint(here, twice):
    port = "trap 'touch asked' TERM; touch started; sleep 99 & wait; " + ("sleep 99" * twice)
    process = start("bisect", f'--model {MODEL} --out out -- sh -c "{port}"')
    wait_until(Path("started").exists)
    assert list(here.glob("step5-*"))
    process.terminate()
    if twice:
        wait_until(Path("asked").exists)
        process.terminate()
        assert ending(process) == (-signal.SIGTERM, "step5: interrupted by SIGTERM\n")
    else:
        assert "interrupted" in process.communicate()[0]
        assert process.returncode == 1
    assert not list(here.glob("step5-*"))


def test_threads_that_cannot_start_are_the_machines_failure(step5, here):
    environment = os.environ | {"OMP_STACKSIZE": "1000000G"}
    options = "--model", MODEL, "../trace.safetensors", "--threads", 2
    assert "--threads" in step5("check", *options, status=3, env=environment).stderr
