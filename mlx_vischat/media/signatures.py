"""Recognise clips and PDFs by their first bytes."""

import re

VIDEO_EXTENSIONS = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".mts", ".m2ts"}
)
PDF_EXTENSIONS = frozenset({".pdf"})

# FFmpeg's names for the containers that are read. It is told which one a file is, so it never
# tries the formats that open other files or addresses.
_CONTAINERS = {
    # HEIC, AVIF and Canon's raw files share MP4's outer form, under brands of their own.
    # Padding is short, which tells it from a text that starts "The free".
    "mov": rb"....(ftyp(?!hei[cxms]|hev[cxms]|mif.|msf1|avi[fs]|crx |jp2 )|moov|mdat)"
    rb"|\x00...(wide|free)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS",
    "mpeg": rb"\x00\x00\x01\xba",
    "mpegts": rb"(G[\x40\x00\x1f].{186})(G.{187}){3}|(....G[\x40\x00\x1f].{186})(....G.{187}){3}",
}
_PLAYLIST = rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat |\[playlist\]|v=0\s|(<\?xml[^>]*>\s*)?<MPD)"


def container_of(head: bytes) -> str | None:
    """FFmpeg's name for the video container that starts with these bytes, if any does."""
    return next((name for name, start in _CONTAINERS.items() if re.match(start, head, re.S)), None)


def is_playlist(head: bytes) -> bool:
    return re.match(_PLAYLIST, head) is not None


def is_pdf(head: bytes) -> bool:
    # Viewers allow text before the header. A picture's metadata may mention one too.
    return re.match(rb"[^\0]{0,1000}?%PDF-\d", head) is not None
