"""Pictures whose metadata is damaged, or changes how a viewer shows them."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from mlx_vischat import ImageError, load_image_rgb, load_pages

NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED = (200, 30, 30)
# That red as each of these spaces stores it.
RED_IN_P3, RED_IN_ADOBE, RED_IN_PQ = (184, 52, 42), (171, 35, 35), (121, 78, 61)


def saved(pixels, kind, **options):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file, kind, **options)
    return file.getvalue()


def flat(colour):
    return np.full((16, 16, 3), colour, np.uint8)


def chunk(kind, body, checksum_error=0):
    checksum = zlib.crc32(kind + body) ^ checksum_error
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)


def png_with(pixels, *chunks, at=33):
    data = saved(pixels, "PNG")
    return data[:at] + b"".join(chunks) + data[at:]


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after"])
@pytest.mark.parametrize(
    "damaged",
    [
        chunk(b"iCCP", b"a\0\0" + zlib.compress(PROFILE), checksum_error=1),
        chunk(b"tEXt", b"Title\0a", checksum_error=1),
        chunk(b"iCCP", b"a\0\7junk"),
        chunk(b"zTXt", b"Title\0\7junk"),
        chunk(b"pHYs", b"\0"),
        chunk(b"gAMA", b""),
        chunk(b"gAMA", bytes(4)),
        chunk(b"cHRM", bytes(32)),
        chunk(b"cHRM", struct.pack(">8I", *range(10_000, 90_000, 10_000))),
        chunk(b"cICP", b"\x09"),
        chunk(b"eXIf", b"junk"),
    ],
    ids=lambda damaged: damaged[4:8].decode(),
)
def test_a_damaged_chunk_does_not_cost_a_png(damaged, at):
    data = png_with(NOISE, damaged, at=at)
    np.testing.assert_array_equal(load_image_rgb(data).pixels, NOISE)
    assert len(load_pages(data)) == 1


def test_sound_metadata_still_counts_beside_damaged():
    exif = Image.Exif()
    exif[274] = 3
    data = png_with(NOISE, chunk(b"pHYs", b"\0"), chunk(b"eXIf", exif.tobytes()[6:]))
    np.testing.assert_array_equal(load_image_rgb(data).pixels, NOISE[::-1, ::-1])


@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xE2, b"MPF\0junk"), (0xEE, b"Adobe")],
)
def test_a_damaged_segment_does_not_cost_a_jpeg(marker, body):
    clean = saved(NOISE, "JPEG")
    damaged = clean[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + clean[2:]
    assert load_image_rgb(damaged).digest == load_image_rgb(clean).digest
    assert len(load_pages(damaged)) == 1


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "TIFF"])
def test_damaged_exif_does_not_cost_other_formats(kind):
    exif = Image.Exif()
    exif[270] = "a description"
    exif.get_ifd(0x8769)[36867] = "2024:01:01 00:00:00"
    clean = saved(NOISE, kind, exif=exif.tobytes())
    pointer = next(tag for tag in (b"\x69\x87\4\0", b"\x87\x69\0\4") if tag in clean)
    at = clean.index(pointer) + 8
    damaged = [clean[:at] + b"\x7f" * 4 + clean[at + 4 :]]
    if kind != "TIFF":
        damaged.append(clean.replace(b"MM\0*", b"junk"))
    assert {load_image_rgb(data).digest for data in damaged} == {load_image_rgb(clean).digest}
    assert {len(load_pages(data)) for data in damaged} == {1}


def psd(planes, mode=3, depth=8, packed=False, layers=0):
    header = struct.pack(">4sH6xHIIHH", b"8BPS", 1, *np.shape(planes), depth, mode)
    section = struct.pack(">IIh", 6, 2, layers) if layers else bytes(4)
    rows = [row.tobytes() for plane in planes for row in plane]
    if packed:
        rows = [bytes([len(row) - 1]) + row for row in rows]
        rows.insert(0, np.array([len(row) for row in rows], ">u2").tobytes())
    return header + bytes(8) + section + struct.pack(">H", packed) + b"".join(rows)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("selections", [0, 1, 2])
@pytest.mark.parametrize("depth", [8, 16])
def test_a_psd_gives_its_colours_at_either_depth(depth, selections, packed):
    planes = np.concatenate([NOISE.transpose(2, 0, 1), np.zeros((selections, 16, 24), np.uint8)])
    stored = (planes.astype(int) * 256 + 99).astype(">u2") if depth == 16 else planes
    picture = load_image_rgb(psd(stored, depth=depth, packed=packed, layers=1))
    np.testing.assert_array_equal(picture.pixels, NOISE)
    grey = load_image_rgb(psd(stored[2:], mode=1, depth=depth, packed=packed))
    np.testing.assert_array_equal(grey.pixels[..., 0], NOISE[..., 2])


def test_a_psds_transparency_is_white_once():
    # Clear and unmatted; half-clear black as Photoshop stores it, already on white; opaque.
    planes = np.array([[[0, 127, 50]]] * 3 + [[[0, 128, 255]]], np.uint8)
    assert load_image_rgb(psd(planes, layers=-1)).pixels[0, :, 0].tolist() == [255, 127, 50]


def test_a_fourth_channel_that_is_not_alpha_hides_nothing():
    padded, file = np.dstack([NOISE, np.zeros((16, 24), np.uint8)]), io.BytesIO()
    tifffile.imwrite(file, padded, photometric="rgb", extrasamples=["unspecified"])
    tga = bytearray(saved(padded, "TGA"))
    tga[17] &= 0xF0
    for data in (file, tga):
        np.testing.assert_array_equal(load_image_rgb(data).pixels, NOISE)


def test_a_depth_that_is_not_read_is_named():
    with pytest.raises(ImageError, match="32 bits a channel"):
        load_image_rgb(psd(np.zeros((3, 4, 4), ">f4"), depth=32))
    file = io.BytesIO()
    tifffile.imwrite(file, NOISE.astype(np.float32), photometric="rgb")
    with pytest.raises(ImageError, match="3 channels of 32-bit float"):
        load_image_rgb(file)


def avif_in(colour, primaries, transfer):
    data = saved(flat(colour), "AVIF", quality=100, subsampling="4:4:4")
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


def adobe_jpeg():
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0xA001: 0xFFFF, 0xA005: {1: "R03"}})
    return saved(flat(RED_IN_ADOBE), "JPEG", quality=100, exif=exif.tobytes())


def heif_as_opened():
    image = Image.fromarray(flat(RED_IN_P3))
    image.info["nclx_profile"] = {"color_primaries": 12, "transfer_characteristics": 13}
    return image


P3_POINTS = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(avif_in(RED_IN_PQ, 9, 16), id="AVIF in PQ"),
        pytest.param(avif_in(RED_IN_P3, 12, 13), id="AVIF in P3"),
        pytest.param(heif_as_opened(), id="HEIC in P3"),
        pytest.param(png_with(flat(RED_IN_PQ), chunk(b"cICP", b"\x09\x10\0\1")), id="PNG in PQ"),
        pytest.param(png_with(flat(RED_IN_P3), chunk(b"cHRM", P3_POINTS)), id="PNG in P3"),
        pytest.param(png_with(flat((147, 3, 3)), chunk(b"gAMA", b"\0\1\x86\xa0")), id="linear PNG"),
        pytest.param(adobe_jpeg(), id="JPEG in Adobe RGB"),
    ],
)
def test_colour_that_is_named_without_a_profile_is_converted(source):
    np.testing.assert_allclose(load_image_rgb(source).pixels[8, 8].astype(int), RED, atol=10)


def test_hdr_white_is_white_and_highlights_are_brighter():
    white, highlight = (load_image_rgb(avif_in(level, 9, 16)).pixels[8, 8] for level in (148, 192))
    assert 243 <= white.min() <= white.max() < highlight.min()


def test_the_usual_png_gamma_changes_nothing():
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", struct.pack(">I", 45455))
    info.add(b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000))
    np.testing.assert_array_equal(load_image_rgb(saved(NOISE, "PNG", pnginfo=info)).pixels, NOISE)


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [((204, 98), (24, 33)), ((100, 200), (48, 16)), ((204, 196), (24, 16)), ((72, 1), (24, 16))],
)
def test_pixels_that_are_not_square_are_stretched(kind, dpi, size):
    picture = load_image_rgb(saved(NOISE, kind, dpi=dpi))
    assert (picture.width, picture.height) == size


@pytest.mark.parametrize("kind", ["TIFF", "JPEG"])
def test_stretching_comes_before_turning(kind):
    exif = Image.Exif()
    exif[274] = 6
    picture = load_image_rgb(saved(NOISE, kind, dpi=(200, 100), exif=exif))
    assert (picture.width, picture.height) == (32, 24)
