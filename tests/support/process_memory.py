"""Memory that some work takes, measured in a fresh process."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx

_STATUS = Path("/proc/self/status")


def run_script(script, *arguments):
    """Run a file that prints one JSON value, and return that value."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, script, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}))


def measure(work):
    """work()'s result, then its seconds and the bytes that it added, as RSS and as MLX counts."""
    rss, active, start = _resident(), mx.get_active_memory(), time.perf_counter()
    mx.reset_peak_memory()
    result = work()
    return result, {
        "seconds": time.perf_counter() - start,
        "rss": _resident() - rss,
        "rss_peak": _peak_resident() - rss,
        "mlx": mx.get_active_memory() - active,
        "mlx_peak": mx.get_peak_memory() - active,
    }


def _resident():
    if _STATUS.exists():
        return _status_bytes("VmRSS")
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def _peak_resident():
    # On Linux, ru_maxrss starts at the parent's peak. On macOS it is in bytes.
    if _STATUS.exists():
        return _status_bytes("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[1])
