"""Reading of a source and a target from tables, for `fit`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...exceptions import CovlibError
from ..domains import validate_disjoint
from ..feature_rows import FeatureFile, pool_domains
from ..formatting import format_class_values, format_names
from ..samples import FeatureRow
from .cells import MISSING_LABELS
from .encoding import ColumnEncoding, TableEncoding, format_fill_counts
from .header import format_header
from .options import ColumnOptions, CsvOptions
from .reader import TableRequest, read_table_chunks
from .selection import select_column

_MAX_NAMES_SHOWN = 20
_INTEGER_PATTERN = re.compile(
    r"(0|-?[1-9]\d{0,17})([.,]0)?"
)  # pandas writes 1.0 beside an empty cell.


class TableDomains(NamedTuple):
    """The result of `read_table_domains`."""

    domains: dict[str, list[FeatureRow]]
    encoding: TableEncoding  # For new rows from the target's domain.
    notes: list[str]  # Which columns were used, encoded or ignored, and which rows were left out.


class _Table(NamedTuple):
    path: Path
    cells: pd.DataFrame


def read_table_domains(
    source_paths: Sequence[Path],
    target_paths: Sequence[Path],
    options: ColumnOptions,
    csv_options: CsvOptions,
) -> TableDomains:
    """Read the tables, select their columns by name, and encode them as features.

    Args:
        source_paths: Labeled tables. With `options.domain_column`, they hold target rows too.
        target_paths: Tables with or without labels. There may be none.
        options: The roles of the columns.
        csv_options: The format of the text files.

    Returns:
        The rows of the domain "source", and of "target" if there is one.

    Raises:
        CovlibError: If a table is unreadable or ambiguous, or no column is usable.
    """
    validate_disjoint({"source": source_paths, "target": target_paths})
    sources, targets = _read_tables(source_paths, target_paths, options, csv_options)
    label_column = _validate_label_column(options, sources[0])
    notes = []
    if options.domain_column:
        sources, domain_targets, note = _split_domains(sources, label_column, options)
        targets += domain_targets
        notes.append(note)
    elif options.target_domain:
        raise CovlibError("`target_domain` needs `domain_column`.")
    _convert_labels([*sources, *targets], label_column, options.missing_value)
    sources = _drop_unlabeled_rows(sources, label_column, notes)

    columns, ignored_names = _select_columns(sources, targets, options)
    notes += _format_columns(columns, ignored_names)
    if not columns:
        raise CovlibError("\n  ".join(["No column can be used as a feature.", *notes]))

    files, fill_counts = {}, Counter[str]()
    for name, tables in {"source": sources, "target": targets}.items():
        if not tables:
            continue
        # Each domain has its own fill values, since the source's would hide part of the shift.
        filled_columns = [_add_fill(column, tables) for column in columns]
        encoding = TableEncoding(filled_columns, list(options.missing_value))
        files[name] = [
            FeatureFile(
                path,
                encoding.encode(cells, str(path), fill_counts),
                cells[label_column].tolist() if label_column in cells else None,
                path,
            )
            for path, cells in tables
        ]
    if fill_counts:
        notes.append(format_fill_counts(fill_counts))
    return TableDomains(pool_domains(files), encoding, notes)


def _read_tables(
    source_paths: Sequence[Path],
    target_paths: Sequence[Path],
    options: ColumnOptions,
    csv_options: CsvOptions,
) -> tuple[list[_Table], list[_Table]]:
    """Read every column of every file, with the names spelled as in the options or the first file."""
    role_names = [name for name in (options.label_column, options.domain_column) if name]
    names = [*role_names, *options.ignore_column, *options.text_column]
    tables: list[_Table] = []
    for index, path in enumerate([*source_paths, *target_paths]):
        required_names = role_names if index < len(source_paths) else []
        request = TableRequest(
            names=list(tables[0].cells) if tables else names,
            required_names=required_names if tables else names,
            text_names=role_names,
            missing_values=options.missing_value,
            csv_options=csv_options,
            keep_other_columns=True,
        )
        tables.append(_Table(path, pd.concat(read_table_chunks(path, request))))
    return tables[: len(source_paths)], tables[len(source_paths) :]


def _validate_label_column(options: ColumnOptions, source: _Table) -> str:
    if not options.label_column:
        raise CovlibError(
            f"Pass the column of {source.path} that holds the classes as `label_column`. "
            + format_header(list(source.cells))
        )
    if options.label_column == options.domain_column:
        raise CovlibError(f"`label_column` and `domain_column` are both {options.label_column!r}.")
    return options.label_column


def _split_domains(
    tables: Sequence[_Table], label_column: str, options: ColumnOptions
) -> tuple[list[_Table], list[_Table], str]:
    """Return the source's rows, the target's rows, and a note on the domains of each."""
    column = options.domain_column
    domain_names, labeled_names = set(), set()
    for path, cells in tables:
        if (is_empty := cells[column] == "").any():
            raise CovlibError(f"Row {is_empty.idxmax()} of {path} has no value for {column!r}.")
        is_labeled = ~cells[label_column].isin([*MISSING_LABELS, *options.missing_value])
        domain_names.update(cells[column].unique())
        labeled_names.update(cells[column][is_labeled].unique())
    target_names = (
        set(options.target_domain)
        or {name for name in domain_names if name.lower() == "target"}
        or domain_names - labeled_names
    )
    if not target_names or not target_names < domain_names:
        given = f"; got {format_names(target_names)}" if options.target_domain else ""
        raise CovlibError(
            f"The column {column!r} has the domains {format_names(domain_names, _MAX_NAMES_SHOWN)}. "
            f"Pass some of them, but not all, as `target_domain`{given}."
        )
    sources, targets = [], []
    for path, cells in tables:
        is_target = cells[column].isin(target_names)
        if is_target.any():
            targets.append(_Table(path, cells[is_target]))
        if not is_target.all():
            sources.append(_Table(path, cells[~is_target]))
    note = (
        f"Domains in {column}: the source is {format_names(domain_names - target_names)}, and the "
        f"target is {format_names(target_names)}."
    )
    return sources, targets, note


def _convert_labels(tables: Sequence[_Table], column: str, missing_values: Sequence[str]) -> None:
    """Replace missing labels by None, and the others by integers if all of them spell one."""
    frames = [table.cells for table in tables if column in table.cells]
    texts = set(chain.from_iterable(frame[column].unique() for frame in frames))
    texts -= {*MISSING_LABELS, *missing_values}
    matches = {text: match for text in texts if (match := _INTEGER_PATTERN.fullmatch(text))}
    labels: dict[str, Any] = {text: text for text in texts}
    if len(matches) == len(texts):
        labels = {text: int(match[1]) for text, match in matches.items()}
    for frame in frames:
        converted = [labels.get(text) for text in frame[column].tolist()]
        frame[column] = pd.Series(converted, frame.index, object)


def _drop_unlabeled_rows(sources: Sequence[_Table], column: str, notes: list[str]) -> list[_Table]:
    """Return the labeled rows, and append a note on the others. Reject a column of unique values."""
    labeled_sources = []
    for path, cells in sources:
        is_labeled = cells[column].notna()
        if not is_labeled.any():
            raise CovlibError(f"{path} has no labels in the column {column!r}.")
        if not is_labeled.all():
            notes.append(
                f"Left out source rows without a label: {(~is_labeled).sum():,} in {path}, "
                f"from row {is_labeled.idxmin()}."
            )
        labeled_sources.append(_Table(path, cells[is_labeled]))
    labels = pd.concat(table.cells[column] for table in labeled_sources)
    if labels.nunique() > max(20, len(labels) / 2):
        raise CovlibError(
            f"`label_column` must hold classes, but {column!r} has {labels.nunique():,} distinct "
            f"values in {len(labels):,} rows."
        )
    return labeled_sources


def _select_columns(
    sources: Sequence[_Table], targets: Sequence[_Table], options: ColumnOptions
) -> tuple[list[ColumnEncoding], dict[str, list[str]]]:
    """Return the encodings of the used columns, and the ignored columns' names by reason."""
    tables = [*sources, *targets]
    columns, ignored_names = [], defaultdict(list)
    for name in dict.fromkeys(chain.from_iterable(table.cells for table in tables)):
        if name in (options.label_column, options.domain_column):
            continue
        selection: ColumnEncoding | str
        if name in options.ignore_column:
            selection = "as requested"
        elif lacking_paths := [table.path for table in tables if name not in table.cells]:
            selection = f"not in {lacking_paths[0]}"
        else:
            target_columns = [table.cells[name] for table in targets] or [pd.Series(dtype=float)]
            selection = select_column(
                name,
                [table.cells[name] for table in sources],
                pd.concat(target_columns),
                is_text=name in options.text_column,
            )
        if isinstance(selection, str):
            ignored_names[selection].append(name)
        else:
            columns.append(selection)
    return columns, ignored_names


def _add_fill(column: ColumnEncoding, tables: Sequence[_Table]) -> ColumnEncoding:
    """Set `fill` to the median of a numeric column, or to the frequencies of the categories."""
    features = np.concatenate(
        [column.encode(cells[column.name], str(path)) for path, cells in tables]
    )
    known = features[~np.isnan(features[:, 0])]
    fill = np.median(known, axis=0) if column.categories is None else known.mean(axis=0)
    return column._replace(fill=fill.tolist())


def _format_columns(
    columns: Sequence[ColumnEncoding], ignored_names: Mapping[str, Sequence[str]]
) -> list[str]:
    notes = []
    if names := [column.name for column in columns if column.categories is None]:
        notes.append(f"Numeric columns ({len(names):,}): {format_names(names, _MAX_NAMES_SHOWN)}")
    category_counts = {
        column.name: f"{len(column.categories)} categories"
        for column in columns
        if column.categories
    }
    if category_counts:
        notes.append(f"One-hot encoded columns:\n{format_class_values(category_counts)}")
    for reason, reason_names in ignored_names.items():
        notes.append(f"Ignored ({reason}): {format_names(reason_names, _MAX_NAMES_SHOWN)}")
    return notes
