"""Pictures, clips and documents: decoding to upright sRGB, and sizing as each family needs."""

from mlx_vischat.media.image.decode import ImageSource
from mlx_vischat.media.pages import Pages
from mlx_vischat.media.video.clip import VisionVideo

__all__ = ["ImageSource", "Pages", "VisionVideo"]
