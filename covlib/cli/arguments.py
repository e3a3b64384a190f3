"""The argument parser of the `covlib` command.

Each command's arguments become keyword arguments of its function. A flag has the same name as the
library's parameter, so that `main` can name the flag in the library's error messages.
"""

import io
import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import __version__
from ..lab.options import WITHOUT_CHOICES

CLASSIFIER_COMMANDS = "fit", "predict"
# The options that select a user's own data and backbone, with their help texts.
USER_DATA_OPTIONS = {
    "source": "labeled images, one subdirectory per class; or a .npz file of features and labels",
    "target": "the images or features to adapt to, with the source's classes or without labels",
    "backbone": "a timm model, with an optional @revision; default: timm/resnet18.a1_in1k",
    "weights": "a file of the backbone's weights; default: the published ones, from Hugging Face",
}
_DEVICE_HELP = "cpu (the default), cuda or cuda:N"


def build_parser() -> ArgumentParser:
    """Return the parser for all commands. It stores the command's name as `command`."""
    parser = ArgumentParser(
        prog="covlib",
        description="Classify data under distribution shift, or run covlib's studies.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_arguments, summary in (
        ("fit", _add_fit_arguments, "fit a classifier to a source, and adapt it to a target"),
        ("predict", _add_predict_arguments, "classify new rows, images or features"),
        ("run", _add_run_arguments, "train the missing runs of studies"),
        ("gpu", _add_gpu_arguments, "test and time the losses on a GPU, then train ResNet-18"),
        ("status", _add_record_arguments, "count each study's finished and missing runs"),
        ("merge", _add_merge_arguments, "add run records from another machine"),
    ):
        add_arguments(commands.add_parser(name, help=summary))
    return parser


def _parse_path(argument: str) -> Path:
    """Expand a leading ~, which a shell leaves in an argument such as --out=~/model."""
    return Path(os.path.expanduser(argument))


def _parse_prior(argument: str) -> list[tuple[str, float]]:
    """Parse `CLASS=SHARE`, or several that are joined by commas. A share may end in %."""
    pair = r"(.+?)=(\d+\.?\d*|\.\d+)(%?)(?:,|\Z)"
    matches = list(re.finditer(pair, argument))
    if not matches or matches[-1].end() < len(argument):
        raise ArgumentTypeError(f"expected CLASS=SHARE, as in cat=0.7; got {argument!r}")
    return [(match[1].strip(), float(match[2]) / (100 if match[3] else 1)) for match in matches]


def _parse_delimiter(argument: str) -> str:
    delimiter = "\t" if argument in ("tab", r"\t") else argument
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ArgumentTypeError(f"expected one character or the word tab; got {argument!r}")
    return delimiter


def _parse_encoding(argument: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), argument)
    except LookupError as error:
        raise ArgumentTypeError(f"{argument!r} is not a text encoding") from error
    return argument


def _add_fit_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    value_list: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    path_list: dict[str, Any] = value_list | {"type": _parse_path, "metavar": "PATH"}
    add(
        "--source",
        required=True,
        help="labeled data: a CSV, TSV or Parquet table; a directory with one subdirectory of "
        "images per class; or a .npz file of features and labels. Several are pooled",
        **path_list,
    )
    add("--target", help="data of the same kind to adapt to. Several are pooled", **path_list)
    add("--out", type=_parse_path, required=True, metavar="MODEL", help="the file to write")
    add(
        "--target-prior",
        type=_parse_prior,
        metavar="CLASS=SHARE",
        help="the target's class prior, if it is known; a class that is not named is absent",
        **value_list,
    )
    add(
        "--plot",
        type=_parse_path,
        metavar="FILE",
        help="draw the source and the target before and after adaptation, as .png, .svg or .pdf",
    )

    add = parser.add_argument_group("tables").add_argument
    add("--label-column", metavar="NAME", help="the column of the classes")
    add(
        "--domain-column", metavar="NAME", help="the column that tells target rows from source rows"
    )
    add(
        "--target-domain",
        metavar="VALUE",
        help="the target's values in that column; default: `target`, or those without labels",
        **value_list,
    )
    add("--ignore-column", metavar="NAME", help="columns that are not features", **value_list)
    add("--text-column", metavar="NAME", help="columns to one-hot encode", **value_list)
    _add_cell_arguments(add)

    add = parser.add_argument_group("images and features").add_argument
    add("--labels", help="a .npy file of labels for each .npy source", **path_list)
    add("--backbone", help=USER_DATA_OPTIONS["backbone"])
    add("--weights", type=_parse_path, help=USER_DATA_OPTIONS["weights"])
    add("--device", default="cpu", help=f"for the backbone: {_DEVICE_HELP}")


