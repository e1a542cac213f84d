"""`vischat doctor`: whether this machine computes the right results, and what to do if not."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

import mlx.core as mx
import typer

from mlx_vischat.api.loading import load
from mlx_vischat.api.pair import Pair
from mlx_vischat.cli import options
from mlx_vischat.cli.model_check import compare, record
from mlx_vischat.cli.output import note
from mlx_vischat.kernels import HostKernels, Kernels, device, select_kernels
from mlx_vischat.kernels.metal import self_checks
from mlx_vischat.kernels.metal.probes import PROBES, stock_faults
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
_HOST_KERNELS = Switch(variable="VISCHAT_KERNELS", value="host")
_PLAINER_LOOPS = [Switch(variable="VISCHAT_HOST_LOOPS", value=v) for v in ("portable", "numpy")]


def doctor(
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="Check this model's own files, not the tiny models."),
    ] = None,
    mmproj: options.MmprojOption = None,
    max_image_tokens: options.MaxImageTokensOption = None,
    dtype: options.DtypeOption = None,
    kv_bits: options.KVBitsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Check this machine's results: on tiny models against llama.cpp's, or with -m on your own."""
    kernels = select_kernels(dtype=dtype, kv_bits=kv_bits)
    note("Running the self-checks...")
    kernel_findings = list(_check_custom_kernels(kernels))
    stock = _check_stock_operations(kernels)
    if model is None:
        results, switch = _check_cases(kernels, dtype)
    else:
        load_pair = partial(load, model, mmproj, max_image_tokens=max_image_tokens, draft="off")
        results, switch = _check_model(kernels, dtype, load_pair)
    findings = [*kernel_findings, stock, *results]
    is_healthy = _all_pass(findings)
    if _all_pass(results) and not is_healthy:
        switch = _STOCK_KERNELS if _all_pass([stock]) else _HOST_KERNELS
    report = {
        "machine": _machine(kernels),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "checks": [asdict(finding) for finding in findings],
        "ok": is_healthy,
        "switch": switch and str(switch),
        "verdict": _verdict(is_healthy, switch, "float32's" if model else "llama.cpp's"),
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


def _check_stock_operations(kernels: Kernels) -> Finding:
    name = "stock operations"
    if not (kernels.name == "mlx" and device.acts_as_gpu()):
        return Finding(name, "skipped", "they are compared only on a GPU, with the mlx kernels")
    if faults := stock_faults(kernels.dtype):
        return Finding(name, "failed", "\n".join(faults))
    return Finding(name, "passed", f"{len(PROBES)} at published shapes, against the CPU")


def _all_pass(findings: Sequence[Finding]) -> bool:
    return all(finding.status != "failed" for finding in findings)


def _check_cases(kernels: Kernels, dtype: str | None) -> tuple[list[Finding], Switch | None]:
    note("Running the quick conformance cases...")
    report = _run_cases(dtype)
    failed = [one for one in report.outcomes if one.status == "failed"]
    findings = [
        Finding("conformance", "passed" if report.ok else "failed", report.summary),
        *(Finding(one.case.id, "failed", one.describe()) for one in failed),
    ]
    if not failed:
        return findings, None
    cases = [one.case.id for one in failed[:: -(-len(failed) // _CASES_RETRIED)]]
    return findings, _find_switch(kernels, lambda other: _run_cases(other, cases).ok)


def _check_model(
    kernels: Kernels, dtype: str | None, load_pair: Callable[..., Pair]
) -> tuple[list[Finding], Switch | None]:
    """Only one copy of the model is loaded at a time."""
    note("Running the model on the host kernels in float32. This can take some minutes...")
    wanted = record(load_pair(kernels="host", dtype="float32"))

    def check(precision: str | None) -> list[Finding]:
        kv_bits = kernels.kv_bits if select_kernels().name == "mlx" else None
        got = record(load_pair(dtype=precision, kv_bits=kv_bits))
        results = {f"{prompt} prompt": compare(got[prompt], wanted[prompt]) for prompt in got}
        return [Finding(k, "passed" if v.passes else "failed", str(v)) for k, v in results.items()]

    note("Running it with this machine's settings...")
    findings = check(dtype)
    if _all_pass(findings) or any(one.overflowed for one in wanted.values()):
        return findings, None
    wider = [Switch(dtype="bfloat16")] if kernels.dtype == mx.float16 else []
    return findings, _find_switch(kernels, lambda other: _all_pass(check(other)), wider)


def _run_cases(dtype: str | None, cases: Sequence[str] = ()) -> Report:
    # Imported here, so that other commands never wait for the suite to load.
    from vischat_conformance import check_backend
    from vischat_conformance.adapters.mlx_vischat import MlxVischat

    return check_backend(MlxVischat(None, dtype), cases, quick=True)


def _find_switch(
    kernels: Kernels, passes: Callable[[str], bool], dtypes: Sequence[Switch] = ()
) -> Switch | None:
    """The first switch under which a check `passes`, given a dtype. The fastest are tried first."""
    # Another kernel set's default may be coarser, and its looser limits would hide the fault.
    dtype = device.dtype_name(kernels.precision)
    other_set = "host" if kernels.name == "mlx" else "mlx"
    candidates = [
        *([_STOCK_KERNELS] if kernels.uses_metal else []),
        *dtypes,
        *([Switch(dtype="float32")] if dtype != "float32" else []),
        *(_PLAINER_LOOPS if isinstance(kernels, HostKernels) else []),
        Switch(variable="VISCHAT_KERNELS", value=other_set),
        *([Switch(variable="VISCHAT_GPU")] if device.has_gpu() else []),
    ]
    for switch in candidates:
        note(f"Trying again with {switch}...")
        with _applied(switch):
            if passes(switch.dtype or dtype):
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


def _verdict(is_healthy: bool, switch: Switch | None, reference: str) -> str:
    if is_healthy:
        return f"PASSED: this machine's results agree with {reference}."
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
