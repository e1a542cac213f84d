"""Finds the first layer whose output differs from llama.cpp's."""

import numpy as np

from vischat_conformance import diagnosis, samples
from vischat_conformance.golden import Golden
from vischat_conformance.results import Results
from vischat_conformance.tolerances import row_errors


def first_tower_layer(results: Results, golden: Golden, limit: float) -> str:
    for layer, want in enumerate(golden.arrays.get("tower_layers", ())):
        rows = results.layer(f"tower_layer_{layer}")
        if rows is None or (got := samples.tower_sample(rows)).shape != want.shape:
            continue
        # Order statistics move less than single rows do, so the bar is lower.
        error = row_errors(got.ravel(), want.ravel())
        if not error <= limit / 2:
            return f"tower layer {layer} ({error:.2%})"
    return ""


def first_decoder_layer(results: Results, golden: Golden, limit: float) -> tuple[str, str]:
    """The layer, and a cause if the rows that diverge there show one."""
    index = golden["decoder_rows"]
    for layer, want in enumerate(golden["decoder_layers"]):
        rows = results.layer(f"decoder_layer_{layer}")
        if rows is None or (got := samples.decoder_sample(rows, index)).shape != want.shape:
            continue
        errors = row_errors(got, want)
        wrong = errors > limit
        wrong[-1] |= not np.isfinite(errors[-1])
        if wrong.any():
            first = int(wrong.argmax())
            right = index[:first][np.isfinite(errors[:first])].tolist()
            is_first = len(right) == index[first]
            where = f"decoder layer {layer}, {'from' if is_first else 'at'} row {index[first]}"
            where += f" ({errors[first]:.2%})"
            if not is_first:
                where += (
                    f"; of the rows before it only {right} were compared, and are right"
                    if right
                    else "; no row before it was compared"
                )
            where += diagnosis.layer_pattern(errors, golden, limit)
            return where, diagnosis.layer_cause(got, golden, layer, limit)
    return "", ""