def _add_predict_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model_path", type=_parse_path, metavar="MODEL", help="a file that `covlib fit` wrote")
    add(
        "input_path",
        type=_parse_path,
        metavar="NEW",
        help="a table, a directory of images, one image, or a .npy or .npz file of features",
    )
    add("--out", type=_parse_path, help="a CSV file; default: standard output")

    add = parser.add_argument_group("tables").add_argument
    add("--id-column", metavar="NAME", help="a column to write instead of the row number")
    _add_cell_arguments(add)

    add = parser.add_argument_group("images").add_argument
    add("--weights", type=_parse_path, help="the current path of the backbone's weights")
    add("--device", default="cpu", help=f"for the backbone: {_DEVICE_HELP}")


def _add_cell_arguments(add: Callable[..., object]) -> None:
    """Add the options for parsing a table's cells, which `fit` and `predict` share."""
    add(
        "--missing-value",
        action="append",
        default=[],
        metavar="TEXT",
        help="a cell that counts as empty, such as -9999; may be repeated",
    )
    add("--encoding", type=_parse_encoding, help="such as cp1252 or utf-16; default: UTF-8")
    add("--delimiter", type=_parse_delimiter, help="one character, or tab; default: the header's")
    add("--decimal", choices=[".", ","], metavar="MARK", help=". or , for an ambiguous file")


def _add_run_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("study_names", nargs="+", metavar="STUDY", help="names that `covlib status` lists")
    _add_record_arguments(parser)
    add("--device", default="cpu", help=_DEVICE_HELP)
    _add_execution_arguments(parser)
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add("--arms", action="append", help="only these methods and the baseline, as in ridge_ot,mmd")
    add("--seeds", action="append", help="only these seeds, as in 0,1,2; tuning still runs")
    for name, help_text in USER_DATA_OPTIONS.items():
        # "append" keeps a repeated option, so that the command can reject it.
        add(f"--{name}", action="append", help=f"for office31: {help_text}")


def _add_gpu_arguments(parser: ArgumentParser) -> None:
    _add_record_arguments(parser)
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N, or cpu")
    _add_execution_arguments(parser)


def _add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("input_paths", nargs="+", type=Path, metavar="STUDY.jsonl")
    _add_record_arguments(parser)


def _add_record_arguments(parser: ArgumentParser) -> None:
    """Add the options that locate the run records."""
    add = parser.add_argument
    add("--profile", default="full", help="smoke, quick or full (the default)")
    add("--runs-dir", type=Path, help="default: reports/runs, or its subdirectory smoke or quick")


def _add_execution_arguments(parser: ArgumentParser) -> None:
    """Add the options that the two training commands share."""
    add = parser.add_argument
    add("--data-dir", type=Path, help="default: $COVLIB_DATA, else ~/.cache/covlib")
    add("--jobs", type=int, help="concurrent runs; default: one per core, or 1 to 3 on a GPU")
    add("--max-minutes", type=float, help="stop cleanly within this time")
    add(
        "--without",
        action="append",
        help=f"on a GPU, disable some of: {', '.join(WITHOUT_CHOICES)}",
    )
