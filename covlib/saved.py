"""A fitted classifier with the preprocessing of its images or tables, and its serialization.

A model file is a `.npz` archive without pickles. Its member `header` is JSON text, and the other
members are the classifier's fitted attributes. The archive's checksums detect corruption.
"""

import io
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.npyio import NpzFile

from .adapt import ShiftClassifier
from .exceptions import CovlibError
from .io.batches import Batch, ReadOptions, read_batches
from .io.files import write_atomically
from .io.image_features import BackboneInfo
from .io.tables.encoding import ColumnEncoding, TableEncoding
from .paths import make_absolute

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2  # Format 1 has no key "table", and the attributes of the first algorithm.


@dataclass(frozen=True)
class Model:
    """The contents of a model file. It unpacks as `classifier, backbone`.

    Attributes:
        classifier: The fitted classifier, which takes features.
        backbone: The map from images to those features, if the classifier was fitted to images.
        table: The map from a table's columns to those features, if `covlib fit` read tables.
    """

    classifier: ShiftClassifier
    backbone: BackboneInfo | None = None
    table: TableEncoding | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.classifier, self.backbone))

    def predict(self, data: "str | Path | pd.DataFrame", **options: Any) -> "pd.Series":
        """Return each sample's most probable class. See `predict_proba` for the arguments."""
        return self.predict_proba(data, **options).idxmax(axis=1).rename("class")

    def predict_proba(self, data: "str | Path | pd.DataFrame", **options: Any) -> "pd.DataFrame":
        """Predict the probability of each class. A note on skipped files or cells is a warning.

        Args:
            data: A data frame, or the path of anything that `covlib predict` reads.
            **options: That command's options: `weights`, `device`, `id_column`, `missing_value`,
                `encoding`, `delimiter` and `decimal`.

        Returns:
            A column for each class, and a row for each sample. The index holds the cells of
            `id_column`, or else a data frame's own index, the images' paths or the row numbers.

        Raises:
            CovlibError: If `data` is invalid, or does not suit the model.
        """
        import pandas as pd

        if not isinstance(data, str | Path | pd.DataFrame):
            raise CovlibError(
                f"data must be a path or a pandas DataFrame; got {type(data).__name__}. Pass "
                "features to the model's classifier."
            )
        is_frame = isinstance(data, pd.DataFrame)
        read_options = ReadOptions(**options)
        frames = []
        for batch, probabilities in self.predict_batches(
            data if is_frame else Path(data).expanduser(), read_options, warnings.warn
        ):
            identifiers = [
                str(each) if isinstance(each, Path) else each for each in batch.identifiers
            ]
            index = pd.Index(identifiers, name=batch.identifier_name)
            frames.append(pd.DataFrame(probabilities, index, self.classifier.classes_))
        result = pd.concat(frames)
        if isinstance(data, pd.DataFrame) and not read_options.id_column:
            result.index = data.index
        return result

    def predict_batches(
        self, data: "Path | pd.DataFrame", options: ReadOptions, report_note: Callable[[str], None]
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch of `io.batches.read_batches`, with its class probabilities."""
        table = self.table
        if table is None and hasattr(self.classifier, "feature_names_in_"):
            names = self.classifier.feature_names_in_.tolist()
            table = TableEncoding(list(map(ColumnEncoding, names)))
        for batch in read_batches(data, self.backbone, table, options, report_note):
            width, expected_width = batch.features.shape[1], self.classifier.n_features_in_
            if width != expected_width:
                raise CovlibError(
                    f"{data} has width {width}, and the model expects {expected_width}."
                )
            yield batch, _predict_unnamed(self.classifier, batch.features)


def save(model: Model | ShiftClassifier, path: str | Path) -> None:
    """Write a fitted classifier to a file, atomically.

    Args:
        model: A fitted classifier, or a `Model`.
        path: The file to create or replace. Missing directories are created.

    Raises:
        CovlibError: If `model` is not a fitted `ShiftClassifier`, its labels have mixed types, or
            `path` cannot be written.
    """
    if not isinstance(model, Model):
        model = Model(model)
    classifier, backbone = model
    if not isinstance(classifier, ShiftClassifier):
        raise CovlibError(
            f"model must be a ShiftClassifier; got {type(classifier).__name__}. To save a Pipeline "
            "or another estimator, use joblib.dump."
        )
    if not classifier.__sklearn_is_fitted__():
        raise CovlibError("model is not fitted. Call its fit method before saving it.")
    attributes: dict[str, Any] = {
        name: _convert_to_native_array(name, value)
        for name, value in vars(classifier).items()
        if name.endswith("_")
    }
    header = {
        "format": FORMAT_VERSION,
        "backbone": backbone._asdict() if backbone else None,
        "table": _serialize_table(model.table) if model.table else None,
        "parameters": classifier.get_params(),
        "attributes": list(attributes),
    }
    buffer = io.BytesIO()
    np.savez(buffer, header=json.dumps(header), **attributes)
    write_atomically(make_absolute(path), buffer.getvalue())


def load(path: str | Path) -> Model:
    """Read a model that `save` or `covlib fit` wrote.

    Args:
        path: The model file.

    Returns:
        The model. Its `predict` takes images and tables, and its `classifier` takes features.

    Raises:
        CovlibError: If the file is unreadable, corrupt, or of a later format version.
    """
    try:
        content = make_absolute(path).read_bytes()
    except OSError as error:
        raise CovlibError(f"Cannot read the model {path}: {error.strerror}.") from error
    try:
        archive = NpzFile(io.BytesIO(content), allow_pickle=False)
        if archive.zip and (corrupt_member := archive.zip.testzip()):
            raise ValueError(f"{corrupt_member} fails its checksum")
        header = _read_header(archive)
        if header["format"] in (1, FORMAT_VERSION):
            return _restore_model(header, archive)
    except MemoryError:
        raise
    except Exception as error:  # NumPy, zipfile and json each raise their own types.
        raise CovlibError(f"{path} is corrupt, or is not a covlib model: {error}") from error
    raise CovlibError(
        f"{path} is a model of format {header['format']}, and this covlib reads formats "
        f"up to {FORMAT_VERSION}. Upgrade covlib."
    )


def is_model_file(path: Path) -> bool:
    """Return whether `path` is an archive with a model's header, of any format version."""
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            return "format" in _read_header(archive)
    except Exception:  # NumPy, zipfile and json each raise their own types.
        return False


def _convert_to_native_array(name: str, value: Any) -> np.ndarray:
    """Convert the attribute `name` to an array that NumPy can store without pickling."""
    array = np.asarray(value)
    if array.dtype != object:
        return array
    native_array = np.array(array.tolist())  # pandas stores strings with the object dtype.
    if native_array.dtype == object or native_array.tolist() != array.tolist():
        raise CovlibError(f"Cannot save {name}: its values must be all numbers or all strings.")
    return native_array


def _read_header(archive: NpzFile) -> dict[str, Any]:
    return json.loads(archive["header"].item())


def _restore_model(header: dict[str, Any], archive: NpzFile) -> Model:
    """Build the model from its stored attributes, and check that it can predict."""
    classifier = ShiftClassifier(**header["parameters"])
    for name in header["attributes"]:
        array = archive[name]
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise ValueError(f"{name} contains NaN")
        setattr(classifier, name, array if array.ndim else array.item())
    # A prediction fails on missing attributes and on inconsistent shapes.
    _predict_unnamed(classifier, np.zeros((1, classifier.n_features_in_)))
    backbone = BackboneInfo(**header["backbone"]) if header["backbone"] else None
    table = _restore_table(header["table"]) if header.get("table") else None
    if table and len(table.feature_names) != classifier.n_features_in_:
        raise ValueError("its table does not match its classifier")
    return Model(classifier, backbone, table)


def _serialize_table(table: TableEncoding) -> dict[str, Any]:
    return table._asdict() | {"columns": [column._asdict() for column in table.columns]}


def _restore_table(fields: dict[str, Any]) -> TableEncoding:
    columns = [ColumnEncoding(**column) for column in fields["columns"]]
    return TableEncoding(columns, fields["missing_values"])


def _predict_unnamed(classifier: ShiftClassifier, features: np.ndarray) -> np.ndarray:
    """Call `predict_proba`, without scikit-learn's warning that an array has no column names."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return classifier.predict_proba(features)
