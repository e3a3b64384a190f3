"""Every image file decodes to the pixels that a viewer displays, or raises an error."""

import struct
import zlib

import numpy as np
import pytest
from image_directories import make_image
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from covlib import CovlibError
from covlib.io.images import pixels
from covlib.io.images.reader import read_image_domains, read_unlabeled_images

GRAY_IMAGE = make_image(0, (190, 190, 190)).convert("L")
INTENSITIES = np.array(GRAY_IMAGE, np.float64) / 255

pytestmark = pytest.mark.filterwarnings("error")


def decode_images(directory):
    """Return the RGB values of image image in `directory`, by file name."""
    with pixels.tolerate_invalid_metadata():
        return {
            image.path.name: np.array(pixels.load_rgb_image(image.path, image.white_level), int)
            for image in read_unlabeled_images(directory)
        }


def save_high_depth(path, values, dtype=np.float32, **options):
    if np.dtype(dtype).kind != "f":
        values = np.round(values)
    Image.fromarray(values.astype(dtype)).save(path, **options)


def write_png(path, size, bit_depth, color_type, rows):
    """Write a PNG that Pillow cannot: with 16-bit channels, or a size that its data lacks."""
    header = struct.pack(">IIBBBBB", *size, bit_depth, color_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def save_with_alpha(path, values):
    """Write a 16-bit grayscale PNG with an opaque alpha channel."""
    pairs = np.dstack([values.round(), np.full_like(values, 65535)]).astype(">u2")
    write_png(path, values.shape[::-1], 16, 4, map(np.ndarray.tobytes, pairs))


def save_white_is_zero(path, white_level, dtype, **options):
    save_high_depth(
        path, (1 - INTENSITIES) * white_level, dtype, format="TIFF", tiffinfo={262: 0}, **options
    )


def save_ppm(path, white_level, header_maximum):
    header = f"P6 {GRAY_IMAGE.width} {GRAY_IMAGE.height} {header_maximum}\n".encode()
    path.write_bytes(
        header + np.dstack([INTENSITIES * white_level] * 3).round().astype(">u2").tobytes()
    )


def save_with_long_text(path):
    text = PngImagePlugin.PngInfo()
    text.add_text("XML:com.adobe.xmp", " " * 2**21, zip=True)
    GRAY_IMAGE.save(path, pnginfo=text)


SAVE_FUNCTIONS = {
    "gray.png": GRAY_IMAGE.save,
    "alpha.png": GRAY_IMAGE.convert("RGBA").save,
    "gray alpha.png": GRAY_IMAGE.convert("LA").save,
    "palette.gif": GRAY_IMAGE.convert("P").save,
    "print.tif": GRAY_IMAGE.convert("CMYK").save,
    "misnamed.jpg": lambda path: GRAY_IMAGE.save(path, "PNG"),
    "edited.png": save_with_long_text,
    "16 bits.png": lambda path: save_high_depth(path, INTENSITIES * 65535, "u2"),
    "16 bits and alpha.png": lambda path: save_with_alpha(path, INTENSITIES * 65535),
    "14 bits.png": lambda path: save_high_depth(path, INTENSITIES * 16383, "u2"),
    "12 bits, big-endian.tif": lambda path: save_high_depth(path, INTENSITIES * 4095, ">u2"),
    "10 bits.pgm": lambda path: save_high_depth(path, INTENSITIES * 1023, "u2"),
    "32 bits.tif": lambda path: save_high_depth(path, INTENSITIES * 65535, "i4"),
    "float.tif": lambda path: save_high_depth(path, INTENSITIES),
    "white is zero, 8 bits.tif": lambda path: GRAY_IMAGE.save(path, tiffinfo={262: 0}),
    "white is zero, 12 bits.tif": lambda path: save_white_is_zero(path, 4095, ">u2"),
    "white is zero, 16 bits.tif": lambda path: save_white_is_zero(path, 65535, "u2"),
    "white is zero, LZW.tif": lambda path: save_white_is_zero(
        path, 65535, "u2", compression="tiff_lzw"
    ),
    "white is zero, float.tif": lambda path: save_white_is_zero(path, 1, "f4"),
    "12 bits.ppm": lambda path: save_ppm(path, 4095, 4095),
    "16 bits.ppm": lambda path: save_ppm(path, 65535, 65535),
    "counts.tif": lambda path: save_high_depth(path, INTENSITIES * 255),
}


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
def test_every_mode_decodes_to_the_same_pixels(name, tmp_path):
    SAVE_FUNCTIONS[name](tmp_path / name)
    assert np.array_equal(decode_images(tmp_path)[name], GRAY_IMAGE.convert("RGB"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_every_exif_orientation_is_applied(suffix, tmp_path):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        GRAY_IMAGE.save(tmp_path / f"{orientation}.{suffix}", exif=exif)
    for name, actual in decode_images(tmp_path).items():
        with (tmp_path / name).open("rb") as file:
            assert np.array_equal(actual, ImageOps.exif_transpose(Image.open(file)).convert("RGB"))


def make_exif(*tags):
    """Return EXIF data with these (tag, type, count, value) entries."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


ROTATED_TAG = ExifTags.Base.Orientation, 3, 1, b"\6"


@pytest.mark.parametrize(
    ("exif", "quarter_turns"),
    [
        (make_exif(ROTATED_TAG, (0x011A, 2, 3, b"72")), -1),  # A resolution given as text.
        (make_exif(ROTATED_TAG, (0x8769, 4, 1, b"\xff\xff")), -1),  # An offset beyond the end.
        (make_exif(ROTATED_TAG)[:-4], -1),  # No offset of the next directory.
        (
            make_exif(ROTATED_TAG)[:-4] + b"\xff\xff\0\0",
            -1,
        ),  # The thumbnail's directory is truncated.
        (make_exif(ROTATED_TAG, (0x010F, 2, 99, b"\x1a")), -1),  # A tag's value is truncated.
        (make_exif(ROTATED_TAG, ROTATED_TAG)[:-10], 0),  # Pillow ignores a truncated directory.
        (make_exif((0x0112, 2, 3, b"up")), 0),
        (b"Exif\0\0nonsense", 0),
    ],
)
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_malformed_exif_does_not_prevent_decoding(exif, quarter_turns, suffix, tmp_path):
    GRAY_IMAGE.save(tmp_path / f"clean.{suffix}")
    GRAY_IMAGE.save(tmp_path / f"invalid.{suffix}", exif=exif)
    actual = decode_images(tmp_path)
    assert np.array_equal(
        actual[f"invalid.{suffix}"], np.rot90(actual[f"clean.{suffix}"], quarter_turns)
    )


@pytest.mark.parametrize("size", [(1, 1), (3, 900)])
def test_transparent_pixels_become_white(size, tmp_path):
    Image.new("RGBA", size, (9, 9, 9, 0)).save(tmp_path / "transparent.png")
    assert (decode_images(tmp_path)["transparent.png"] == 255).all()


@pytest.mark.parametrize(("white_level", "dtype"), [(1, "f4"), (16383, "u2"), (65535, "u2")])
def test_directory_has_one_white_level(white_level, dtype, tmp_path):
    save_high_depth(tmp_path / "bright.tif", INTENSITIES * white_level, dtype)
    save_high_depth(tmp_path / "dim.tif", INTENSITIES * white_level / 20, dtype)
    assert decode_images(tmp_path)["dim.tif"][..., 0] == pytest.approx(
        255 * INTENSITIES / 20, abs=0.51
    )


def test_out_of_range_floats_do_not_change_the_white_level(tmp_path):
    values, expected = INTENSITIES.copy(), np.array(GRAY_IMAGE)
    values[0, :4], expected[0, :4] = (1.02, -0.02, np.nan, np.inf), (255, 0, 0, 255)
    save_high_depth(tmp_path / "filtered.tif", values)
    assert np.array_equal(decode_images(tmp_path)["filtered.tif"][..., 0], expected)


@pytest.mark.parametrize("peak", [1e-3, 3.7, 1e7])
def test_nonstandard_range_uses_its_peak_as_white_level(peak, tmp_path):
    save_high_depth(tmp_path / "a.tif", np.array([[0, 0.2, 1]]) * peak)
    assert decode_images(tmp_path)["a.tif"][0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("transparent_value", [0, 65535])
def test_transparent_gray_value_is_white_and_does_not_affect_the_white_level(
    transparent_value, tmp_path
):
    values, expected = INTENSITIES * 4095, np.array(GRAY_IMAGE)
    values[0], expected[0] = transparent_value, 255
    save_high_depth(tmp_path / "a.png", values, "u2", transparency=transparent_value)
    assert np.array_equal(decode_images(tmp_path)["a.png"][..., 0], expected)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: save_high_depth(path, INTENSITIES), "would be black where white is 4095"),
        (lambda path: save_high_depth(path, INTENSITIES * 4095 - 4000), "has values from -"),
        (lambda path: save_with_alpha(path, INTENSITIES * 4095), "only the top 8 bits"),
        (lambda path: save_ppm(path, 4095, 65535), "only the top 8 bits"),
        (lambda path: write_png(path, (20_000, 10_000), 8, 0, []), "limit of 178 megapixels"),
        (lambda path: path.write_text("<html>"), "corrupt, or in a format that Pillow does not"),
    ],
)
def test_image_that_cannot_be_decoded_correctly_is_reported(save, message, tmp_path):
    save_high_depth(tmp_path / "neighbor.png", INTENSITIES * 4095, "u2")
    save(tmp_path / "invalid.tif")
    with pytest.raises(CovlibError, match=f"invalid.tif.*{message}"):
        decode_images(tmp_path)


def test_white_level_is_part_of_the_cache_key(tmp_path):
    save_high_depth(tmp_path / "a.png", INTENSITIES * 4095, "u2")
    (inferred,) = read_unlabeled_images(tmp_path)
    (overridden,) = read_unlabeled_images(tmp_path, white_level=65535)
    assert (inferred.white_level, overridden.white_level) == (4095, 65535)
    assert inferred.key != overridden.key
    with pytest.raises(CovlibError, match="a.png has values .* white is 1023"):
        read_unlabeled_images(tmp_path, white_level=1023)


def test_inversion_is_part_of_the_cache_key(tmp_path):
    save_white_is_zero(tmp_path / "a.tif", 65535, "u2")
    (image,) = read_unlabeled_images(tmp_path)
    assert image.key != f"{image.digest}-{image.white_level}"


def test_pooled_directories_share_one_white_level(tmp_path):
    for directory, white_level in {"bright": 65535, "dim": 4095}.items():
        for label in "ab":
            (tmp_path / directory / label).mkdir(parents=True)
            save_high_depth(tmp_path / directory / label / "0.png", INTENSITIES * white_level, "u2")
    source = read_image_domains({"source": [tmp_path / "bright", tmp_path / "dim"]})["source"]
    assert [image.white_level for image in source] == [65535] * 4
