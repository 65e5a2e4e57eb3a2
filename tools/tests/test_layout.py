"""Includes point one way, as docs/architecture.md says."""

import re

import pytest
from support import ROOT

# A file may include from its own folder and from those before it. Some entries are a pair of files.
FOLDERS = [
    "ref_cpu/base",
    "ref_cpu/formats",
    "ref_cpu/checkpoint",
    "ref_cpu/model",
    "ref_cpu/scalar",
    "ref_cpu/vector",
    "ref_cpu/fp32",
    "ref_cpu/text",
    "fixtures",
    "ref_cuda",
    "golden",
    "golden/converter",
    "conformance/verdict",
    "conformance/outcome",
    "conformance/backends",
    "conformance/oracle",
    "conformance/faults",
    "conformance/port",
    "conformance/replay",
    "conformance/profile",
    "conformance/shards",
    "conformance/report",
    "conformance/weights",
    "conformance/noise",
    "conformance/diagnosis",
    "conformance/check",
    "conformance/diff",
    "conformance/text",
    "conformance/suites",
    "conformance/resume",
    "conformance/vectors",
    "conformance/certify",
    "tools/cli",
    "tools/bench",
    "tools",
]


def rank(path):
    holders = [folder for folder in FOLDERS if re.match(rf"{folder}\b", path)]
    assert holders, f"{path} is in no folder that this test lists"
    return FOLDERS.index(max(holders, key=len))


@pytest.fixture(scope="module")
def includes():
    """{file: the project's headers that it names}, outside tests."""
    tops = {folder.split("/")[0] for folder in FOLDERS}
    found = {}
    for file in (file for top in tops for file in (ROOT / top).rglob("*")):
        path = file.relative_to(ROOT)
        is_exempt = "tests" in path.parts or path.is_relative_to("tools/package/released")
        if file.suffix in (".cpp", ".hpp", ".cu", ".cuh") and not is_exempt:
            named = re.findall(r'^#include "(\w+/.*)"', file.read_text(), re.M)
            found[str(path)] = {header for header in named if header.split("/")[0] in tops}
    assert "ref_cpu/model/ops.hpp" in found["ref_cpu/model/layer.hpp"]
    return found


def reached_from(file, includes):
    reached, pending = set(), [file]
    while pending:
        new = includes.get(pending.pop(), set()) - reached
        reached |= new
        pending += new
    return reached


def test_a_folder_includes_only_from_those_before_it(includes):
    pairs = [(file, header) for file, headers in includes.items() for header in headers]
    assert [(a, b) for a, b in pairs if rank(b) > rank(a) or "/tests/" in b] == []


def test_no_header_includes_itself(includes):
    assert [file for file in includes if file in reached_from(file, includes)] == []


def test_the_scalar_reference_has_no_threads_or_simd():
    for file in (ROOT / "ref_cpu/scalar").iterdir():
        assert not re.search(r"parallel|#pragma omp|<thread>|intrin\.h|clones", file.read_text()), (
            file
        )


def test_device_code_is_spared_the_heavy_libraries(includes):
    for source in (file for file in includes if file.endswith(".cu")):
        for file in {source} | reached_from(source, includes):
            assert not re.search(r"#include <(nlohmann|Eigen|CLI)/", (ROOT / file).read_text()), (
                file
            )
