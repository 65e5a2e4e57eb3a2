"""Which cards the build chooses, and when it leaves CUDA out. nvcc and nvidia-smi are stand-ins."""

import shutil
import subprocess

import pytest
from support import ROOT


def decide(folder, mode, cards, release, *settings):
    for name, body in {
        "nvidia-smi": f"printf '{cards}'; [ -n '{cards}' ]",
        "nvcc": f"printf 'release {release}, V\\nsm_80\\nsm_89\\nsm_90\\n'",
    }.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    script = folder / "decide.cmake"
    script.write_text(
        f"cmake_minimum_required(VERSION 3.25)\ninclude({ROOT}/ref_cuda/toolkit.cmake)\n"
        'message("${no_cuda}${CMAKE_CUDA_ARCHITECTURES}")'
    )
    command = [shutil.which("cmake"), f"-DSTEP5_CUDA={mode}", *settings, "-P", script]
    done = subprocess.run(command, env={"PATH": folder}, capture_output=True, text=True, check=True)
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("mode", "cards", "decision"),
    [
        ("AUTO", "9.0\\n9.0\\n", "90a-real"),
        ("AUTO", "8.9\\n9.0\\n", "89-real;90a-real"),
        ("AUTO", "12.0\\n", "80-virtual"),
        ("AUTO", "7.5\\n", "no GPU"),
        ("AUTO", "", "no GPU"),
        ("ON", "", "90a-real;80-virtual"),
    ],
)
def test_the_cards_at_hand_get_machine_code(tmp_path, mode, cards, decision):
    found = f"-DCMAKE_CUDA_COMPILER={tmp_path}/nvcc"
    assert decide(tmp_path, mode, cards, "12.4", found).partition(" was")[0] == decision


def test_an_old_nvcc_is_left_out(tmp_path):
    assert decide(tmp_path, "ON", "9.0", "11.8") == "nvcc is 11.8, and 12.0 or later is needed"
