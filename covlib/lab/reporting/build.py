"""Build the report: papermill executes each notebook, then Sphinx renders them as one site.

python -m covlib.lab.reporting.build [--profile quick] [-p NAME VALUE] [--refresh [NOTEBOOK ...]]
"""

import argparse
import base64
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import yaml
from filelock import FileLock

from ...exceptions import CovlibError
from .. import options
from .notebooks import execute_notebooks, is_front_page

PROFILES = "committed", *options.PROFILES
README_FIGURE = "reports/findings.png"
# These stay strings, so that `-p source 2023` is a directory's name and not a number.
_STRING_PARAMETERS = "source", "target", "weights", "runs_dir", "data_dir", "scheduler"


def build_site(
    root: Path, notebooks: Sequence[Path], build_directory: Path, profile: str = "committed"
) -> Path:
    """Render executed notebooks and the manual with Sphinx.

    Args:
        root: The repository's root.
        notebooks: The paths of the executed notebooks.
        build_directory: Receives the subdirectories ``source``, ``doctrees`` and ``html``.
        profile: The profile that the notebooks ran with. A small one gets a banner on every page.

    Returns:
        The ``html`` directory.

    Raises:
        CovlibError: If Sphinx reports a warning or an error.
    """
    source_directory = build_directory / "source"
    ignored = shutil.ignore_patterns("html", "runs", ".*")
    shutil.copytree(root / "reports", source_directory, ignore=ignored)
    for notebook in notebooks:
        name = "index.ipynb" if is_front_page(notebook) else notebook.name
        shutil.copy(notebook, source_directory / name)
    command = [sys.executable, "-B", "-m", "sphinx", "-q", "-W", "-d", "doctrees", "source", "html"]
    environment = os.environ | {"COVLIB_PROFILE": profile}
    if subprocess.run(command, cwd=build_directory, env=environment).returncode:
        raise CovlibError("Sphinx could not build the site. Its errors are printed above.")
    return build_directory / "html"


def build_report(root: Path, parameters: dict[str, Any]) -> Path:
    """Build `root`/reports/html and return its index page. A failed build keeps the old report."""
    reports_directory = root / "reports"
    output_directory = reports_directory / "html"
    with (
        FileLock(reports_directory / ".build.lock"),
        tempfile.TemporaryDirectory(dir=reports_directory, prefix=".build") as temporary_name,
    ):
        build_directory = Path(temporary_name)
        sources = sorted(root.glob("notebooks/*.py"))
        notebooks = list(execute_notebooks(sources, build_directory, parameters))
        site = build_site(root, notebooks, build_directory, parameters.get("profile", "committed"))
        if output_directory.exists():
            output_directory.rename(build_directory / "previous")
        site.rename(output_directory)
    return output_directory / "index.html"


def refresh_notebooks(root: Path, prefixes: Sequence[str]) -> None:
    """Execute each notebooks/*.py whose name starts with one of `prefixes`, and rewrite its .ipynb.

    Empty `prefixes` select every notebook. The front page's first figure is saved for the README.
    """
    sources = sorted(root.glob("notebooks/*.py"))
    if prefixes:
        sources = [path for path in sources if path.stem.startswith(tuple(prefixes))]
    if not sources:
        raise CovlibError(f"No notebook's name starts with {' or '.join(prefixes)}.")
    with tempfile.TemporaryDirectory() as temporary_name:
        for notebook in execute_notebooks(sources, Path(temporary_name), {}):
            shutil.copyfile(notebook, root / "notebooks" / notebook.name)
            if is_front_page(notebook):
                (root / README_FIGURE).write_bytes(extract_first_figure(notebook))


def extract_first_figure(notebook: Path) -> bytes:
    """Return the first PNG image in an executed notebook's outputs."""
    for cell in nbformat.read(notebook, 4).cells:
        for output in cell.get("outputs", []):
            if encoded := output.get("data", {}).get("image/png"):
                return base64.b64decode(encoded)
    raise CovlibError(f"{notebook.name} has no figure.")


def _parse_parameter(name: str, text: str) -> Any:
    """Return the value of the command-line option `-p name text`."""
    if name in _STRING_PARAMETERS:
        return text
    for number_type in int, float:  # YAML would parse 010 as 8, and 1e-3 as a string.
        with suppress(ValueError):
            return number_type(text)
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise CovlibError(
            f"-p {name} {text}: pass a number, a string, or a list such as [a, b]."
        ) from error


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m covlib.lab.reporting.build", description="Build the report."
    )
    parser.add_argument("--profile", choices=PROFILES, help="default: the committed records")
    parser.add_argument(
        "-p",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a notebook parameter",
    )
    parser.add_argument(
        "--refresh", nargs="*", metavar="NOTEBOOK", help="rewrite paired .ipynb files instead"
    )
    return parser


def main(argv: list[str] | None = None, root: Path = Path(__file__).parents[3]) -> None:
    """Build the report of the repository at `root`, or refresh its notebooks, as `argv` says."""
    parser = _create_parser()
    arguments = parser.parse_args(argv)
    try:
        parameters = {name: _parse_parameter(name, text) for name, text in arguments.p}
        if arguments.profile:
            parameters["profile"] = arguments.profile
        if arguments.refresh is None:
            print(build_report(root, parameters))
        elif parameters:
            parser.error(
                "--refresh takes no parameters: the .ipynb files hold the default results."
            )
        else:
            refresh_notebooks(root, arguments.refresh)
    except CovlibError as error:
        sys.exit(f"covlib: {error}")
    except KeyboardInterrupt:
        sys.exit("covlib: interrupted. The previous report and all finished runs are kept.")


if __name__ == "__main__":
    main()
