"""Runs every backend on the base pair of every family, and prints the table of docs/backends.md.

`table.py transformers mlx-vlm` runs only those. It exits with 1 if a backend fails in a way that
its file in conformance/known-differences does not list.
"""

import os
import shlex
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from vischat_conformance import check_backend
from vischat_conformance.backend import load_backend
from vischat_conformance.deviations import DEVIATIONS, SMOLVLM_SPACE
from vischat_conformance.hf import CONVERTERS
from vischat_conformance.outcome import Status
from vischat_conformance.pairs.catalogue import FAMILIES

PAIRS = [spec.name for spec in FAMILIES if spec.tower.projector in CONVERTERS]

KNOWN = Path(__file__).parents[2] / "conformance" / "known-differences"
FILES = "-m {decoder} --mmproj {mmproj} --host {host} --port {port}"
LLAMA_SERVER = os.environ.get("LLAMA_SERVER", "llama-server")
# The reference's precision, and a micro-batch that holds a whole picture.
LLAMA_SERVER_COMMAND = (
    f"{shlex.quote(LLAMA_SERVER)} {FILES} -fa off -ctk f32 -ctv f32 -ub 2048 -t 1 --no-warmup"
)
VISCHAT_COMMAND = f"{shlex.quote(sys.executable)} -m mlx_vischat serve {FILES} --dtype float32"
BACKENDS = {
    "transformers": ("transformers", []),
    "mlx-vlm": ("mlx-vlm", []),
    "vischat-serve": ("openai", [f"command={VISCHAT_COMMAND}", "name=vischat serve"]),
    "llama-server": ("openai", [f"command={LLAMA_SERVER_COMMAND}"]),
}


def run(name):
    backend, known = load_backend(*BACKENDS[name]), KNOWN / f"{name}.txt"
    if name == "vischat-serve":
        backend.deviations = (*DEVIATIONS, SMOLVLM_SPACE)
    report = check_backend(backend, PAIRS, expected_failures=known if known.exists() else None)
    problems = [each.describe() for each in report.outcomes if each.status == Status.FAILED]
    print(f"{report.backend}: {report.summary}", *problems, *report.stale, sep="\n", flush=True)
    return report


def cell(report, family):
    """The cases that pass every stage, and the name of each difference that the others meet."""
    outcomes = [each for each in report.outcomes if each.case.pair == family]
    passed = sum(each.status == Status.PASSED for each in outcomes)
    names = {
        check.reason.partition(":")[0] or "**unexplained**"
        for outcome in outcomes
        for check in outcome.checks
        if check.status != Status.PASSED
    }
    return " ".join([f"{passed}/{len(outcomes)}", ", ".join(sorted(names))]).strip()


def main(names):
    if "llama-server" in names and not shutil.which(LLAMA_SERVER):
        print("llama-server is not on PATH and LLAMA_SERVER does not name it, so it is left out.")
        names.remove("llama-server")
    # A process for each, since mlx-vlm replaces transformers' processors as it loads.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        reports = list(processes.map(run, names))
    rows = [["Pair", *names], ["---"] * (len(names) + 1)]
    rows += [[f"`{name}`", *(cell(report, name) for report in reports)] for name in PAIRS]
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    return 0 if all(report.ok for report in reports) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(BACKENDS)))
