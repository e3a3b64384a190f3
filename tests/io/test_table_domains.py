"""The selection and encoding of a table's columns, and the split into domains."""

import numpy as np
import pandas as pd
import pytest
from shifted_tables import make_table

from covlib import CovlibError
from covlib.io.tables.domains import read_table_domains
from covlib.io.tables.options import ColumnOptions, CsvOptions

SOURCE, TARGET = make_table(0), make_table(1, is_shifted=True)
FEATURE_NAMES = ["height", "mass", "tilt", "soil=clay", "soil=loam, wet", "soil=sand"]


@pytest.fixture
def read_frames(tmp_path):
    def read_frames(sources, targets=(), **options):
        paths = [tmp_path / f"{index}.csv" for index in range(len(sources) + len(targets))]
        for path, table in zip(paths, [*sources, *targets], strict=True):
            table.to_csv(path, index=False)
        options = ColumnOptions(**{"label_column": "species"} | options)
        return read_table_domains(
            paths[: len(sources)], paths[len(sources) :], options, CsvOptions()
        )

    return read_frames


def stack_rows(rows):
    return np.stack([row.values for row in sorted(rows, key=lambda row: row.row_index)])


def test_features_equal_pandas_dummies_with_each_domains_median(read_frames):
    domains, encoding, _ = read_frames([SOURCE], [TARGET.iloc[:, ::-1]])
    assert encoding.feature_names == FEATURE_NAMES
    for name, table in ("source", SOURCE), ("target", TARGET):
        expected = pd.get_dummies(table[["height", "mass", "tilt", "soil"]], dtype=float)
        np.testing.assert_allclose(stack_rows(domains[name]), expected.fillna(expected.median()))
    assert encoding.columns[2].fill == pytest.approx([TARGET["tilt"].median()])


def test_unknown_category_gets_the_frequencies_and_letter_case_is_ignored(read_frames):
    target = TARGET[:5].assign(soil=["CLAY", "clay", "clay", "sand", "peat"])
    domains, _, notes = read_frames([SOURCE], [target])
    assert stack_rows(domains["target"])[[0, 4], 3:].tolist() == [[1, 0, 0], [0.75, 0, 0.25]]
    assert "soil (1)" in notes[-1]


ORDER = np.random.default_rng(0).permutation(150)
TIMES = np.cumsum(np.random.default_rng(0).exponential(size=150))


@pytest.mark.parametrize(
    ("name", "source_values", "target_values", "reason"),
    [
        ("", ORDER, ORDER, "named like an ID or index"),
        ("customerId", ORDER % 7, ORDER % 7, "named like an ID or index"),
        ("serial", ORDER, ORDER + 150, "values like an ID or a time"),
        ("elapsed", TIMES, TIMES + 1000, "values like an ID or a time"),
        ("time_s", TIMES, TIMES, "values like an ID or a time"),
        ("day", "31.12.2024", "31.12.2024", "a date or time"),
        ("lot", 3, 4, "constant in the source"),
        ("note", [f"n{index}" for index in ORDER], "n1", "text with too many distinct values"),
        ("site", np.where(ORDER % 2, "a", "b"), "c", "other categories in the target"),
        ("depth", TIMES[ORDER], None, "empty in the target"),
        ("depth", None, 1, "empty in the source"),
    ],
)
def test_column_is_ignored_with_its_reason(name, source_values, target_values, reason, read_frames):
    source, target = SOURCE.assign(**{name: source_values}), TARGET.assign(**{name: target_values})
    _, encoding, notes = read_frames([source], [target])
    assert encoding.feature_names == FEATURE_NAMES
    (note,) = [note for note in notes if note.startswith(f"Ignored ({reason})")]
    assert (name or "Unnamed") in note


@pytest.mark.parametrize("name", ["time", "humid", "uv index"])
def test_measurement_is_not_ignored_for_its_name(name, read_frames):
    _, encoding, _ = read_frames([SOURCE.assign(**{name: TIMES[ORDER]})])
    assert name in encoding.feature_names


def test_repeated_sources_are_pooled_by_name_and_a_restarting_index_is_ignored(read_frames):
    first, second = (table.assign(serial=range(150)) for table in (SOURCE, make_table(2)))
    second = second.iloc[:, ::-1].rename(columns=str.upper).drop(columns="TILT")
    domains, encoding, notes = read_frames([first, second])
    assert len(domains["source"]) == 300
    assert encoding.feature_names == [name for name in FEATURE_NAMES if name != "tilt"]
    assert any(note.endswith("1.csv): tilt") for note in notes)


def test_options_override_a_columns_role(read_frames):
    source = SOURCE.assign(store_id=ORDER % 2)
    _, encoding, _ = read_frames([source], ignore_column=["Soil", "mass"], text_column=["store_id"])
    assert encoding.feature_names == ["height", "tilt", "store_id=0", "store_id=1"]


@pytest.mark.parametrize(
    ("target_name", "is_labeled", "options"),
    [("Target", True, {}), ("b", False, {}), ("b", True, {"target_domain": ["b"]})],
)
def test_domain_column_splits_one_file(target_name, is_labeled, options, read_frames):
    source = SOURCE.assign(species=np.arange(150) % 3, site="a")
    target = TARGET.assign(species=source["species"] if is_labeled else np.nan, site=target_name)
    expected = read_frames([source], [target]).domains
    actual = read_frames([pd.concat([target, source])], domain_column="site", **options).domains
    for name in "source", "target":
        assert [row[:2] for row in actual[name]] == [row[:2] for row in expected[name]]
    assert {repr(row.label) for row in actual["source"]} == {"0", "1", "2"}


def test_labels_keep_their_text_and_unlabeled_source_rows_are_reported(read_frames):
    source = SOURCE.assign(species=["007", "7", "1.10", "1.1", "", "NA"] * 25)
    domains, _, notes = read_frames([source])
    assert {row.label for row in domains["source"]} == {"007", "7", "1.10", "1.1"}
    assert "without a label: 50 in" in notes[0]


def replace_cell(table, name, value):
    return table.assign(**{name: table[name].astype(object).mask(table.index == 7, value)})


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (SOURCE, {"label_column": None}, "as `label_column`. Its columns are 'height'"),
        (SOURCE, {"label_column": "kind"}, "no column named 'kind'"),
        (SOURCE, {"label_column": "mass"}, "must hold classes"),
        (SOURCE, {"ignore_column": ["age"]}, "no column named 'age'"),
        (SOURCE, {"target_domain": ["a"]}, "needs `domain_column`"),
        (SOURCE, {"domain_column": "soil"}, "clay, loam, wet, sand. Pass some .* `target_domain`"),
        (SOURCE, {"domain_column": "soil", "target_domain": ["peat"]}, "got peat"),
        (replace_cell(SOURCE, "soil", ""), {"domain_column": "soil"}, "Row 7 .* no value"),
        (replace_cell(SOURCE, "mass", "<0.1"), {}, "Row 7 .* '<0.1' in the numeric column 'mass'"),
        (replace_cell(SOURCE, "mass", np.inf), {}, "Row 7 .* 'inf' in the numeric column"),
        (replace_cell(SOURCE, "species", "None"), {}, "If this is a real class, rename it"),
        (SOURCE[["tree_id", "species"]], {}, "No column can be used.*\n.*tree_id"),
    ],
)
def test_invalid_table_is_reported(source, options, message, read_frames):
    with pytest.raises(CovlibError, match=message):
        read_frames([source], **options)
