import contextlib
import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from mlx_vischat.errors import ImageError
from mlx_vischat.media.image.decode import MAX_PIXELS, VisionImage, load_image_rgb

BLOCKS = [[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[255, 255, 0], [0, 0, 0], [255, 255, 255]]]
CARD = np.array(BLOCKS, np.uint8).repeat(32, 0).repeat(32, 1)
NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
HEIC = Path(__file__).parent / "data/turned.heic"
LOSSLESS = ["PNG", "BMP", "TIFF", "TGA", "PPM", "QOI", "PCX", "SGI", "JPEG2000"]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def assert_is_card(source):
    pixels = load_image_rgb(source).pixels
    assert pixels.shape == CARD.shape
    np.testing.assert_allclose(pixels[16::32, 16::32].astype(int), BLOCKS, atol=12)


def png_claiming(width, height):
    data = bytearray(saved(CARD, "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("kind", LOSSLESS)
def test_lossless_formats_are_exact(kind):
    np.testing.assert_array_equal(load_image_rgb(saved(NOISE, kind)).pixels, NOISE)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "GIF"])
def test_lossy_formats_are_close(kind):
    assert_is_card(saved(CARD, kind))


def test_psd_gives_its_merged_picture():
    header = struct.pack(">4sH6xHIIHH", b"8BPS", 1, 3, 64, 96, 8, 3)
    assert_is_card(header + bytes(14) + CARD.transpose(2, 0, 1).tobytes())


