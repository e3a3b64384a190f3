"""Scaling of images with more than 8 bits per channel.

Such files rarely declare their range: 12-bit data is usually stored in 16 bits. The *white level*,
the value that maps to 255, is therefore inferred from all images of a domain.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ...exceptions import CovlibError

_MAX_UINT16 = 65535
_STANDARD_WHITE_LEVELS = 1, 255, 1023, 4095, 16383, _MAX_UINT16
_RANGE_TOLERANCE = 0.1  # Filters and resampling produce values slightly outside the range.
_WHITE_IS_ZERO = 0  # A value of the TIFF tag PhotometricInterpretation.


class ValueRange(NamedTuple):
    """The range of the values in an image with more than 8 bits per channel."""

    minimum: float
    maximum: float
    is_float: bool = False
    is_truncated: bool = False  # Pillow reads only the top byte of 16-bit color or gray with alpha.


def has_high_depth_mode(image: Image.Image) -> bool:
    """Return whether Pillow represents `image` as 16-bit, 32-bit or float grayscale."""
    return image.mode.startswith(("I", "F"))


def is_white_zero(image: Any) -> bool:
    """Return whether `image` is a high-depth white-is-zero TIFF, which Pillow does not invert."""
    return (
        image.format == "TIFF"
        and has_high_depth_mode(image)
        and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    )


def measure_value_range(image: Image.Image) -> ValueRange | None:
    """Return the range of the finite, opaque values, or None for at most 8 bits per channel."""
    if has_high_depth_mode(image):
        values = np.asarray(image)
        values = values[np.isfinite(values) & _get_opaque_mask(image)]
        minimum, maximum = float(values.min(initial=0)), float(values.max(initial=0))
        return ValueRange(minimum, maximum, is_float=image.mode == "F")
    if _has_16_bit_channels(image):
        max_top_byte = int(np.asarray(image.convert("RGB")).max())
        return ValueRange(0, max_top_byte * _MAX_UINT16 // 255, is_truncated=True)
    return None


def select_white_level(
    value_ranges: Mapping[Path, ValueRange], white_level: float | None = None
) -> float:
    """Return one white level for all these images: `white_level` if given, or else an inferred one.

    Raises:
        CovlibError: If an image's values do not fit that level.
    """
    peak = max(value_range.maximum for value_range in value_ranges.values())
    if white_level is None:
        white_level = _infer_white_level(peak)
    for path, value_range in value_ranges.items():
        if mismatch := _describe_mismatch(value_range, white_level, peak):
            raise CovlibError(f"{path} {mismatch}. Save the images on one scale, such as 8 bits.")
    return white_level


def convert_to_8_bits(image: Image.Image, white_level: float, is_inverted: bool) -> Image.Image:
    """Scale a high-depth grayscale image. NaN becomes black, and transparent pixels white."""
    intensities = np.asarray(image, np.float64).clip(0, white_level) / white_level
    if is_inverted:
        intensities = 1 - intensities
    levels = 255 * np.nan_to_num(intensities) + 0.5  # The cast truncates, so this rounds.
    return Image.fromarray(np.where(_get_opaque_mask(image), levels, 255).astype(np.uint8))


def _infer_white_level(peak: float) -> float:
    """Return the first standard level of which `peak` is 20% to 110%, or else `peak` itself."""
    for level in _STANDARD_WHITE_LEVELS:
        if level / 5 < peak <= level * (1 + _RANGE_TOLERANCE):
            return float(level)
    return float(peak or 1)


def _describe_mismatch(value_range: ValueRange, white_level: float, peak: float) -> str | None:
    """Return why an image cannot be scaled to `white_level`, or None. `peak` is of all images."""
    minimum, maximum = value_range.minimum, value_range.maximum
    if minimum < -_RANGE_TOLERANCE * white_level or maximum > (1 + _RANGE_TOLERANCE) * white_level:
        return (
            f"has values from {minimum:g} to {maximum:g}, where black is 0 and white is "
            f"{white_level:g}"
        )
    if value_range.is_float and 0 < maximum < white_level / 200:
        return f"has a maximum of {maximum:g}, so it would be black where white is {white_level:g}"
    if value_range.is_truncated and white_level != _MAX_UINT16:
        return (
            "has 16-bit color or transparency, of which Pillow reads only the top 8 bits, "
            f"and the maximum of all images is {peak:g}"
        )
    return None


def _has_16_bit_channels(image: Any) -> bool:
    """Detect 16-bit color or alpha from the decoder's arguments, since the mode says 8 bits."""
    if image.format == "PPM":
        return image.tile[0].args[-1] == _MAX_UINT16  # The header's maximum value.
    return image.format in ("PNG", "TIFF") and ";16" in str(image.tile[0].args)


def _get_opaque_mask(image: Image.Image) -> np.ndarray:
    """Return which pixels differ from the value that a grayscale PNG may declare transparent."""
    return np.asarray(image) != image.info.get("transparency", np.nan)
