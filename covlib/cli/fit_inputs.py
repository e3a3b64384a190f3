"""Reading of the inputs of `covlib fit`, of any kind, into features."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..adapt.screening import find_informative_columns
from ..exceptions import CovlibError
from ..io import domains
from ..io.domains import InputKind
from ..io.image_features import BackboneInfo, make_backbone_info
from ..io.samples import Domain
from ..io.tables.encoding import TableEncoding
from ..io.tables.options import ColumnOptions, CsvOptions


class FitInputs(NamedTuple):
    """The domain "source", and "target" if there is one."""

    source_name: str
    samples: Mapping[str, Domain]
    features: Mapping[str, np.ndarray]
    labels: np.ndarray  # The source's.
    backbone: BackboneInfo | None
    table: TableEncoding | None

    @property
    def feature_names(self) -> list[str]:
        if self.table:
            return self.table.feature_names
        return [f"column {index}" for index in range(self.features["source"].shape[1])]

    def add_names(self, features: np.ndarray | None) -> Any:
        """Return a table's features as a data frame, and any others unchanged."""
        if self.table is None or features is None:
            return features
        import pandas as pd

        return pd.DataFrame(features, columns=self.feature_names, copy=False)


def read_fit_inputs(
    source: Sequence[Path],
    target: Sequence[Path],
    labels: Sequence[Path],
    backbone: str | None,
    weights: Path | None,
    device: str,
    **table_options: Any,
) -> FitInputs:
    """Read the inputs that the flags of the same names give, and print what was found."""
    kind = domains.detect_input_kind(*source, *target)
    if kind is InputKind.IMAGES:
        from ..io.inference import check_device

        check_device(device)  # Before the slow steps, and even if all features are cached.
    samples: Mapping[str, Domain]
    table, notes = None, list[str]()
    if kind is InputKind.TABLES:
        from ..io.tables.domains import read_table_domains

        if labels:
            raise CovlibError("`labels` applies only to feature files. Pass `label_column`.")
        csv_options = CsvOptions(*(table_options.pop(name) for name in CsvOptions._fields))
        column_options = ColumnOptions(**table_options)
        samples, table, notes = read_table_domains(source, target, column_options, csv_options)
    else:
        if name := next(filter(table_options.get, table_options), None):
            raise CovlibError(f"`{name}` applies only to tables, and {source[0]} is {kind.value}.")
        paths = {"source": source, "target": target} if target else {"source": source}
        samples = domains.read_domains(paths, labels)
    print(domains.format_summary(samples), *notes, sep="\n", flush=True)

    loaded_backbone = domains.load_backbone([*source, *target], weights, backbone)
    features = domains.extract_all_features(samples, loaded_backbone, device)
    backbone_info = None
    if loaded_backbone:
        images = samples["target" if target else "source"]
        backbone_info = make_backbone_info(loaded_backbone, weights, images)
    elif kind is InputKind.ARRAYS and target:
        _clear_uninformative_columns(samples["source"], features)
    source_labels = np.array([sample.label for sample in samples["source"]])
    source_name = " + ".join(map(str, source))
    return FitInputs(source_name, samples, features, source_labels, backbone_info, table)


def _clear_uninformative_columns(rows: Sequence[Any], features: Mapping[str, np.ndarray]) -> None:
    """Make a timestamp constant in the source, so that the classifier ignores it.

    The classifier finds one by the order of the rows, which sorting them by digest has changed.
    """
    source = features["source"]
    file_order = np.argsort([row.row_index for row in rows], kind="stable")
    source[:, ~find_informative_columns(source[file_order], features["target"])] = 0
