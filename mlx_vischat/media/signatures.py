from mlx_vischat.media.files import VIDEO_EXTENSIONS

__all__ = ["VIDEO_EXTENSIONS"]
