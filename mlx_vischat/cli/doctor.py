"""`vischat doctor`: whether this machine computes what llama.cpp does, and what to do if not."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import typer

from mlx_vischat.cli import options
from mlx_vischat.cli.output import note
from mlx_vischat.kernels import HostKernels, Kernels, device, select_kernels
from mlx_vischat.kernels.metal import self_checks
from mlx_vischat.weights.loader import gigabytes

if TYPE_CHECKING:
    from vischat_conformance.outcome import Report

_PACKAGES = ("mlx-vischat", "mlx", "numpy", "gguf", "pillow")
_SETTINGS = [
    f"VISCHAT_{name}" for name in ("KERNELS", "METAL_KERNELS", "HOST_LOOPS", "GPU", "MEMORY_GB")
]
_CASES_RETRIED = 4


@dataclass(frozen=True)
class Finding:
    """`status` is "passed", "failed" or "skipped"."""

    name: str
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Switch:
    """A setting that may avoid a fault: a dtype, or an environment variable and its value."""

    dtype: str | None = None
    variable: str | None = None
    value: str = "0"

    def __str__(self) -> str:
        return f"--dtype {self.dtype}" if self.dtype else f"{self.variable}={self.value}"


_STOCK_KERNELS = Switch(variable="VISCHAT_METAL_KERNELS")
_PLAINER_LOOPS = [Switch(variable="VISCHAT_HOST_LOOPS", value=v) for v in ("portable", "numpy")]


def doctor(dtype: options.DtypeOption = None, as_json: options.JsonOption = False) -> None:
    """Check this machine's results against llama.cpp's, on tiny models. Nothing is downloaded."""
    kernels = select_kernels(dtype=dtype)
    note("Running the self-checks and the quick conformance cases...")
    kernel_findings = list(_check_custom_kernels(kernels))
    conformance = _run_cases(dtype)
    failed_cases = [one for one in conformance.outcomes if one.status == "failed"]
    findings = [
        *kernel_findings,
        Finding("conformance", "passed" if conformance.ok else "failed", conformance.summary),
        *(Finding(one.case.id, "failed", one.describe()) for one in failed_cases),
    ]
    is_healthy = all(finding.status != "failed" for finding in findings)
    switch = None
    if failed_cases:
        step = -(-len(failed_cases) // _CASES_RETRIED)
        switch = _find_switch(kernels, [one.case.id for one in failed_cases[::step]])
    elif any(finding.status == "failed" for finding in kernel_findings):
        switch = _STOCK_KERNELS
    report = {
        "machine": _machine(kernels),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "checks": [asdict(finding) for finding in findings],
        "ok": is_healthy,
        "switch": switch and str(switch),
        "verdict": _verdict(is_healthy, switch),
    }
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    raise typer.Exit(0 if is_healthy else 1)


def _machine(kernels: Kernels) -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "device": device.device_name(),
        "kernels": kernels.describe(),
        "available_bytes": device.memory_limit(),
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }


def _check_custom_kernels(kernels: Kernels) -> Iterator[Finding]:
    for check in self_checks():
        name = f"{check.name} kernel"
        if not kernels.uses_metal:
            yield Finding(name, "skipped", "it runs only on Metal, with the mlx kernels")
        elif check.is_switched_off:
            yield Finding(name, "skipped", f"switched off by {_STOCK_KERNELS}")
        elif faults := check.faults(kernels.dtype):
            yield Finding(name, "failed", "it " + "; it ".join(faults))
        else:
            yield Finding(name, "passed", f"{len(check.variants)} variants")


def _run_cases(dtype: str | None, cases: Sequence[str] = ()) -> Report:
    # Imported here, so that other commands never wait for the suite to load.
    from vischat_conformance import check_backend
    from vischat_conformance.adapters.mlx_vischat import MlxVischat

    return check_backend(MlxVischat(None, dtype), cases, quick=True)


def _find_switch(kernels: Kernels, cases: Sequence[str]) -> Switch | None:
    """The first switch under which the failed cases pass. The fastest are tried first."""
    # Another kernel set's default may be coarser, and its looser limits would hide the fault.
    dtype = device.dtype_name(kernels.precision)
    other_set = "host" if kernels.name == "mlx" else "mlx"
    candidates = [
        *([_STOCK_KERNELS] if kernels.uses_metal else []),
        *([Switch(dtype="float32")] if dtype != "float32" else []),
        *(_PLAINER_LOOPS if isinstance(kernels, HostKernels) else []),
        Switch(variable="VISCHAT_KERNELS", value=other_set),
        *([Switch(variable="VISCHAT_GPU")] if device.has_gpu() else []),
    ]
    for switch in candidates:
        note(f"Trying the failed cases with {switch}...")
        with _applied(switch):
            if _run_cases(switch.dtype or dtype, cases).ok:
                return switch
    return None


@contextmanager
def _applied(switch: Switch) -> Iterator[None]:
    environment, default_device = dict(os.environ), mx.default_device()
    try:
        if switch.variable:
            os.environ[switch.variable] = switch.value
        device.obey_gpu_switch()
        yield
    finally:
        mx.set_default_device(default_device)
        os.environ.clear()
        os.environ.update(environment)


def _verdict(is_healthy: bool, switch: Switch | None) -> str:
    if is_healthy:
        return "PASSED: this machine's results agree with llama.cpp's."
    advice = f"Use {switch}, which avoids the fault" if switch else "No switch avoids the fault"
    return f"FAILED. {advice}. Please report it, with the output of `vischat doctor --json`."


def _as_text(report: dict[str, Any]) -> str:
    machine = report["machine"]
    facts = {
        "system": machine["system"],
        "device": machine["device"],
        "memory": f"{gigabytes(machine['available_bytes'])} for models",
        "kernels": machine["kernels"],
        "versions": ", ".join(f"{name} {number}" for name, number in report["versions"].items()),
        "settings": " ".join(f"{name}={value}" for name, value in machine["settings"].items()),
    }
    lines = [f"{name:<10}{value}" for name, value in facts.items() if value]
    for check in report["checks"]:
        detail = check["detail"].removeprefix(f"{check['name']}: ").replace("\n", "\n" + " " * 8)
        lines.append(f"{check['status']:<10}{check['name']}: {detail}")
    return "\n".join([*lines, "", report["verdict"]])
