"""Time and memory of reading a clip or a document of ten times the usual length, and more.

The tower and the decoder are left out: they get the same number of frames whatever the length.
"""

import json
import sys
import time

import av
import numpy as np
import pytest

import mlx_vischat as vc
from support.clips import document, printed_page, write_clip
from support.photos import photo_path
from support.process_memory import measure, run_script

pytestmark = pytest.mark.bench

RATE, KEY_FRAME_SECONDS = 30, 2


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Two seconds of a pan over a photograph, in 1280x720 H.264."""
    photo = vc.load_image_rgb(photo_path("motorcycle_left.png")).pixels.repeat(2, 0).repeat(2, 1)
    frames = (np.roll(photo, index, 1)[:720, :1280] for index in range(RATE * KEY_FRAME_SECONDS))
    path = tmp_path_factory.mktemp("scene") / "scene.mp4"
    return write_clip(path, frames, RATE, options={"preset": "veryfast", "crf": "28"})


def looped(scene, path, minutes):
    """Repeat the scene's packets, which takes far less time than encoding them again."""
    with av.open(scene) as source, av.open(path, "w") as target:
        (stream,) = source.streams
        copy = target.add_stream_from_template(stream)
        packets = [packet for packet in source.demux(stream) if packet.size]
        for start in range(0, 60 * minutes, KEY_FRAME_SECONDS):
            shift = int(start / stream.time_base)
            for packet in packets:
                moved = av.Packet(bytes(packet))
                moved.pts, moved.dts = packet.pts + shift, packet.dts + shift
                moved.time_base, moved.duration = stream.time_base, packet.duration
                moved.stream, moved.is_keyframe = copy, packet.is_keyframe
                target.mux(moved)
    return path


def read_and_measure(path):
    embedder = vc.load_vision_embedder()
    started = time.process_time()
    if path.endswith(".pdf"):
        pages = vc.load_pages(path, long_side=embedder.page_side)
        rows, figures = measure(lambda: sum(embedder.prepare(page).rows for page in pages))
    else:
        rows, figures = measure(lambda: embedder.prepare(path).rows)
    # Processor time, as the decoder's threads make the clock depend on the number of idle cores.
    return rows, figures | {"seconds": time.process_time() - started}


def compare(benchmark, paths):
    def run():
        return {path.name: run_script(__file__, path) for path in paths}

    results = benchmark.pedantic(run, rounds=1)
    for name, (rows, figures) in results.items():
        megabytes = figures["rss_peak"] // 10**6
        benchmark.extra_info[name] = f"{rows} rows, {figures['seconds']:.1f} s, {megabytes} MB"
    print(benchmark.extra_info)
    return [figures for _, figures in results.values()]


def test_an_hour_takes_the_time_and_memory_of_a_minute(benchmark, scene, tmp_path):
    clips = [looped(scene, tmp_path / f"{minutes}-min.mp4", minutes) for minutes in (1, 10, 60)]
    minute, *longer = compare(benchmark, clips)
    for figures in longer:
        assert figures["rss_peak"] < 1.5 * minute["rss_peak"]
        assert figures["seconds"] < 2 * minute["seconds"]


def test_thirty_pages_take_the_memory_of_three(benchmark, tmp_path):
    paths = [tmp_path / f"{count}-pages.pdf" for count in (3, 30)]
    for path, count in zip(paths, (3, 30), strict=True):
        path.write_bytes(document([printed_page(f"Page {number}") for number in range(count)]))
    three, thirty = compare(benchmark, paths)
    assert thirty["rss_peak"] < 1.5 * three["rss_peak"]
    assert thirty["seconds"] < 15 * three["seconds"]


if __name__ == "__main__":
    print(json.dumps(read_and_measure(sys.argv[1])))
