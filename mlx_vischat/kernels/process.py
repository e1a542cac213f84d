"""MLX's threads do not survive a fork, so a forked child would wait for them for ever."""

from __future__ import annotations

import os

from mlx_vischat.errors import VischatError

_owner: int | None = None


def require_own_process() -> None:
    """Call before any work with MLX. The first process to do so is the only one that may."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise VischatError(
            "This process was forked from one that had used a model, and MLX can't run after a "
            'fork. Start workers with multiprocessing.get_context("spawn"), and load the model '
            "in each."
        )
