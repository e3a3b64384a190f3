"""Reading of new data for a fitted model, in batches of features."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..exceptions import CovlibError
from . import arrays
from .domains import InputKind, detect_input_kind
from .image_features import BackboneInfo, extract_image_features
from .images.listing import has_image_extension
from .tables.encoding import TableEncoding, format_fill_counts
from .tables.options import CsvOptions

if TYPE_CHECKING:
    import pandas as pd

IDENTIFIER_NAMES = "row", "file", "id"


class Batch(NamedTuple):
    """Consecutive samples."""

    identifier_name: str  # One of IDENTIFIER_NAMES.
    identifiers: Sequence[Any]  # Row indices, file paths, or the cells of `id_column`.
    features: np.ndarray


class ReadOptions(NamedTuple):
    """The options of `covlib predict`, under the names of their flags."""

    weights: str | Path | None = None
    device: str = "cpu"
    id_column: str | None = None
    missing_value: str | float | Sequence[str | float] = ()
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None


def read_batches(
    data: "Path | pd.DataFrame",
    backbone: BackboneInfo | None,
    table: TableEncoding | None,
    options: ReadOptions,
    report_note: Callable[[str], None],
) -> Iterator[Batch]:
    """Yield the features of `data`. For a file of rows, memory does not depend on its size.

    Args:
        data: An image directory, an image, a feature file, a table or a data frame.
        backbone: The model's backbone, which images need.
        table: The model's encoding, which a table needs.
        options: The options for that kind of input.
        report_note: Called with each note on skipped files or filled cells.

    Raises:
        CovlibError: If `data` is invalid, or does not suit the model or the options.
    """
    kind, name = InputKind.TABLES, "the data frame"
    if isinstance(data, Path):
        kind, name = detect_input_kind(data), str(data)
        if has_image_extension(name):  # Unlike `fit`, `predict` accepts a single image.
            kind = InputKind.IMAGES
    if options.weights and kind is not InputKind.IMAGES:
        raise CovlibError(f"`weights` applies only to images, and {name} is {kind.value}.")
    if options.id_column and kind is not InputKind.TABLES:
        raise CovlibError(f"`id_column` applies only to tables, and {name} is {kind.value}.")
    match kind:
        case InputKind.ARRAYS if table and table.columns[0].fill:  # It is from `covlib fit`.
            raise CovlibError(
                f"The model was fitted to a table, and {name} has no column names to match."
            )
        case InputKind.ARRAYS:
            yield from _read_array_batches(data)
        case InputKind.TABLES if table:
            yield from _read_table_batches(data, table, options, report_note)
        case InputKind.TABLES:
            raise CovlibError(
                f"The model was not fitted to a table, so it has no column names to find in {name}."
            )
        case InputKind.IMAGES if backbone:
            yield _read_image_batch(data, backbone, options, report_note)
        case InputKind.IMAGES:
            raise CovlibError(
                f"The model was fitted to features, so it has no backbone for the images in {name}."
            )


def _read_array_batches(path: Path) -> Iterator[Batch]:
    start = 0
    for chunk in arrays.read_feature_chunks(path):
        yield Batch("row", range(start, start + len(chunk)), chunk)
        start += len(chunk)


def _read_table_batches(
    data: "Path | pd.DataFrame",
    table: TableEncoding,
    options: ReadOptions,
    report_note: Callable[[str], None],
) -> Iterator[Batch]:
    from .tables.reader import TableRequest, get_table_name, read_table_chunks

    feature_names = [column.name for column in table.columns]
    if options.id_column in feature_names:
        raise CovlibError(f"`id_column` must not be a feature; got {options.id_column!r}.")
    id_names = [options.id_column] if options.id_column else []
    names = {*feature_names, *id_names}
    request = TableRequest(
        names=names,
        required_names=names,
        text_names=id_names,
        missing_values=[*table.missing_values, *map(str, np.atleast_1d(options.missing_value))],
        csv_options=CsvOptions(options.encoding, options.delimiter, options.decimal),
    )
    fill_counts = Counter[str]()
    for chunk in read_table_chunks(data, request):
        features = table.encode(chunk, get_table_name(data), fill_counts)
        if options.id_column:
            yield Batch("id", chunk[options.id_column].tolist(), features)
        else:
            yield Batch("row", chunk.index.tolist(), features)
    if fill_counts:
        report_note(format_fill_counts(fill_counts))


def _read_image_batch(
    path: Path, backbone: BackboneInfo, options: ReadOptions, report_note: Callable[[str], None]
) -> Batch:
    images = extract_image_features(
        path, labeled=False, backbone=backbone, weights=options.weights, device=options.device
    )
    for note in images.notes:
        report_note(note)
    root = path if path.is_dir() else path.parent
    return Batch("file", [each.relative_to(root) for each in images.paths], images.features)
