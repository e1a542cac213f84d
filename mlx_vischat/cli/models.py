"""`vischat models`, `pull` and `remove`: what can be named, and what is kept on this disk."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any

import typer

from mlx_vischat.cli import options
from mlx_vischat.cli.output import printable
from mlx_vischat.hub.aliases import ALIASES, Alias, expand
from mlx_vischat.hub.resolve import default_model, remove_model, resolve_pair
from mlx_vischat.kernels import select_kernels
from mlx_vischat.kernels.device import memory_limit
from mlx_vischat.weights.loader import gigabytes

# Without its header, a model is taken to be Q4_K at half precision, with room to work in.
_GROWTH, _CACHE_AND_SCRATCH = 1.1, 1.5e9


def models(as_json: options.JsonOption = False) -> None:
    """List the aliases, with their sizes, what is cached and what fits this machine."""
    limit = memory_limit()
    rows = [_facts(name, alias, limit) for name, alias in ALIASES.items()]
    if as_json:
        print(json.dumps({"available_bytes": limit, "models": rows}, indent=2))
        return
    table = [["ALIAS", "DOWNLOAD", "CACHED", "FITS", "REAL WEIGHTS", "REPOSITORY"]]
    table += [_cells(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
    print(
        printable(
            f"\nThe default (*) is {default_model()}. Choose with -m or VISCHAT_MODEL.\n"
            f'This machine offers {gigabytes(limit)}; "tight" leaves little room to work in.\n'
            '"not run" means that its family is tested beside llama.cpp on seeded weights only.'
        )
    )


def pull(
    name: Annotated[
        str | None, typer.Argument(help="An alias or a hub name, such as qwen3.5-4b:Q8_0.")
    ] = None,
    model: options.ModelOption = None,
    mmproj: options.MmprojOption = None,
    dtype: options.DtypeOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Download or update a model and its mmproj, without loading them, and print their paths."""
    files = resolve_pair(name or model, mmproj, select_kernels(dtype=dtype), update=True)
    paths = {"decoder": str(files.decoder), "mmproj": str(files.mmproj) if files.mmproj else None}
    print(json.dumps(paths) if as_json else "\n".join(filter(None, paths.values())))


def remove(
    name: Annotated[
        str, typer.Argument(help="An alias or a hub name. With :QUANT, only that decoder goes.")
    ],
    as_json: options.JsonOption = False,
) -> None:
    """Delete a downloaded model from the cache."""
    remove_model(name)
    print(json.dumps({"removed": name}) if as_json else printable(f"Removed {name}."))


def _facts(name: str, alias: Alias, limit: int) -> dict[str, Any]:
    # Imported here, so that other commands never wait for the HTTP libraries to load.
    from mlx_vischat.hub.download import is_cached

    weights = round((alias.decoder_gb * _GROWTH + alias.mmproj_gb) * 1e9)
    needed = weights + min(_CACHE_AND_SCRATCH, weights)
    return {
        "alias": name,
        "repository": alias.repo,
        "download_bytes": alias.download_bytes,
        "weights_bytes": weights,
        "cached": is_cached(alias.repo),
        "fits": "yes" if needed <= limit else "tight" if weights <= limit else "no",
        "run_with_real_weights": alias.run_with_real_weights,
        "default": expand(re.split("[@:]", default_model())[0]) == alias.repo,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["alias"] + (" *" if row["default"] else ""),
        f"{row['download_bytes'] / 1e9:5.1f} GB",
        "yes" if row["cached"] else "no",
        row["fits"],
        "run" if row["run_with_real_weights"] else "not run",
        row["repository"],
    ]
