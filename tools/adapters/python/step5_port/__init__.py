"""Connects a Python port of Step-5-Preview to the step5 harness. See docs/adapters.md."""

from .hooks import Input, Output, record
from .overlay import Overlay
from .protocol import Job, Request, Unsupported, serve
from .trace import PaddedBatch, Trace
from .values import Values

__all__ = [
    "Input",
    "Job",
    "Output",
    "Overlay",
    "PaddedBatch",
    "Request",
    "Trace",
    "Unsupported",
    "Values",
    "record",
    "serve",
]
