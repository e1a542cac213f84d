"""Bad clips and documents, in a process whose memory and processor time are capped."""

import json
import resource
import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from support.clips import document, numbered_clip, numbered_frame, pdf, with_sound, write_clip
from support.process_memory import measure, run_script

pytestmark = pytest.mark.slow

SECONDS_EACH, MEMORY = 5, 1_000_000_000
DOCUMENTS = (".pdf", ".tiff", ".psd")


def outcome(path):
    """What reading the whole file gives, and the processor time that it takes."""
    started = time.process_time()
    try:
        if path.suffix in DOCUMENTS:
            count = sum(1 for _ in vc.load_pages(path, long_side=256))
        else:
            count = len(vc.load_video(path, max_frames=8).frames)
        result = f"read {count}"
    except vc.VischatError as error:
        result = str(error)
    return result, time.process_time() - started


def read_under_caps(folder):
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    if sys.platform == "linux":  # macOS does not enforce a cap, so the peak is checked too.
        resource.setrlimit(resource.RLIMIT_DATA, (4 * MEMORY, 4 * MEMORY))
    return measure(lambda: {path.name: outcome(path) for path in sorted(Path(folder).iterdir())})


def outcomes(folder):
    results, figures = run_script(__file__, folder)
    assert figures["rss_peak"] < MEMORY
    assert {name: seconds for name, (_, seconds) in results.items() if seconds > SECONDS_EACH} == {}
    return {name: result for name, (result, _) in results.items()}


def patched(data, marker, offset, value):
    at = data.rindex(marker) + offset
    return data[:at] + value + data[at + len(value) :]


def test_each_bad_file_gets_its_cause(tmp_path):
    whole = numbered_clip(tmp_path / "cut.mp4", 50).read_bytes()
    keys = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "0" * 32}
    numbered_clip(tmp_path / "locked.mp4", 9, muxer=keys | {"encryption_kid": "1" * 32})
    with_sound(tmp_path / "sound.m4a", 1)
    jpegs = write_clip(tmp_path / "huge.mov", [numbered_frame(1)], 1, "mjpeg", pix_fmt="yuvj420p")
    huge = patched(jpegs.read_bytes(), b"\xff\xc0\x00\x11", 5, struct.pack(">HH", 16_000, 16_000))
    pages = [Image.new("L", (8, 8), level) for level in range(3)]
    tiff = document(pages, "TIFF")
    for tag in (b"\0\1\4\0\1\0\0\0", b"\1\1\4\0\1\0\0\0"):
        tiff = patched(tiff, tag, 8, struct.pack("<I", 60_000))
    files = {
        "cut.mp4": whole[: len(whole) // 2],
        "empty.mp4": b"",
        "huge.mov": patched(huge, b"jpeg\0\0\0\0", 28, struct.pack(">HH", 16_000, 16_000)),
        "huge.gif": patched(document(pages, "GIF"), b"GIF8", 6, b"\xff" * 4),
        "huge.tiff": tiff,
        "huge.psd": struct.pack(">4sH6xHIIHH", b"8BPS", 1, 3, 30_000, 30_000, 16, 3) + bytes(99),
        "cut.pdf": document(pages)[:-200],
        "poster.pdf": pdf("/MediaBox[0 0 9999999 9999999]"),
        "thread.pdf": pdf("/MediaBox[0 0 14400 0.001]"),
        "many.pdf": pdf("/MediaBox[0 0 9 9]").replace(b"/Count 1", b"/Count 999999"),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    expected = dict.fromkeys(["huge.mov", "huge.gif", "huge.tiff", "huge.psd", "many.pdf"], "limit")
    expected |= {"cut.mp4": "cut off", "cut.pdf": "cut off", "empty.mp4": "not a clip"}
    expected |= {"locked.mp4": "encrypted", "sound.m4a": "no video stream"}
    expected |= {"poster.pdf": "read 1", "thread.pdf": "read 1"}
    results = outcomes(tmp_path)
    assert {name: text for name, text in results.items() if expected[name] not in text} == {}


def test_random_damage_is_read_or_refused_by_name(tmp_path):
    frames = [Image.fromarray(numbered_frame(number)) for number in range(4)]
    whole = {f".{kind}": document(frames, kind) for kind in ("pdf", "tiff", "gif", "webp")}
    for suffix, codec in {".mp4": "libx264", ".mkv": "libx264", ".avi": "mpeg4"}.items():
        whole[suffix] = numbered_clip(tmp_path / f"a{suffix}", 60, codec=codec).read_bytes()
    whole[".m2ts"] = numbered_clip(tmp_path / "a.m2ts", 60).read_bytes()
    for suffix, data in whole.items():
        random = np.random.default_rng(zlib.crc32(suffix.encode()))
        for number in range(60):
            damaged = np.frombuffer(data, np.uint8).copy()
            count = 1 + number % 20
            damaged[random.integers(len(data), size=count)] = random.integers(256, size=count)
            (tmp_path / f"{number}{suffix}").write_bytes(damaged)
    results = outcomes(tmp_path)
    read = [name for name, text in results.items() if text.startswith("read ")]
    assert 0 < len(read) < len(results)
    assert all(name in text for name, text in results.items() if name not in read)


if __name__ == "__main__":
    print(json.dumps(read_under_caps(sys.argv[1])))
