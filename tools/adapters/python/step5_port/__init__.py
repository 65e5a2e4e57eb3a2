"""Connects a Python port of Step-5-Preview to the step5 harness. See docs/adapters.md."""

from .checking import CheckError, Finding, Report, assert_conformant, check
from .hooks import Input, Output, record
from .overlay import Overlay
from .protocol import Feed, Job, Prefix, Request, Unsupported, serve
from .trace import PaddedBatch, Trace
from .values import Values

__all__ = [
    "CheckError",
    "Feed",
    "Finding",
    "Input",
    "Job",
    "Output",
    "Overlay",
    "PaddedBatch",
    "Prefix",
    "Report",
    "Request",
    "Trace",
    "Unsupported",
    "Values",
    "assert_conformant",
    "check",
    "record",
    "serve",
]
