"""Clips and documents that tests build."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

BITS = 16


def numbered_frame(number, width=128, height=48):
    """A frame that shows its number as black and white bars, which survive any codec."""
    bars = (number >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return np.tile(bars.repeat(width // BITS)[None, :, None], (height, 1, 3))


def number_of(frame):
    bars = frame.pixels[frame.height // 2, frame.width // BITS // 2 :: frame.width // BITS, 1]
    return int(((bars > 127) << np.arange(BITS)).sum())


def write_clip(path, frames, rate=10, codec="libx264", times=None, muxer=None, **options):
    """Encode RGB arrays or av frames. `times` gives their seconds in place of a fixed rate."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = None
        for index, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
            if stream is None:
                stream = container.add_stream(codec, rate)
                stream.width, stream.height = frame.width, frame.height
                if times is not None:
                    stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
                stream.options = options.pop("options", {})
                for name, value in options.items():
                    setattr(stream.codec_context, name, value)
            frame.time_base = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
            frame.pts = index if times is None else round(times[index] * 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbered_clip(path, count, **options):
    return write_clip(path, map(numbered_frame, range(count)), **options)


def printed_page(text, size=(850, 1100)):
    page = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[0] // 12)
    ImageDraw.Draw(page).multiline_text((size[0] // 10, size[1] // 6), text, "black", font)
    return page


def document(pages, kind="PDF", **options):
    """The bytes of a PDF or a TIFF of these PIL images."""
    file = io.BytesIO()
    first, *rest = (page.copy() for page in pages)  # Saving leaves its options on an image.
    first.save(file, kind, save_all=True, append_images=rest, **options)
    return file.getvalue()


def pdf(page, *objects, catalog="", trailer=""):
    """A PDF of one page. Further objects are numbered from 4."""
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R{page}>>",
        *objects,
    ]
    numbered = "".join(f"{n} 0 obj\n{body}\nendobj\n" for n, body in enumerate(bodies, 1))
    return f"%PDF-1.4\n{numbered}trailer<</Root 1 0 R{trailer}>>\n%%EOF\n".encode()


def tone(seconds, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f")


def write_sound(path, samples, rate=16_000, codec=None, layout="mono", frames=(), delay=0):
    """Write `samples` to every channel, `delay` seconds late, and `frames` at 10 a second."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", 10, width=128, height=48) if frames else None
        codec = codec or container.default_audio_codec
        sound = container.add_stream(codec, rate, layout=layout)
        packed = np.repeat(samples, sound.layout.nb_channels)[None]
        block = av.AudioFrame.from_ndarray(packed.astype("f"), "flt", layout)
        block.sample_rate, block.pts = rate, round(delay * rate)
        container.mux(sound.encode(block) + sound.encode())
        for number in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(numbered_frame(number))))
        if frames:
            container.mux(video.encode())
    return path


def with_sound(path, seconds, picture_seconds=0):
    return write_sound(path, tone(seconds, 8000), 8000, "aac", frames=range(10 * picture_seconds))
