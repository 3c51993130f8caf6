"""Still image decoding: orientation, color conversion, memory use and invalid input."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from optica.data import read_image, read_video
from optica.data.io import image_reader
from optica.data.io.image_reader import read_image_size
from optica.errors import ConfigError, DataError

HEIGHT = 32
WIDTH = 48

# Prints the increase in peak RSS, in kB. Unlike `ru_maxrss`, `VmHWM` is reset by `exec`.
MEASURE_READ_IMAGE = """
import pathlib, re, sys
from optica.data import read_image
def get_peak_rss():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
initial_rss = get_peak_rss()
assert read_image(sys.argv[1], (64, 96)).min() == 255
print(get_peak_rss() - initial_rss)
"""


def make_marker_image(is_gray=False):
    """Return a 96x64 image of one color, with a white square in its top-left corner."""
    image = Image.new("RGB", (96, 64), (90, 90, 90) if is_gray else (40, 180, 60))
    image.paste("white", (0, 0, 32, 32))
    return image


def save_rotated(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # 90 degrees clockwise
    options = {"quality": 98} if path.suffix == ".jpg" else {}
    make_marker_image().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **options)


def save_transparent(path):
    image = make_marker_image().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 32))
    image.save(path)


def save_with_icc_profile(path):
    """Swap red and green in both the pixels and the ICC profile."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    red, green, blue = make_marker_image().split()
    Image.merge("RGB", (green, red, blue)).save(path, icc_profile=profile)


def save_16_bit_gray(path):
    pixels = np.asarray(make_marker_image(is_gray=True).convert("L"))
    Image.fromarray(pixels.astype(np.uint16) * 257).save(path)


def save_enlarged(path):
    make_marker_image().resize((960, 640), Image.Resampling.NEAREST).save(path)


WRITER_BY_NAME = {
    "rotated.jpg": save_rotated,
    "rotated.tiff": save_rotated,
    "rotated.png": save_rotated,
    "transparent.png": save_transparent,
    "profile.png": save_with_icc_profile,
    "gray16.png": save_16_bit_gray,
    "palette.png": lambda path: make_marker_image().quantize().save(path),
    "cmyk.jpg": lambda path: make_marker_image().convert("CMYK").save(path, quality=98),
    "large.jpg": save_enlarged,
    "100%d.webp": lambda path: make_marker_image().save(path, lossless=True),
}


@pytest.mark.parametrize("name", WRITER_BY_NAME)
def test_read_image_matches_displayed_image(name, tmp_path):
    path = tmp_path / name
    WRITER_BY_NAME[name](path)
    expected = np.array(make_marker_image(is_gray="gray" in name).resize((WIDTH, HEIGHT)), float)
    assert np.abs(read_image(path, (HEIGHT, WIDTH)) - expected).mean() < 1.5
    height, width = read_image_size(path)
    assert 3 * height == 2 * width


@pytest.mark.parametrize(
    "byte_count, message", [(0, "empty"), (10, "it is damaged"), (700, "it is damaged")]
)
def test_read_image_rejects_truncated_file(byte_count, message, tmp_path):
    path = tmp_path / "a.jpg"
    make_marker_image().save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(DataError, match=message):
        read_image(path, (HEIGHT, WIDTH))


def test_floating_point_image_is_rejected(tmp_path):
    Image.new("F", (8, 8), 0.5).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match=r"^it has floating-point pixels"):
        read_image_size(tmp_path / "a.tif")


@pytest.mark.parametrize("read", [read_image, read_video])
@pytest.mark.parametrize("size", [(0, 8), (8, -1), (8, 16_385), (8.5, 8), (8, 8, 3)])
def test_invalid_read_size_is_rejected(read, size, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(ConfigError, match=r"size must be .* from 1 to 16,384, not"):
        read(tmp_path / "a.png", size=size)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_transparent_image_has_bounded_peak_memory(tmp_path):
    side = 7000
    Image.new("RGBA", (side, side)).save(tmp_path / "a.png", compress_level=1)
    output = subprocess.check_output([sys.executable, "-c", MEASURE_READ_IMAGE, tmp_path / "a.png"])
    decoded_bytes = 4 * side**2
    assert 1024 * int(output) < 2 * decoded_bytes


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_and_reduction_match_single_pass(orientation, tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    rgba = np.random.default_rng(orientation).integers(256, size=(4, 6, 4), dtype=np.uint8)
    Image.fromarray(rgba).resize((601, 403), Image.Resampling.BICUBIC).save(path, exif=exif)
    expected = read_image(path, (16, 24)).astype(int)
    monkeypatch.setattr(image_reader, "_STRIP_PIXELS", 10_000)
    assert np.array_equal(read_image(path, (16, 24)), expected)
    monkeypatch.setattr(image_reader, "_MAX_UNREDUCED_PIXELS", 0)
    assert np.abs(read_image(path, (16, 24)) - expected).mean() < 1
