"""Reads the manual's commands, and runs them as a reader would.

Each `sh` and `console` block runs in an empty folder. A file that it names is made by
manual_files.py. In a `console` block the lines after `$ COMMAND` must be what it prints, where "…"
stands for anything. A block that cannot run here has this line above it:

    <!-- not run: needs a GPU -->
"""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "golden/README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"(?:^<!-- not run: ([^\n]+) -->\n+)?^```(\w*)\n(.*?)^```$", re.M | re.S)
NEVER_RUN = {
    r"^(tools/|cmake |pip |apt )": "builds, installs or runs a script of the source tree",
    r"--backend cuda": "needs a GPU",
    r"^step5 bench\b": "is a benchmark",
}


@dataclass
class Block:
    page: str
    line: int
    commands: list[tuple[str, str | None]]  # each with what it prints, if that is shown
    excuse: str | None = None

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def text(self):
        return "\n".join(command for command, _ in self.commands)

    @property
    def reason_not_to_run(self):
        if self.page == "docs/tutorial.md":
            return "needs PyTorch, and is run as a whole by slow_wheel.py"
        evident = (why for pattern, why in NEVER_RUN.items() if re.search(pattern, self.text, re.M))
        return self.excuse or next(evident, None)


def blocks_of(page):
    text = page.read_text()
    for match in FENCED.finditer(text):
        excuse, language, body = match.groups()
        if language == "sh":
            commands = [(body, None)]
        elif language == "console":
            shown = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", body, re.M)
            commands = [(command, output or None) for command, output in shown]
        else:
            continue
        line = text.count("\n", 0, match.start(2)) + 1
        yield Block(str(page.relative_to(ROOT)), line, commands, excuse)


def prose_of(page):
    return FENCED.sub("", page.read_text())


def uses_in(script):
    """Each (subcommand, its flags) that follows the word step5."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;")
        lexer.whitespace_split = True
        words = list(lexer)
        for at, word in enumerate(words[:-1]):
            if word not in ("step5", "build/step5") or not re.fullmatch(r"\w[\w-]*", words[at + 1]):
                continue
            rest = [*words[at + 2 :], "--"]
            end = next(i for i, each in enumerate(rest) if each in ("--", "|", "&&", "||", ";"))
            flags = [each.split("=")[0] for each in rest[:end] if re.match(r"--?[a-z]", each)]
            yield words[at + 1], flags


def as_pattern(shown):
    pattern = re.escape(shown).replace(re.escape("\n…\n"), "\n(.*\n)*")
    return re.sub(r"^…\\\n", "(.*\n)*", pattern).replace("…", ".*")


def run(block, folder, program, timeout=300):
    """Returns a complaint, or None."""
    path = [folder, Path(program).parent, Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {
        "PATH": os.pathsep.join(map(str, path)),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    for command, shown in block.commands:
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        status = 1 if re.search(r"^(FAIL|CHANGED)", shown or "", re.M) else 0
        if done.returncode != status:
            return f"$ {command}\nexited with {done.returncode}:\n{done.stdout}{done.stderr}"
        if shown and not re.fullmatch(as_pattern(shown), done.stdout):
            return f"$ {command}\nis shown to print:\n{shown}\nbut printed:\n{done.stdout}"
    return None
