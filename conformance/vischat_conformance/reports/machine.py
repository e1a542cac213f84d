"""JSON and JUnit XML."""

import json
import math
import re
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vischat_conformance.outcome import CaseOutcome, Check, Report, Status

JSON_FORMAT = 1
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_json(report: Report) -> str:
    document = {
        "format": JSON_FORMAT,
        "ok": report.ok,
        "backend": report.backend,
        "profile": report.profile,
        "reference": report.reference,
        "counts": report.counts,
        "stale": report.stale,
        "stages": report.stages,
        "not_run": report.not_run,
        "cases": [_case(outcome) for outcome in report.outcomes],
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _case(outcome: CaseOutcome) -> dict[str, Any]:
    return {
        "id": outcome.case.id,
        "status": outcome.status,
        "first_fault": outcome.first_fault.stage if outcome.first_fault else None,
        "deviation": outcome.deviation or None,
        "seconds": round(outcome.seconds, 3),
        "stages": [_check(check) for check in outcome.checks],
    }


def _check(check: Check) -> dict[str, Any]:
    texts = ("message", "layer", "cause", "reason", "warning")
    return {
        "stage": check.stage,
        "status": check.status,
        "error": check.error if check.error is None or math.isfinite(check.error) else None,
        "limit": check.limit,
        **{name: getattr(check, name) or None for name in texts},
    }


def to_junit(report: Report) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="vischat-conformance", errors="0")
    properties = SubElement(suite, "properties")
    for name, value in (("backend", report.backend), ("profile", report.profile)):
        SubElement(properties, "property", name=name, value=value)
    for outcome in report.outcomes:
        case, fault = outcome.case, outcome.first_fault
        test = SubElement(
            suite, "testcase", classname=case.pair, name=case.name, time=f"{outcome.seconds:.3f}"
        )
        if fault:
            tag = "failure" if fault.status == Status.FAILED else "skipped"
            message = f"{fault.stage}: {fault.message}"
            SubElement(test, tag, message=message).text = outcome.describe()
    for case_id in report.not_run:
        pair, name = case_id.split("/")
        SubElement(SubElement(suite, "testcase", classname=pair, name=name), "skipped")
    problems = report.stale + ([] if report.checked_anything else [report.summary])
    for number, problem in enumerate(problems, 1):
        test = SubElement(suite, "testcase", classname="run", name=f"problem {number}")
        SubElement(test, "failure", message=problem)
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    indent(root)
    body = _NOT_XML.sub("?", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'
