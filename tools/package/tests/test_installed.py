"""What `cmake --install` and the wheel deliver, used from outside the checkout."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, Step5

FIRST_RELEASE = Path(__file__).parent / "first_release"
RELEASED = (FIRST_RELEASE / "headers.txt").read_text().split()


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", Path(Step5.program).parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved prefix")


def test_conform_reads_the_installed_goldens(prefix, tmp_path):
    golden = prefix / "share/step5/golden"
    for source in [*ROOT.glob("golden/vendor/*"), *ROOT.glob("golden/digests/*")]:
        assert (golden / source.relative_to(ROOT / "golden")).read_bytes() == source.read_bytes()
    (golden / "vendor/dot16.safetensors").unlink()
    (tmp_path / "link").symlink_to(prefix / "bin/step5")
    error = run("./link", "conform", status=2, cwd=tmp_path)
    assert f"{golden}/vendor/dot16.safetensors: cannot open" in error


def test_installed_headers_and_cmake_files_need_no_checkout(prefix):
    include = prefix / "include/step5"
    for header in include.rglob("*.hpp"):
        for name in re.findall(r'^#include "(.+)"', header.read_text(), re.MULTILINE):
            assert (include / name).is_file(), f"{header} includes {name}"
    package = list(prefix.rglob("*.cmake"))
    assert package
    assert [path for path in package if str(ROOT) in path.read_text()] == []


def test_the_installed_headers_are_those_listed_and_the_released_ones_stay_the_same(prefix):
    include = prefix / "include/step5"
    listed = re.findall(r"^(\w+) (\S+)$", (include / "headers.txt").read_text(), re.MULTILINE)
    installed = {str(path.relative_to(include)) for path in include.rglob("*.hpp")}
    assert installed == {header for _, header in listed}
    assert {header for status, header in listed if status == "released"} == set(RELEASED)

    included = " ".join(path.read_text() for path in include.rglob("*.hpp"))
    internal = [header for status, header in listed if status == "internal"]
    assert [header for header in internal if f'#include "{header}"' not in included] == []


def test_a_program_written_for_the_first_release_still_works(prefix, tmp_path):
    (tmp_path / "all_headers.hpp").write_text("".join(f'#include "{name}"\n' for name in RELEASED))
    run(
        "cmake", "-G", "Ninja", "-S", FIRST_RELEASE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "first_release", cwd=tmp_path).splitlines() == [
        "own trace: exact",
        "seeded: wrong at layers.0.attn_gated, gate-missing",
        "found by hand: gate-missing",
        "overridden: wrong at layers.0.attn_norm",
        "own executor: 35 ops",
        "inversion: 0 kept, 1 dropped",
        "permitted: 1",
        "kernel: exact",
    ]


def test_an_outside_project_links_the_libraries(prefix, tmp_path):
    """With the CUDA Toolkit if there is one, and without."""
    for hidden in "OFF", "ON":
        log = run(
            *("cmake", "-G", "Ninja", "-S", ROOT / "tools/package/consumer", "-B", tmp_path),
            f"-DCMAKE_PREFIX_PATH={prefix}",
            f"-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit={hidden}",
        )
        run("cmake", "--build", tmp_path)
        assert "wrong" in run(tmp_path / "consumer", cwd=tmp_path)
    assert "step5_CUDA is FALSE" in log


def test_a_c_project_finds_the_trace_header_alone(prefix, tmp_path):
    (tmp_path / "main.c").write_text('#include "step5_trace.h"\nint main(void) { return 0; }\n')
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(c C)\n"
        "find_package(step5 REQUIRED COMPONENTS trace)\n"
        "add_executable(c main.c)\ntarget_link_libraries(c step5::trace)\n"
    )
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", tmp_path / "build")


def test_the_wheel_is_typed_complete_and_of_the_programs_version(step5, tmp_path):
    source = ROOT / "tools/adapters/python"
    flags = "--no-deps", "--no-build-isolation", "--no-index", "-w", tmp_path
    run(sys.executable, "-m", "pip", "wheel", *flags, source)
    version = step5("--version").stdout.split()[-1]
    assert f'version = "{version}"' in (ROOT / "tools/package/pyproject.toml").read_text()
    with zipfile.ZipFile(tmp_path / f"step5_port-{version}-py3-none-any.whl") as wheel:
        assert {"step5_port/py.typed", "step5_port/gguf_map.json"} <= set(wheel.namelist())
        metadata = wheel.read(f"step5_port-{version}.dist-info/METADATA").decode()
    assert re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE) == ["numpy"]
