"""Faults in pairing and stamping a clip's frames."""

from dataclasses import replace

from support.faults.fault import Fault
from support.patching import around, result

JOIN = "vision.clips.join_frames"
WITH_VIDEO = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")


def stamps(change):
    return result(
        "vision.clips.Timeline", lambda line: replace(line, times=tuple(map(change, line.times)))
    )


# fmt: off
FAULTS = {
    "tokens": [
        Fault("pair stamped with its first frame's time", "qwen3vl/video",
              stamps(lambda time: time - 0.25), families=WITH_VIDEO),
        Fault("stamp's tie rounded up", "qwen3vl/video",
              stamps(lambda time: time + 1e-6), families=WITH_VIDEO),
        Fault("stamps start again each minute", "qwen3vl-full/long-video",
              stamps(lambda time: time % 60), families=WITH_VIDEO),
    ],
    "rows": [
        Fault("frames swapped in a pair", "qwen3vl/video",
              around(JOIN, lambda join, first, second: join(second, first)), families=WITH_VIDEO),
        Fault("one frame through both kernels", "qwen3vl/video",
              around(JOIN, lambda join, first, _: join(first, first)), families=WITH_VIDEO),
    ],
}
# fmt: on