def test_heic_is_turned_once():
    assert_is_card(HEIC)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_is_applied_once(kind, orientation):
    stored = {
        2: CARD[:, ::-1],
        3: CARD[::-1, ::-1],
        4: CARD[::-1],
        5: CARD.swapaxes(0, 1),
        6: np.rot90(CARD),
        7: CARD[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(CARD, -1),
    }[orientation]
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(stored, kind, exif=exif)
    opened = Image.open(io.BytesIO(data))
    for source in (data, opened, opened):
        assert_is_card(source)


def test_broken_exif_is_ignored_quietly():
    with warnings.catch_warnings(action="error"):
        assert_is_card(saved(CARD, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xffjunk"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "TGA"])
def test_noise_under_no_opacity_is_white(kind):
    clear = np.dstack([NOISE, np.zeros(NOISE.shape[:2], np.uint8)])
    assert (load_image_rgb(saved(clear, kind)).pixels == 255).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "RGBa", "La"])
def test_half_clear_black_is_grey(mode):
    image = Image.new(mode, (2, 2), (0,) * (len(mode) - 1) + (128,))
    assert (load_image_rgb(image).pixels == 127).all()


@pytest.mark.parametrize(
    ("mode", "kind", "clear"),
    [
        ("P", "PNG", 0),
        ("P", "GIF", 0),
        ("P", "PNG", b"\0"),
        ("L", "PNG", 0),
        ("1", "PNG", 0),
        ("I;16", "PNG", 0),
        ("RGB", "PNG", (0, 0, 0)),
    ],
)
def test_a_transparent_colour_is_white(mode, kind, clear):
    assert (load_image_rgb(saved(Image.new(mode, (2, 2)), kind)).pixels == 0).all()
    data = saved(Image.new(mode, (2, 2)), kind, transparency=clear)
    assert (load_image_rgb(data).pixels == 255).all()


@pytest.mark.parametrize(
    "source",
    [
        RAMP,
        RAMP[:, :, None],
        RAMP.astype(np.int64),
        RAMP / 255,
        RAMP.astype(np.float32),
        RAMP / 127.5 - 1,
        RAMP.astype(">u2") * 257,
        saved(RAMP, "PNG"),
        saved(RAMP.astype(np.float32) / 255, "TIFF"),
        saved(RAMP.astype(np.int32) * 257, "TIFF"),
        *(saved(RAMP.astype(np.uint16) * 257, kind) for kind in ("PNG", "TIFF", "PPM")),
    ],
    ids=lambda source: type(source).__name__,
)
def test_every_depth_gives_the_same_grey(source):
    np.testing.assert_array_equal(load_image_rgb(source).pixels, np.dstack([RAMP] * 3))


def test_values_that_are_not_numbers_do_not_spoil_the_rest():
    values = np.array([[np.nan, np.inf, -np.inf, 0.2]])
    assert load_image_rgb(values).pixels[0, :, 0].tolist() == [0, 255, 0, 51]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    assert_is_card(saved(Image.fromarray(CARD).convert("CMYK"), kind))


def test_lab():
    grey = load_image_rgb(Image.new("RGB", (2, 2), (90, 120, 60)).convert("LAB"))
    np.testing.assert_allclose(grey.pixels[0, 0].astype(int), (90, 120, 60), atol=2)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied(mode):
    red_and_blue_swapped = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ")
    profile = red_and_blue_swapped.replace(b"?XYZ", b"bXYZ")
    stored = Image.fromarray(CARD[:, :, ::-1]).convert(mode)
    assert_is_card(saved(stored, "PNG", icc_profile=profile))


@pytest.mark.parametrize("profile", [SRGB, SRGB[:200], b"junk"], ids=["sRGB", "cut", "junk"])
@pytest.mark.parametrize("pixels", [NOISE, RAMP], ids=["colour", "grey"])
def test_an_srgb_or_broken_profile_changes_nothing(profile, pixels):
    tagged = load_image_rgb(saved(pixels, "PNG", icc_profile=profile))
    assert tagged.digest == load_image_rgb(pixels).digest


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    assert_is_card(saved(CARD, kind, save_all=True, append_images=[Image.fromarray(NOISE)]))


@pytest.mark.parametrize("kind", [*LOSSLESS, "JPEG", "WEBP", "AVIF", "GIF", "HEIC"])
def test_a_cut_off_file_is_named(kind, tmp_path):
    data = HEIC.read_bytes() if kind == "HEIC" else saved(NOISE, kind)
    (tmp_path / "half").write_bytes(data[: len(data) * 3 // 4])
    with pytest.raises(ImageError, match=r"half: .*damaged"):
        load_image_rgb(tmp_path / "half")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a picture"),
        (b"Dear diary, " * 9, "not a picture"),
        (saved(CARD, "EPS"), "not a picture"),
        ("missing.jpg", "missing.jpg: no such file"),
        (".", "folder"),
        ("a\0b", "cannot be opened"),
        ("https://example.invalid/a.jpg", "address"),
        (io.StringIO("x"), "'rb'"),
        (None, "NoneType"),
        (np.zeros((3, 40, 40)), "channels last"),
        (np.zeros((0, 4, 3)), "no pixels"),
        (png_claiming(20_000, 15_000), "20000x15000 is over the limit of 250 megapixels"),
        (png_claiming(100_000, 100_000), "over the limit"),
        (png_claiming(1, 1_000_000), "pixels a side"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_bad_input_gets_its_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        load_image_rgb(source)


def test_pillows_lower_limit_neither_applies_nor_is_changed(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    files = [saved(CARD, kind) for kind in ("PNG", "TIFF", "WEBP", "GIF")] * 20
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        filters = list(warnings.filters)
        list(pool.map(assert_is_card, files))
        assert warnings.filters == filters
    assert Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(ImageError, match="over the limit"):
        load_image_rgb(files[0], max_pixels=96 * 64 - 1)


@pytest.mark.slow
def test_a_200_megapixel_photograph_loads():
    image = load_image_rgb(saved(Image.new("L", (16_320, 12_288), 77), "JPEG"))
    assert 200e6 < image.width * image.height < MAX_PIXELS
    assert image.pixels[-1, -1].tolist() == [77] * 3


def test_every_kind_of_source_gives_the_same_picture(tmp_path):
    path = tmp_path / "猫.v2.jpg"
    path.write_bytes(saved(NOISE, "PNG"))
    with path.open("rb") as file:
        sources = [path, str(path), path.read_bytes(), file, Image.fromarray(NOISE), NOISE]
        assert {load_image_rgb(source).digest for source in sources} == {VisionImage(NOISE).digest}
        assert not file.closed


@pytest.mark.parametrize("load", [load_image_rgb, VisionImage])
def test_the_picture_does_not_follow_the_callers_array(load):
    array = NOISE.copy()
    image = load(array)
    array[:] = 0
    np.testing.assert_array_equal(image.pixels, NOISE)
    assert not image.pixels.flags.writeable


def test_the_digest_covers_shape_and_content():
    variants = [NOISE, NOISE.reshape(96, 64, 3), NOISE ^ 1]
    assert len({VisionImage(pixels).digest for pixels in variants}) == 3


@pytest.mark.parametrize("quality", range(60, 100, 5))
def test_a_jpeg_may_lack_its_end_marker_but_not_its_last_block(quality):
    whole = saved(NOISE, "JPEG", quality=quality)
    np.testing.assert_array_equal(load_image_rgb(whole[:-2]).pixels, load_image_rgb(whole).pixels)
    for lost in range(3, 400):
        with contextlib.suppress(ImageError):
            wrong = load_image_rgb(whole[:-lost]).pixels != load_image_rgb(whole).pixels
            wrong[-17:, -17:] = False  # the last block, and the chroma that it blends into
            assert not wrong.any()
    with pytest.raises(ImageError, match="cut off"):
        load_image_rgb(whole[:-400])


def test_a_png_with_a_long_editing_history_opens():
    notes, limit = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    notes.add_itxt("XML:com.adobe.xmp", "ancestor " * 200_000, zip=True)
    assert_is_card(saved(CARD, "PNG", pnginfo=notes))
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def test_a_deep_scan_where_zero_is_white():
    scan = tiff(65535 - RAMP.astype(np.uint16) * 257, photometric="miniswhite")
    np.testing.assert_array_equal(load_image_rgb(scan).pixels[..., 0], RAMP)


def test_tiffs_that_would_be_misread_are_refused():
    with pytest.raises(ImageError, match="camera raw"):
        load_image_rgb(tiff(CARD, extratags=[(50706, 1, 4, (1, 4, 0, 0), True)]))
    planes = np.moveaxis(CARD.astype(np.uint16) * 257, 2, 0)
    with pytest.raises(ImageError, match="channel by channel"):
        load_image_rgb(tiff(planes, photometric="rgb", planarconfig="separate"))
    assert_is_card(tiff(planes, photometric="rgb", planarconfig="separate", compression="zlib"))


def test_a_closed_pil_image_is_called_that(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(CARD, "PNG"))
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(ImageError, match="closed"):
        load_image_rgb(image)
