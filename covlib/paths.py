"""Default locations of data sets, caches and run records."""

import os
from pathlib import Path


def make_absolute(path: str | Path) -> Path:
    """Return `path` as an absolute path with `~` expanded. Symbolic links are not resolved."""
    return Path(path).expanduser().absolute()


def get_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/covlib`, by default `~/.cache/covlib`."""
    return make_absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "covlib"


def get_data_directory(data_dir: str | Path | None) -> Path:
    """Return the first that is set of `data_dir`, `$COVLIB_DATA` and the cache directory."""
    return make_absolute(data_dir or os.environ.get("COVLIB_DATA") or get_cache_directory())


def get_committed_runs_directory() -> Path:
    """Return `reports/runs` in the checkout, or in the working directory if there is no checkout."""
    package_parent = Path(__file__).parents[1]
    is_checkout = (package_parent / "notebooks").is_dir()
    root = package_parent if is_checkout else Path.cwd()
    return root / "reports" / "runs"
