"""The manual and --help are true: their commands run, their flags exist and their links lead."""

import functools
import re
import shutil

import manual
import pytest
from manual_files import Files
from support import ROOT, Step5

ADVICE = """
Mend the page or, if it names a file that a reader would have, add that to manual_files.py.
If it needs a GPU, real weights, minutes or an outside engine, put this line above the block:
<!-- not run: THE REASON -->"""
SLOW_EXAMPLES = dict.fromkeys(
    ("conform", "certify", "serve"), "runs a whole suite, as other tests do"
)
BLOCKS = [block for page in manual.PAGES for block in manual.blocks_of(page)]


@functools.cache
def help_of(*subcommand):
    return Step5()(*subcommand, "--help").stdout


def require_flags(place, subcommand, flags):
    assert subcommand in Step5.subcommands(), f"{place}: step5 has no subcommand {subcommand}"
    known = re.findall(r"(?:^  |,)(--?[a-z][\w-]*)", help_of(subcommand), re.M)
    unknown = [flag for flag in flags if flag not in known]
    assert not unknown, f"{place}: `step5 {subcommand} --help` does not list {unknown}"


@pytest.fixture(scope="module")
def follow(step5, own_trace, mini_folder, tmp_path_factory):
    files = Files(step5, own_trace, mini_folder)

    def run(block):
        for subcommand, flags in manual.uses_in(block.text):
            require_flags(block, subcommand, flags)
        for script in re.findall(r"(?<![\w/])tools/[\w./-]+", block.text):
            assert (ROOT / script).exists(), f"{block}: there is no {script}"
        if "mpirun" in block.text and not shutil.which("mpirun"):
            pytest.skip(f"{block}: Open MPI is not installed")
        if block.reason_not_to_run:
            pytest.skip(f"{block} {block.reason_not_to_run}")
        folder = tmp_path_factory.mktemp("reader")
        files.provide(block, folder)
        if complaint := manual.run(block, folder, step5.program):
            pytest.fail(f"{block}:\n{complaint}{ADVICE}", pytrace=False)
        shutil.rmtree(folder)

    return run


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_of_commands_runs(follow, block):
    follow(block)


@pytest.mark.parametrize("subcommand", Step5.subcommands())
def test_help_has_an_example_that_runs(follow, subcommand):
    example = help_of(subcommand).partition("\nExample:\n")[2].strip()
    assert subcommand in dict(manual.uses_in(example))
    assert re.search(rf"^  {subcommand} +\w", help_of(), re.M), "it has no summary"
    assert f"`{subcommand}`" in (ROOT / "README.md").read_text()
    place = f"step5 {subcommand} --help"
    follow(manual.Block(place, 1, [(example, None)], SLOW_EXAMPLES.get(subcommand)))


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(ROOT)))
class TestProse:
    def test_its_commands_and_files_exist(self, page):
        for code in re.findall(r"`([^`]+)`", manual.prose_of(page)):
            first, _, rest = code.replace("\n", " ").partition(" ")
            command = f"step5 {code}" if first in Step5.subcommands() and rest else code
            if command.startswith("step5 "):
                for subcommand, flags in manual.uses_in(command):
                    require_flags(page.name, subcommand, flags)
            if re.fullmatch(
                r"(ref_cpu|ref_cuda|fixtures|golden|conformance|tools)/[\w./-]*", first
            ):
                assert (ROOT / first).exists(), f"{page.name}: there is no {first}"

    def test_its_links_lead_somewhere(self, page):
        for file, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.prose_of(page)
        ):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: there is no {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", manual.prose_of(target), re.M)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name}: {target.name} has only {anchors}"


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in manual.PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme
    ] == []
