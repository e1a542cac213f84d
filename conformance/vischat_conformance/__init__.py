"""Checks a vision-language runtime against llama.cpp, and says where it first went wrong."""

from vischat_conformance.backend import (
    Backend,
    Batch,
    Clip,
    Pair,
    Part,
    Session,
    Sound,
    Trace,
    View,
)
from vischat_conformance.errors import ConformanceError
from vischat_conformance.runner import check_backend
from vischat_conformance.suite import Suite

__all__ = [
    "Backend",
    "Batch",
    "Clip",
    "ConformanceError",
    "Pair",
    "Part",
    "Session",
    "Sound",
    "Suite",
    "Trace",
    "View",
    "check_backend",
]
