"""File name suffixes of the supported media formats."""

IMAGE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpeg", ".jpg"),
    *(".png", ".tif", ".tiff", ".webp"),
)
VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
)
MEDIA_SUFFIXES = VIDEO_SUFFIXES + IMAGE_SUFFIXES


def has_image_suffix(name: str) -> bool:
    """Return whether `name` has an image suffix, in any letter case. The image may be animated."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def has_media_suffix(name: str) -> bool:
    """Return whether `name` has a video or image suffix, in any letter case."""
    return name.lower().endswith(MEDIA_SUFFIXES)
