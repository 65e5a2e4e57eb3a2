"""Connects a Python port of Step-5-Preview to the step5 harness. See docs/adapters.md."""

from .hooks import Input, Output, record
from .overlay import Overlay
from .protocol import Feed, Job, Prefix, Request, Unsupported, serve
from .trace import PaddedBatch, Trace
from .values import Values

__all__ = [
    "Feed",
    "Input",
    "Job",
    "Output",
    "Overlay",
    "PaddedBatch",
    "Prefix",
    "Request",
    "Trace",
    "Unsupported",
    "Values",
    "record",
    "serve",
]
