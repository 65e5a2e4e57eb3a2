"""How the harness treats a port's process. The jobs are of the cheapest kind, chat framing."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT

PRELUDE = """
import json, os, signal, subprocess, sys, time
job = json.load(open(sys.argv[-1]))
def reply(**fields):
    with open(job["reply"], "w") as file:
        json.dump({"id": job["id"], "status": "done", **fields}, file)
def answer():
    with open(job["out"], "w") as out:
        subprocess.run([os.environ["PROGRAM"], "frame", "--jsonl", job["cases"]], stdout=out)
def leave_children():
    stubborn = "trap '' TERM; exec sleep 600"
    pids = [subprocess.Popen(["sh", "-c", stubborn], start_new_session=new).pid for new in (0, 1)]
    with open("pids.new", "w") as file:
        json.dump([os.getpid(), *pids], file)
    os.rename("pids.new", "pids")
print("loading the model", flush=True)
"""


def port(script):
    return (sys.executable, "-S", "-c", PRELUDE + script)


@pytest.fixture
def certify(step5, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROGRAM", step5.program)

    def run(command, *options, status=1, areas="frame"):
        done = step5("certify", "--areas", areas, *options, "--", *command, status=status)
        certificate = json.loads(Path("step5-certificate/certificate.json").read_text())
        (area,) = (area for area in certificate["areas"] if area["name"] == "frame")
        return area["cases"][0], done.stdout, certificate

    return run


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def survivors():
    return [pid for pid in json.loads(Path("pids").read_text()) if Path(f"/proc/{pid}").exists()]


def test_chatter_and_children_do_no_harm(certify):
    script = 'leave_children(); print(\'{"status": "failed"}\'); answer(); reply(later_field=1)'
    case, _, _ = certify(port(script), status=0)
    assert (case["status"], case["verdict"]) == ("passed", "exact")
    assert "loading the model" in Path("step5-certificate", case["log"]).read_text()
    assert survivors() == []


@pytest.mark.parametrize(
    ("script", "failure", "detail"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "crash", "signal 9"),
        ("answer(); reply(); sys.exit(3)", "crash", "status 3"),
        ("reply(status='failed', reason='no memory'); sys.exit(1)", "failed", "no memory"),
        ("answer()", "garbage", "without writing its reply"),
        ("open(job['reply'], 'wb').write(b'\\xff{')", "garbage", "expected JSON"),
        ("open(job['reply'], 'w', 1).write('ok\\n'); time.sleep(600)", "garbage", "expected JSON"),
        ("reply(status='fine')", "garbage", "done, unsupported or failed"),
        ("os.mkfifo(job['reply'])", "garbage", "without writing its reply"),
        ("reply(more=True); time.sleep(600)", "garbage", "answers.jsonl: cannot open"),
        ("os.mkfifo(job['out']); reply()", "garbage", "expected a regular file"),
        ("open(job['out'], 'w').write('{\"prompt\": \"\"}'); reply()", "garbage", "has 1 answers"),
        ("os.link(job['cases'], job['out']); reply()", "garbage", "prompt is missing"),
        ("answer(); reply(id='00-earlier')", "stale", "00-earlier"),
    ],
)
def test_a_failure_is_reported_with_its_log(certify, script, failure, detail):
    case, printed, certificate = certify(port("leave_children(); " + script))
    assert (case["status"], case["failure"], case["verdict"]) == ("failed", failure, None)
    assert detail in case["detail"]
    assert "loading the model" in case["log_tail"]
    assert "| loading the model" in printed
    assert not certificate["passed"]
    assert Path("step5-certificate", case["job"], "job.json").exists()
    assert survivors() == []


def test_a_hang_is_ended_at_the_limit(certify):
    script = "signal.signal(signal.SIGTERM, signal.SIG_IGN); leave_children(); time.sleep(600)"
    case, _, _ = certify(port(script), "--timeout", 2.5)
    assert (case["failure"], case["detail"]) == ("timeout", "the port did not reply within 2.5 s")
    assert survivors() == []


def test_a_flood_keeps_its_start_and_end(certify):
    case, _, _ = certify(port("print('x' * 20_000_000); sys.exit('last words')"))
    log = Path("step5-certificate", case["log"]).read_text()
    assert log.startswith("loading") and log.endswith("last words\n") and len(log) < 9_000_000


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_port_outlives_the_harness(step5, tmp_path, monkeypatch, sent):
    monkeypatch.chdir(tmp_path)
    command = ["certify", "--areas", "frame,parse", "--", *port("leave_children(); input()")]
    harness = subprocess.Popen(
        [step5.program, *command],
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(Path("pids").exists)
    os.killpg(harness.pid, sent)
    harness.wait()
    if sent == signal.SIGKILL:
        return wait_for(lambda: not survivors())
    assert (harness.returncode, survivors()) == (1, [])
    certificate = json.loads(Path("step5-certificate/certificate.json").read_text())
    frame, parse = (area["cases"][0] for area in certificate["areas"][-2:])
    assert (frame["failure"], parse["status"]) == ("interrupted", "not run")


def test_a_process_for_each_job_or_one_for_all(step5, certify):
    for options, starts in (((), 1), (("--once",), 3)):
        counted = ("sh", "-c", 'echo >> starts; exec "$@"', "sh", step5.program, "serve", *options)
        _, _, certificate = certify(counted, areas="tokenize,frame,parse", status=0)
        assert (certificate["verdict"], certificate["warnings"]) == ("exact", [])
        assert len(Path("starts").read_text()) == starts
        Path("starts").unlink()


def test_a_new_process_follows_a_crash(step5, certify):
    script = """
