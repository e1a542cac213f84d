"""Runs `vischat doctor` in this process, so that a planted fault reaches it."""

import json

from typer.testing import CliRunner

import vischat_conformance
from mlx_vischat.cli.app import app


def keep_to(monkeypatch, case):
    """Only this case, which saves a test most of its time."""
    check = vischat_conformance.check_backend
    monkeypatch.setattr(
        vischat_conformance,
        "check_backend",
        lambda backend, cases, **options: check(backend, cases or [case], **options),
    )


def run_doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", "--json", *arguments], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["ok"] else 1)
    return report


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}
