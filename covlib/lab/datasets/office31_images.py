"""The image files of the Office-31 data set, which the user downloads."""

from pathlib import Path

from ...exceptions import CovlibError
from ...io.images.reader import read_image_domains
from ...io.samples import ImageList

DOMAIN_SIZES = {"amazon": 2817, "dslr": 498, "webcam": 795}
_URL = "https://faculty.cc.gatech.edu/~judy/domainadapt/"


def find_office31_root(directory: Path) -> Path:
    """Return Office-31's root, given either that root or the data directory above it."""
    return directory if (directory / "amazon").is_dir() else directory / "office31"


def read_office31(directory: Path) -> dict[str, ImageList]:
    """Return each domain's labeled images. Raise CovlibError if any are missing."""
    root = find_office31_root(directory)
    remedy = (
        f"Download Office-31 from {_URL} and unpack it as {root}/<domain>/images/<class>, "
        "or set `data_dir` or COVLIB_DATA to its directory."
    )
    for name in DOMAIN_SIZES:
        if not (root / name).is_dir():
            raise CovlibError(f"{root / name} is missing. {remedy}")
    domains = read_image_domains({name: [root / name] for name in DOMAIN_SIZES})
    for name, expected_size in DOMAIN_SIZES.items():
        if len(domains[name]) != expected_size:
            raise CovlibError(
                f"{root / name} has {len(domains[name])} images, not {expected_size}. {remedy}"
            )
    return domains
