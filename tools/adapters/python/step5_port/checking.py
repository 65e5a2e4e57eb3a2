"""Runs `step5 check` from Python, and from pytest."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .command import find_command
from .trace import Trace

Verdict = Literal["exact", "conformant", "approximate", "wrong"]
Location = str | os.PathLike[str]


class CheckError(RuntimeError):
    """No verdict was reached: the input cannot be used (status 2), or the machine failed (3)."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Finding:
    tap: str
    position: int
    verdict: Verdict
    cause: str | None
    fix: str | None
    detail: str

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Finding":
        return cls(**{name: fields[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class Report:
    """It is true only if the check passed, and prints as the command does."""

    verdict: Verdict
    passed: bool
    first: Finding | None
    findings: tuple[Finding, ...] = field(repr=False)
    text: str = field(repr=False)
    fields: dict[str, Any] = field(repr=False)  # the whole JSON report

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text

    def assert_passed(self) -> None:
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.passed:
            raise AssertionError(self.text)


def check(
    trace: Trace | Location,
    model: Location,
    *,
    require: Literal["exact", "conformant", "approximate"] = "conformant",
    profile: Location | None = None,
    weights: Location | None = None,
    options: Sequence[Location] = (),
    command: Location | None = None,
) -> Report:
    """Judges a trace. `options` are further arguments, such as ["--backend", "cuda"]."""
    with tempfile.TemporaryDirectory(prefix="step5-") as folder:
        report = Path(folder) / "report.json"
        if isinstance(trace, Trace):
            trace.save(saved := Path(folder) / "trace.safetensors")
            trace = saved
        named = {"model": model, "require": require, "profile": profile, "weights": weights}
        flags = [f"--{name}={os.fspath(x)}" for name, x in named.items() if x is not None]
        done = subprocess.run(
            [command or find_command(), "check", *flags, "--json", report, *options, "--", trace],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode not in (0, 1) or not report.exists():
            message = done.stderr.strip() or f"step5 ended with status {done.returncode}"
            raise CheckError(message, done.returncode)
        fields = json.loads(report.read_bytes())
    return Report(
        verdict=fields["verdict"],
        passed=fields["passed"],
        first=Finding.of(fields["first"]) if fields["first"] else None,
        findings=tuple(map(Finding.of, fields["findings"])),
        text=done.stdout + done.stderr,
        fields=fields,
    )


def assert_conformant(
    trace: Trace | Location,
    model: Location,
    *,
    profile: Location | None = None,
    weights: Location | None = None,
    options: Sequence[Location] = (),
    command: Location | None = None,
) -> Report:
    """Raises an AssertionError with the diagnosis, unless the trace is conformant or exact."""
    __tracebackhide__ = True
    report = check(trace, model, profile=profile, weights=weights, options=options, command=command)
    report.assert_passed()
    return report
