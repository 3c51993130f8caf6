"""Media I/O, captions, prepared datasets and the built-in synthetic datasets."""

from typing import TYPE_CHECKING

from optica.utils.lazy_import import create_lazy_getattr

if TYPE_CHECKING:
    from optica.data.io.image_reader import read_image
    from optica.data.io.video_reader import read_video
    from optica.data.io.video_writer import write_video

__all__ = ["read_image", "read_video", "write_video"]

# The imports are lazy so that training on cached latents does not require PyAV or Pillow.
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "read_image": "io.image_reader",
        "read_video": "io.video_reader",
        "write_video": "io.video_writer",
    },
)
