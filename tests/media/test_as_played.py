"""Clips and documents as recorders, editors and servers really leave them."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

import mlx_vischat as vc
from mlx_vischat.media.open import media_kind, open_media
from mlx_vischat.vision import clips
from support.clips import (
    document,
    number_of,
    numbered_clip,
    numbered_frame,
    pdf,
    write_clip,
)

NOISE = np.random.default_rng(0).integers(0, 256, (21, 96, 128, 3), np.uint8)


def seen(video, form, most=999):
    return [number_of(frame) for _, frame in video.take(video.plan(form.sampling, most))]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("last", [60, 3000])
def test_every_screen_of_a_recording_is_seen(tmp_path, name, last):
    video = vc.load_video(
        numbered_clip(tmp_path / name, 8, times=[0, 2, 4, 6, 8, 10, last, last + 0.02])
    )
    for form in (clips.SMOLVLM, clips.GEMMA4, clips.QWEN3):
        assert seen(video, form)[:6] == [0, 1, 2, 3, 4, 5]


def test_screens_that_stay_are_preferred_to_the_scrolling_between_them(tmp_path):
    times = [10 * screen + step / 30 for screen in range(5) for step in range(10)] + [600]
    video = vc.load_video(numbered_clip(tmp_path / "a.mp4", 51, times=times))
    taken = seen(video, clips.GEMMA4, most=8)
    assert {9, 19, 29, 39, 49} <= set(taken)
    assert len(taken) == 8


def test_a_stated_length_past_the_last_frame_is_no_damage(tmp_path):
    data = bytearray(numbered_clip(tmp_path / "a.mkv", 60).read_bytes())
    struct.pack_into(">d", data, data.index(b"\x44\x89\x88") + 3, 9000)  # As a subtitle makes it.
    assert vc.load_video(data).duration == pytest.approx(6)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m2ts", "libx264"),
        ("a.ts", "mpeg2video"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
        ("a.ogv", "libvpx"),
    ],
)
def test_a_cut_stream_is_read_as_far_as_it_goes_and_the_user_is_told(tmp_path, caplog, name, codec):
    data = write_clip(tmp_path / name, NOISE, 25, codec, bit_rate=9_000_000).read_bytes()
    whole = vc.load_video(data).duration
    assert caplog.messages == []
    block = {"a.m2ts": 192, "a.ts": 188, "a.mpg": 2048}.get(name, 1)
    for size in (len(data) // 2 + 7, len(data) // 2 // block * block):
        caplog.clear()
        assert 0 < vc.load_video(data[:size]).times[-1] < whole
        assert caplog.messages == ["The clip data: it is cut off, and is read as far as it goes."]


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.mpg", "mpeg2video")])
def test_parts_that_were_joined_play_one_after_the_other(tmp_path, name, codec):
    parts = [
        write_clip(tmp_path / name, map(numbered_frame, numbers), 25, codec).read_bytes()
        for numbers in (range(100), range(100, 150), range(150, 300))
    ]
    video = vc.load_video(b"".join(parts), fps=0.5)
    assert video.duration == pytest.approx(12)
    assert [number_of(frame) for frame in video.frames] == [0, 50, 100, 150, 200, 250]


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "qtrle", "argb"), ("b.mov", "png", "rgba")],
)
def test_what_is_transparent_is_white(tmp_path, name, codec, form):
    logo = np.zeros((48, 64, 4), np.uint8)
    logo[:, :32, 3] = 255
    frames = [av.VideoFrame.from_ndarray(logo, "rgba") for _ in range(40)]
    video = vc.load_video(write_clip(tmp_path / name, frames, codec=codec, pix_fmt=form), fps=0.4)
    for frame in video.frames:
        np.testing.assert_allclose(frame.pixels[20, [8, 56], 0].astype(int), [0, 255], atol=3)


def test_a_square_stays_square_when_the_screen_turns(tmp_path, tiny):
    def part(height, width):
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[20:84, 20:84] = 255
        return write_clip(tmp_path / "a.ts", [pixels] * 10).read_bytes()

    embedder = tiny("qwen3vl").embedder
    video = vc.load_video(part(256, 128) + part(128, 256), fps=1)
    assert [frame.width for frame in video.frames] == [128, 256]
    for clip in (video, vc.VisionVideo(video.frames, video.times)):
        (pair,) = embedder.prepare(clip).views
        for view in (pair[..., 0], pair[..., 3], *(f.pixels[..., 0] for f in clip.frames)):
            rows, columns = np.nonzero(view > 127)
            assert np.ptp(rows) == pytest.approx(np.ptp(columns), abs=2)


def test_an_interlaced_clip_is_not_combed_and_keeps_its_still_detail(tmp_path):
    def woven(number):
        pixels = np.zeros((96, 256, 3), np.uint8)
        for field in (0, 1):
            pixels[field:48:2, 40 * number + 20 * field :][:, :16] = 255
        pixels[71] = 255  # A line that only the second field has.
        return pixels

    flags = {"options": {"x264-params": "tff=1", "crf": "5"}}
    video = vc.load_video(write_clip(tmp_path / "a.m2ts", map(woven, range(5)), 25, **flags), 25)
    for frame in video.frames:
        moving = frame.pixels[8:40, :, 0].astype(int)
        assert np.abs(np.diff(moving, axis=0)).max() < 80
    assert video.frames[2].pixels[71].min() > 200


@pytest.mark.parametrize(("size", "matrix"), [((1280, 720), "ITU709"), ((720, 576), "ITU601")])
def test_untagged_colours_are_read_by_the_frames_size(tmp_path, size, matrix):
    green = av.VideoFrame.from_image(Image.new("RGB", size, (30, 170, 40)))
    planes = green.reformat(format="yuv420p", dst_colorspace=matrix).to_ndarray()
    path = write_clip(tmp_path / "a.m2ts", [av.VideoFrame.from_ndarray(planes, "yuv420p")] * 2)
    colour = vc.load_video(path).frames[0].pixels[9, 9].astype(int)
    np.testing.assert_allclose(colour, (30, 170, 40), atol=3)


def drawing(commands, font="/Subtype/Type1/BaseFont/Helvetica", box="0 0 300 200", **options):
    stream = f"<</Length {len(commands)}>>stream\n{commands}\nendstream"
    resources = f"/Resources<</Font<</F <</Type/Font{font}>> >> >>"
    return pdf(f"/MediaBox[{box}]/Contents 4 0 R{resources}", stream, **options)


def ink(source):
    return (vc.load_pages(source, long_side=300)[0].pixels < 100).mean()


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data + bytes(200_000),
        lambda data: data + b"<p>this object was served by a proxy</p>" * 9000,
        lambda data: data.removesuffix(b"%%EOF\n"),
    ],
    ids=["padding", "a web page", "no end marker"],
)
def test_a_pdf_opens_whatever_follows_its_index(change, tmp_path):
    data = drawing("0 0 150 200 re f")
    (tmp_path / "a.pdf").write_bytes(change(data))
    assert ink(change(data)) == ink(tmp_path / "a.pdf") == 0.5


@pytest.mark.parametrize("appearance", ["", "/AP<</N 5 0 R>>"])
def test_a_field_outside_a_form_shows_its_text(appearance):
    field = (
        f"<</Subtype/Widget/FT/Tx/T(a)/V(WWW)/F 4/Rect[0 0 99 50]/DA(/Helv 30 Tf 0 g){appearance}>>"
    )
    shown = "<</Subtype/Form/BBox[0 0 99 50]/Length 14>>stream\n0 0 50 50 re f\nendstream"
    assert ink(pdf("/MediaBox[0 0 99 50]/Annots[4 0 R]", field, shown)) > 0.05


@pytest.mark.parametrize("size", [(612, 10_000), (5000, 200)])
def test_a_long_page_gets_as_many_rows_as_a_picture_of_it(tiny, size):
    embedder = tiny("qwen3vl", max_image_tokens=512).embedder
    page = open_media(drawing("", box=f"0 0 {size[0]} {size[1]}"))
    assert embedder.prepare(page).rows >= 0.95 * embedder.count_tokens(2 * size[0], 2 * size[1])


KOREAN = (
    "/Subtype/Type0/BaseFont/NoSuchMyeongJo/Encoding/UniKS-UCS2-H/DescendantFonts[<</Type/Font"
    "/Subtype/CIDFontType0/BaseFont/NoSuchMyeongJo/CIDSystemInfo<</Registry(Adobe)/Ordering(Korea1)"
    "/Supplement 1>>/FontDescriptor<</Type/FontDescriptor/FontName/NoSuchMyeongJo/Flags 6>> >>]"
)


def test_a_page_is_drawn_or_else_its_missing_font_is_named():
    text = "BT /F 40 Tf {} Tr 20 80 Td <D55CAE00D55CAE00> Tj ET"
    assert ink(drawing(text.format(3), KOREAN)) == 0  # A scan's hidden text needs no font.
    assert (
        ink(
            drawing(
                r"BT /F 40 Tf 20 80 Td (\351\374\337) Tj ET",
                "/Subtype/Type1/BaseFont/Other/Encoding/WinAnsiEncoding",
            )
        )
        > 0
    )
    try:
        outcome = ink(drawing(text.format(0), KOREAN)) > 0  # This machine has a Korean font.
    except vc.ImageError as error:
        outcome = "NoSuchMyeongJo is neither in the file nor installed" in str(error)
    assert outcome


def test_a_dynamic_xfa_form_is_called_that():
    form = drawing("", catalog="/NeedsRendering true/AcroForm<</Fields[]/XFA 4 0 R>>")
    with pytest.raises(vc.ImageError, match="dynamic XFA form"):
        vc.load_pages(form)


def test_a_scan_that_points_to_a_page_that_it_never_wrote_is_one_picture():
    data = bytearray(document([Image.new("L", (8, 8))], "TIFF"))
    (table,) = struct.unpack_from("<I", data, 4)
    (entries,) = struct.unpack_from("<H", data, table)
    struct.pack_into("<I", data, table + 2 + 12 * entries, len(data))
    assert media_kind(data) == "picture"