if job["kind"] == "tokenize": sys.exit(9)
answer(); reply()"""
    case, printed, _ = certify(port(script), areas="tokenize,frame")
    assert case["status"] == "passed"
    assert "FAIL: failed in tokenize" in printed


def test_words_reach_the_port_as_they_stand(certify):
    words = ["a b", "$HOME", "; touch x", "[1,2]", "", "--help", "--", "*", "'"]
    script = "json.dump(sys.argv[1:-1], open('words', 'w')); answer(); reply()"
    certify((*port(script), *words), status=0)
    assert json.loads(Path("words").read_text()) == words


def test_a_refusal_is_no_pass(certify):
    case, printed, certificate = certify(port("reply(status='unsupported', reason='no template')"))
    assert (case["status"], certificate["verdict"]) == ("unsupported", None)
    assert "not certified  unsupported: no template" in printed
    junit = ElementTree.parse("step5-certificate/certificate.xml")
    assert junit.find("*[@name='frame']/testcase/skipped") is not None
    assert junit.find("*[@name='certificate']/testcase/failure") is not None


def test_what_a_port_says_stays_text(certify):
    text = "</pre><script>alert(1)</script>]]>&\"'\x1b[2J\x9b\x00\uffff{0}"
    script = f"""
sys.stdout.buffer.write({text.encode()!r} + b'\\xff\\n')
reply(status='failed', reason={text!r}, versions={{{text!r}: {text!r}}})"""
    case, printed, certificate = certify(port(script))
    assert case["detail"] == text
    assert certificate["versions"]["port"] == {text: text}
    assert not set(printed) & set("\x1b\x9b\x00")
    error = ElementTree.parse("step5-certificate/certificate.xml").find(".//error")
    assert error.get("message").startswith("</pre><script>alert(1)</script>]]>&\"'")
    page = Path("step5-certificate/certificate.html").read_text()
    assert "<script" not in page
    assert "&#60;script&#62;alert(1)" in page


def test_the_documented_port_is_complete(certify):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.S)[1]
    case, _, _ = certify((sys.executable, "-c", example))
    assert (case["status"], case["detail"]) == ("unsupported", "model jobs only")


def test_unusable_requests_cost_nothing(step5, certify):
    serve = (step5.program, "serve")
    certify(serve, status=0)
    for options, complaint in [
        (("--", "no-such-port"), "cannot be run"),
        (("--", "python port.py"), "there is no shell"),
        ((), "after --"),
        (("--areas", "fp9", "--", *serve), "expected one of bf16"),
        (("--tier", "dense", "--skip", "dense-limit", "--", *serve), "needs the area"),
        (("--profile", "absent.json", "--", *serve), "absent.json"),
        (("--timeout", "1m", "--", *serve), "expected seconds"),
        (("stray", "--", *serve), "before --"),
    ]:
        assert complaint in step5.refusal("certify", *options)
    assert Path("step5-certificate/certificate.json").exists()
    Path("mine/logs").mkdir(parents=True)
    assert "step5 did not write" in step5.refusal("certify", "--out", "mine", "--", *serve)
