"""Still image decoding, with EXIF orientation, ICC profiles and alpha applied."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from optica.config.encoding import FrameSize
from optica.errors import ConfigError, DataError, InputError
from optica.utils.filesystem import PathLike, to_local_path

# The limit for a video and for a requested size. Pillow limits the pixel count of an image.
MAX_SIDE_LENGTH = 16_384

_DECODING_ERRORS = (OSError, EOFError, ValueError, SyntaxError, RuntimeError, ImageCms.PyCMSError)
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
_STRIP_PIXELS = 2**22
# An image with more pixels is box-filtered first, to no less than this multiple of the output size.
_MAX_UNREDUCED_PIXELS = 2**25
_MIN_REDUCED_SCALE = 3

pillow_heif.register_heif_opener()


def read_image(path: PathLike, size: FrameSize) -> np.ndarray:
    """Decode an image to sRGB, apply its EXIF orientation and composite its alpha on white.

    Args:
        path: An image file in a format that Pillow reads, or a HEIF file.
        size: The output's (height, width). The image is scaled to cover it and center-cropped, as
            `read_video` does with a frame.

    Returns:
        A uint8 array of shape (height, width, 3).

    Raises:
        ValueError: If `size` is invalid, or the file is empty, damaged or too large.
    """
    validate_size(size)
    with open_image(to_local_path(path)) as image:
        # This lets the JPEG decoder downscale, to no less than twice the output size.
        min_decoded_side = 2 * max(size)
        image.draft(None, (min_decoded_side, min_decoded_side))
        return render_image(image, size)


def validate_size(size: FrameSize) -> None:
    """Raise a `ConfigError` unless frames can be scaled to `size`."""
    is_valid = len(size) == 2 and all(
        isinstance(side, int | np.integer) and 1 <= side <= MAX_SIDE_LENGTH for side in size
    )
    if not is_valid:
        raise ConfigError(
            f"size must be (height, width), each an integer from 1 to {MAX_SIDE_LENGTH:,}, "
            f"not {size}"
        )


def render_image(image: Image.Image, size: FrameSize) -> np.ndarray:
    """Return the current frame of `image` as `read_image` does.

    Color conversion copies its input several times, so it runs on one strip of rows at a time.
    """
    image.load()
    width, height = image.size
    factor = 1
    if height * width > _MAX_UNREDUCED_PIXELS:
        factor = max(1, min(height, width) // (_MIN_REDUCED_SCALE * max(size)))
    strip_height = factor * math.ceil(_STRIP_PIXELS / (width * factor))
    reduced = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    for top in range(0, height, strip_height):
        strip = image.crop((0, top, width, min(top + strip_height, height)))
        reduced.paste(_convert_to_srgb(strip).reduce(factor), (0, top // factor))
    if factor > 1:  # the last row and column may cover less than `factor` pixels
        extent = (0, 0, width / factor, height / factor)
        reduced = reduced.resize(reduced.size, Image.Resampling.BICUBIC, extent)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    reduced.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(reduced, in_place=True)
    output_height, output_width = size
    return np.array(ImageOps.fit(reduced, (output_width, output_height), Image.Resampling.BICUBIC))


def read_image_size(path: Path) -> FrameSize:
    """Return an image's (height, width) after its EXIF orientation. Only the header is read."""
    with open_image(path) as image:
        width, height = image.size
        # The PNG subclass's `getexif` decodes the whole image, so call the base class's.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        # Pillow has already applied the orientation to the size of a TIFF.
        if orientation in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF":
            return width, height
        return height, width


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` with Pillow, and convert decoding errors in the block to `DataError`."""
    if path.stat().st_size == 0:
        raise DataError("the file is empty")
    try:
        # Pillow warns at half of its pixel limit.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            if image.mode == "F":
                raise DataError(
                    "it has floating-point pixels, whose range is unknown: save it as PNG"
                )
            yield image
    except InputError:  # a ValueError, which the last clause would wrap
        raise
    except Image.DecompressionBombError as error:
        raise DataError(f"it is too large ({error})") from error
    except _DECODING_ERRORS as error:
        raise DataError(
            f"it is damaged, or in a format that Pillow does not support ({error})"
        ) from error


def composite_on_white(image: Image.Image) -> Image.Image:
    """Alpha-composite `image` on a white background, and return it in RGB mode."""
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    icc_bytes = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = composite_on_white(image).convert("L" if image.mode in ("L", "LA") else "RGB")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if icc_bytes:
        input_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_bytes))
        srgb_profile = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, input_profile, srgb_profile, outputMode="RGB")
        assert converted is not None  # it is None only with `inPlace`
        image = converted
    return image.convert("RGB")
