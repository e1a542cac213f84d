"""Faults that ports of these models really have, by the stage that exposes each."""

from support.faults import (
    audio,
    decoder,
    families,
    pictures,
    ports,
    qwen35,
    sequence,
    text,
    thresholds,
    towers,
    video,
    weights,
)
from vischat_conformance.outcome import Stage

AREAS = (
    text,
    pictures,
    towers,
    weights,
    audio,
    decoder,
    qwen35,
    families,
    sequence,
    thresholds,
    video,
    ports,
)
FAULTS = {
    stage.value: [fault for area in AREAS for fault in area.FAULTS.get(stage, ())]
    for stage in Stage
}
