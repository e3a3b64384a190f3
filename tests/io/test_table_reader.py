"""Parsing of tables, as programs, spreadsheets and people save them."""

import csv
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covlib import CovlibError
from covlib.io.tables import reader
from covlib.io.tables.cells import parse_number
from covlib.io.tables.options import CsvOptions

TABLE = pd.DataFrame(
    {
        "unit price": [1234.5, -0.25, np.nan, 7.0],
        "town": ["Köln", 'a, "b"; c', "x\ny", "Köln"],
        "label": ["007", "1.10", "NA", ""],
    }
)
TEXT = TABLE.to_csv(index=False)
needs_pyarrow = pytest.mark.skipif(not find_spec("pyarrow"), reason="needs PyArrow")


def read_table(path, names=tuple(TABLE), missing_values=(), **options):
    request = reader.TableRequest(names, names, ["label"], missing_values, CsvOptions(**options))
    return pd.concat(reader.read_table_chunks(path, request))[list(names)]


def read_content(tmp_path, content, *arguments, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, *arguments, **options)


CONTENTS = {
    "plain": TEXT,
    "byte-order mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "mixed line endings": TEXT.replace("\n", "\r", 1),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "semicolons": TABLE.to_csv(index=False, sep=";"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "thousands": TEXT.replace("1234.5", '"1,234.50"'),
    "German thousands": TABLE.to_csv(index=False, sep=";", decimal=",").replace("1234", "1.234"),
    "all quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "index and other order": TABLE.iloc[:, ::-1].to_csv(),
    "title": "Sales by town, May\n\n" + TEXT,
    "padded title": "label;;\n;;\n" + TABLE.to_csv(index=False, sep=";"),
    "empty rows": TEXT + ",,\n\n",
    "trailing delimiters": TABLE.assign(**{"": None}).to_csv(index=False),
    "other spelling": TEXT.replace("unit price,town", "Unit_Price , TOWN"),
    "header on two lines": TEXT.replace("unit price", '"unit\nprice"'),
    "decomposed accents": TEXT.replace("ö", "o\u0308"),
    "missing marker": TEXT.replace('\n,"x', '\n#N/A,"x'),
}


@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_every_form_of_a_table_gives_the_same_cells(content, tmp_path):
    pd.testing.assert_frame_equal(read_content(tmp_path, content), TABLE)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_the_option(encoding, tmp_path):
    with pytest.raises(CovlibError, match="pass its `encoding`"):
        read_content(tmp_path, TEXT.encode(encoding))
    actual = read_content(tmp_path, TEXT.encode(encoding), encoding=encoding)
    pd.testing.assert_frame_equal(actual, TABLE)


@needs_pyarrow
def test_parquet_gives_the_same_cells_in_any_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 3)
    table = TABLE.astype({"town": "category"}).assign(other=[[1], [2], [], None])
    table.set_axis(list("abcd")).to_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(read_table(tmp_path / "table.parquet"), TABLE)
    (tmp_path / "table.parquet").write_text(TEXT)
    with pytest.raises(CovlibError, match="table.parquet is corrupt"):
        read_table(tmp_path / "table.parquet")


@pytest.mark.parametrize("cell", ["1,250", "1.250"])
def test_ambiguous_separator_needs_the_decimal_mark(cell, tmp_path):
    content = f"a;b\n{cell};3\n"
    with pytest.raises(CovlibError, match=f"the number {cell}, .* `decimal`"):
        read_content(tmp_path, content, ["a"])
    for decimal in ".,":
        expected = 1.25 if decimal in cell else 1250
        assert read_content(tmp_path, content, ["a"], decimal=decimal)["a"].item() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows below its header"),
        ("1,2\n3,4\n", "no column named 'a', 'b'. .* needs a header row"),
        ("a;b\n1.5;2,5\n", "both decimal marks, such as 1.5 and 2,5"),
        ("a,b,a\n1,2,3\n", "2 columns named 'a'"),
        ("a,b\n1,2\n1,2,3\n", "Row 1 of .* more cells than the header"),
        ("a,b\n1,2,3,4\n1,2\n", "Row 0 of .* more cells than the header"),
        ("a,b\n1,2\n1,2\n1,2,3,4\n", "more cells than"),  # The first row of a chunk.
        ("a,b\n1,2\n1,2,3,4\n", "more cells than"),
        ('a,b\n1,"2\n3,4\n', "unclosed quote"),
    ],
)
@pytest.mark.filterwarnings("ignore::pandas.errors.ParserWarning")
def test_invalid_table_is_reported(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 2)
    with pytest.raises(CovlibError, match=message):
        read_content(tmp_path, content, ["a", "b"])


def test_names_that_differ_only_in_case_stay_distinct(tmp_path):
    assert read_content(tmp_path, "T,t\n1,2\n", ["t", "T"]).to_numpy().tolist() == [[2, 1]]
    with pytest.raises(CovlibError, match="no column named 'T'"):
        read_content(tmp_path, "t,u\n1,2\n", ["t", "T"])


def test_missing_values_match_text_and_numbers(tmp_path):
    table = read_content(tmp_path, "a,b\n-9999.0,n.d.\n1,2\n", ["a", "b"], ["-9999", "n.d."])
    np.testing.assert_array_equal(table, [[np.nan, np.nan], [1, 2]])


@given(st.floats(-1e12, 1e12), st.sampled_from([",.2f", ".3e", ".0f", ".5f"]))
def test_parse_number_inverts_formatting(value, specification):
    text = format(value, specification)
    expected = float(text.replace(",", ""))
    assert parse_number(text, ".") == expected
    assert parse_number(text.translate(str.maketrans(".,", ",.")), ",") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *{"12.5%": 0.125, "-$3": -3, "−2": -2, "1\u00a0000": 1000, ".5": 0.5, "TRUE": 1}.items(),
        *dict.fromkeys(["1,23", "1.2.3", "e5", "$", "12 kg", "2024-01-01", "x1", "+"]).items(),
    ],
)
def test_parse_number_examples(text, expected):
    assert parse_number(text, ".") == expected
