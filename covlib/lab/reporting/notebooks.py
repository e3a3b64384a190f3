"""Execution of the chapters' jupytext sources with papermill, in parallel if none trains a study."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import joblib
import jupytext
import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

from ...exceptions import CovlibError

_MAX_KERNEL_COUNT = 4  # Each kernel holds torch, and some hold a data set.
# The chapters that train live, slowest first. They start first, so that no worker ends up alone.
_SLOWEST_CHAPTERS = "04", "07", "10", "06", "05"
_MAX_SOCKET_DIRECTORY_BYTES = 60  # A Unix socket's whole path is limited to about 100 bytes.


def is_front_page(notebook: Path) -> bool:
    return notebook.stem.startswith("00")


def execute_notebooks(
    sources: Sequence[Path], output_directory: Path, parameters: dict[str, Any]
) -> Iterator[Path]:
    """Execute jupytext sources, each in its own kernel.

    With the committed profile, notebooks only read the studies' records, so they run in parallel,
    on at most ``parameters["jobs"]`` cores. Other profiles train on every core and time their
    steps, so the notebooks run one at a time, and the front page, which summarizes them, last.

    Args:
        sources: The paths of ``.py`` notebooks.
        output_directory: Receives the executed ``.ipynb`` files.
        parameters: papermill parameters. Each notebook receives those that it declares.

    Yields:
        The path of each executed notebook, as it finishes.

    Raises:
        CovlibError: If no notebook declares one of `parameters`, or a notebook fails.
    """
    parameters_by_source = _distribute_parameters(sources, parameters)
    if parameters.get("profile", "committed") == "committed":
        kernel_count = min(len(sources), joblib.cpu_count(), _MAX_KERNEL_COUNT)
        if isinstance(jobs := parameters.get("jobs"), int) and jobs > 0:
            kernel_count = min(kernel_count, jobs)
        sources = sorted(sources, key=_get_duration_rank)
    else:
        kernel_count = 1
        sources = sorted(sources, key=is_front_page)

    is_short = len(tempfile.gettempdirb()) <= _MAX_SOCKET_DIRECTORY_BYTES
    socket_parent = None if is_short or os.name != "posix" else "/tmp"
    with tempfile.TemporaryDirectory(dir=socket_parent) as socket_directory:
        # On an error or an interrupt, joblib kills the other workers and their kernels.
        parallel = joblib.Parallel(kernel_count, batch_size=1, return_as="generator_unordered")
        yield from parallel(
            joblib.delayed(_execute_notebook)(
                source,
                output_directory,
                parameters_by_source[source],
                f"{socket_directory}/{index}",
            )
            for index, source in enumerate(sources)
        )


def _get_duration_rank(source: Path) -> int:
    chapter = source.stem[:2]
    if chapter in _SLOWEST_CHAPTERS:
        return _SLOWEST_CHAPTERS.index(chapter)
    return len(_SLOWEST_CHAPTERS)


def _distribute_parameters(
    sources: Sequence[Path], parameters: dict[str, Any]
) -> dict[Path, dict[str, Any]]:
    """Return the `parameters` that each source declares. Raise CovlibError if one is left over."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    declared = {path: set(papermill.inspect_notebook(jupytext.read(path))) for path in sources}
    if unknown := parameters.keys() - set().union(*declared.values()):
        usage = "; ".join(
            f"{path.stem} takes {', '.join(sorted(names))}"
            for path, names in declared.items()
            if names
        )
        raise CovlibError(f"No parameters cell has {', '.join(sorted(unknown))}. {usage}")
    return {
        path: {name: value for name, value in parameters.items() if name in names}
        for path, names in declared.items()
    }


def _execute_notebook(
    source: Path, output_directory: Path, parameters: dict[str, Any], socket_prefix: str
) -> Path:
    """Execute one jupytext source, and return the path of the resulting .ipynb file."""
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # Overrides a user-level kernel named python3.
    logging.getLogger("papermill").setLevel(logging.ERROR)
    config = Config()
    if os.name == "posix":  # Unix sockets avoid the kernel's warning about unencrypted TCP.
        config = Config(KernelManager={"transport": "ipc", "ip": socket_prefix})
    print(f"Executing notebooks/{source.name}", file=sys.stderr, flush=True)
    try:
        # papermill would treat a path as a format string, so it receives the parsed notebook.
        notebook = papermill.execute_notebook(
            jupytext.read(source),
            None,
            parameters,
            progress_bar=False,
            stderr_file=sys.stderr,
            config=config,
        )
    except papermill.PapermillExecutionError as error:
        raise CovlibError(
            f"notebooks/{source.name} failed in code cell {error.exec_count}:\n\n"
            f"{error.source}\n\n{error.ename}: {error.evalue}"
        ) from error
    except DeadKernelError as error:
        raise CovlibError(
            f"The kernel died in notebooks/{source.name}. It may have run out of memory."
        ) from error
    _remove_volatile_content(notebook)
    output_path = output_directory / f"{source.stem}.ipynb"
    nbformat.write(notebook, output_path)
    return output_path


def _remove_volatile_content(notebook: NotebookNode) -> None:
    """Remove timestamps, paths and progress bars, so that equal results give equal files."""
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec", "language_info")}
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_progress_bar(output)]


def _is_progress_bar(output: NotebookNode) -> bool:
    return output.get("name") == "stderr" and ("\r" in output.text or not output.text.strip())
