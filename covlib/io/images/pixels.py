"""Decoding of an image file as a viewer displays it: upright, on white, in 8-bit RGB."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from ...exceptions import CovlibError
from . import bit_depth

_JPEG_SIGNATURE = b"\xff\xd8"
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageInfo(NamedTuple):
    """The properties of an image file that affect how it is read."""

    value_range: bit_depth.ValueRange | None = None  # None for at most 8 bits per channel.
    is_inverted: bool = False
    is_multiframe: bool = False


class UnreadableImageError(CovlibError):
    """An image file cannot be opened or decoded."""


def inspect_image(path: Path, content: bytes) -> ImageInfo:
    """Return the properties of the image file `content`. An 8-bit image is not decoded."""
    if content.startswith(_JPEG_SIGNATURE):
        return ImageInfo()
    with translate_errors(path), Image.open(io.BytesIO(content)) as image:
        return ImageInfo(
            value_range=bit_depth.measure_value_range(image),
            is_inverted=bit_depth.is_white_zero(image),
            is_multiframe=getattr(image, "is_animated", False),
        )


def load_rgb_image(path: Path, white_level: float | None = None) -> Image.Image:
    """Decode an image to 8-bit RGB. `white_level` is required for more than 8 bits per channel."""
    with translate_errors(path), path.open("rb") as file:
        image: Image.Image = Image.open(file)
        image.load()
        is_inverted = bit_depth.is_white_zero(image)  # A transposed copy has no TIFF tags.
        image = _apply_exif_orientation(image)
        if bit_depth.has_high_depth_mode(image):  # Image.convert would clip the values at 255.
            assert white_level is not None
            image = bit_depth.convert_to_8_bits(image, white_level, is_inverted)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Rotate or flip `image` as its EXIF data specifies.

    `ImageOps.exif_transpose` also rewrites the metadata, and fails on any malformed tag in it.
    """
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(orientation)
    except Exception:  # Viewers also ignore unreadable EXIF data.
        return image
    return image if transpose is None else image.transpose(transpose)


@contextmanager
def tolerate_invalid_metadata() -> Iterator[None]:
    """Make Pillow accept large PNG text chunks, and silence its warnings about malformed metadata.

    These settings are global, so enter this context from one thread only.
    """
    previous_limit = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = previous_limit


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Raise UnreadableImageError for a failure to open or decode `path`."""
    try:
        yield
    except MemoryError:
        raise
    except Image.DecompressionBombError as error:
        max_megapixels = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UnreadableImageError(
            f"{path} exceeds the limit of {max_megapixels} megapixels. Resize it."
        ) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(
            f"Cannot read the image {path}: it is corrupt, or in a format that Pillow does not "
            "support. Convert it to PNG or JPEG, or remove it."
        ) from error
    except Exception as error:  # Each decoder raises its own types.
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImageError(
            f"Cannot read the image {path}: {reason}. Repair or remove it."
        ) from error


@contextmanager
def report_all_unreadable(paths: Iterable[Path]) -> Iterator[None]:
    """If the body raises UnreadableImageError, decode all of `paths` and list every failure."""
    try:
        yield
    except UnreadableImageError as first_error:
        messages = _collect_decoding_errors(paths)
        if len(messages) < 2:
            raise
        summary = f"{len(messages):,} images cannot be read:"
        raise CovlibError("\n  ".join([summary, *messages])) from first_error


def _collect_decoding_errors(paths: Iterable[Path]) -> list[str]:
    """Decode each image, and return the messages of those that fail."""
    messages = []
    with tolerate_invalid_metadata():
        for path in sorted(set(paths)):
            try:
                with translate_errors(path), Image.open(path) as image:
                    image.load()
            except UnreadableImageError as error:
                messages.append(str(error))
    return messages
