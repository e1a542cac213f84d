"""Runs built-in cases on this engine, as `vischat-conformance run` does."""

from contextlib import closing

from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.runner import AdapterSource, adapter_runner
from vischat_conformance.suite import Suite


def run_cases(
    *patterns, backend=None, suite=None, profile=None, expected=None, stages=(), quick=False
):
    backend, suite = backend or MlxVischat("host"), suite or Suite()
    with closing(AdapterSource(backend, suite, tracebacks=True)) as source:
        runner = adapter_runner(source, profile, expected, stages=stages)
        outcomes = [runner.run_case(case) for case in suite.select(patterns, quick=quick)]
    return runner.report(backend.describe(), outcomes)
