"""CSV output for spreadsheets."""

import csv
import os
from pathlib import Path

import pytest

from covlib.io.csv_output import write_csv


@pytest.mark.parametrize(
    ("value", "expected_cell"),
    [
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("\t-2+3", "'\t-2+3"),
        ("-1", "-1"),
        (-0.5, "-0.5"),
        (Path("=2+3,x.jpg"), "./=2+3,x.jpg"),
        (Path(os.fsdecode(b"caf\xe9.jpg")), r"caf\xe9.jpg"),
        ('été, "a"\rb\nc', 'été, "a"\rb\nc'),
    ],
)
def test_only_formulas_and_undecodable_bytes_are_escaped(value, expected_cell, tmp_path):
    write_csv(tmp_path / "table.csv", {"=name": [value]})
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["'=name"], [expected_cell]]
