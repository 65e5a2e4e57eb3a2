"""tools/run for a user who may not install packages."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import ROOT

NOBODY = 65534


@pytest.mark.parametrize("sudo", [None, "exit 1"], ids=["without sudo", "refused by sudo"])
def test_it_says_what_to_ask_an_administrator(sudo):
    with tempfile.TemporaryDirectory() as name:  # pytest's folders are closed to other users
        tools = Path(name)
        tools.chmod(0o755)
        for script in ("run", "common.sh"):
            shutil.copy(ROOT / "tools" / script, tools)
        for program in ("bash", "dirname"):
            (tools / program).symlink_to(shutil.which(program))
        stand_ins = {"dpkg-query": '[ "$4" = cmake ] || echo installed', "sudo": sudo}
        for program, body in stand_ins.items():
            if body:
                (tools / program).write_text(f"#!/bin/sh\n{body}\n")
                (tools / program).chmod(0o755)
        done = subprocess.run(
            [tools / "bash", tools / "run"],
            env={"PATH": name},
            cwd=name,
            user=NOBODY if os.geteuid() == 0 else None,
            capture_output=True,
            text=True,
            check=False,
        )
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr == (
        "step5: packages are missing, and you cannot use sudo. Have this run as root, then try "
        "again:\n  apt-get update && apt-get install --no-install-recommends cmake\n"
    )


def test_it_waits_for_a_busy_package_manager(tmp_path):
    busy_once = '[ -e seen ] || { touch seen; echo "E: Could not get lock /x" >&2; exit 100; }'
    done = subprocess.run(
        ["bash", "-c", 'source "$0"; with_apt sh -c "$1"', ROOT / "tools/common.sh", busy_once],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr == "Waiting for another package manager to finish\n"
