"""Pictures, clips and documents: decoding to upright sRGB, and sizing as each family needs."""

from mlx_vischat.media.image.decode import ImageSource, VisionImage, load_image_rgb
from mlx_vischat.media.open import MediaKind, media_count, media_kind
from mlx_vischat.media.pages import Pages, load_pages
from mlx_vischat.media.video.clip import VisionVideo, load_video

__all__ = [
    "ImageSource",
    "MediaKind",
    "Pages",
    "VisionImage",
    "VisionVideo",
    "load_image_rgb",
    "load_pages",
    "load_video",
    "media_count",
    "media_kind",
]
