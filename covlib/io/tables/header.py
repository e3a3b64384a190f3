"""Matching of a table's header to the expected column names."""

from collections import Counter
from collections.abc import Collection, Sequence

from ...exceptions import CovlibError
from ..formatting import format_names
from .cells import normalize_text


def fold_name(name: str) -> str:
    """Return `name` in a form that ignores letter case, and takes underscores for spaces."""
    return " ".join(normalize_text(name).casefold().replace("_", " ").split())


def find_header(rows: Sequence[Sequence[str]], names: Collection[str]) -> int:
    """Return the index of the row with the most of `names`, and then the most cells with a letter."""
    folded_names = set(map(fold_name, names))

    def score_row(index: int) -> tuple[int, int]:
        cells = set(map(fold_name, rows[index]))
        return len(cells & folded_names), sum(cell.islower() for cell in cells)

    return max(range(len(rows)), key=score_row)


def match_header(header: Sequence[str], names: Collection[str]) -> list[str]:
    """Return `header` with the spelling of `names`. A column without a name gets pandas's for it."""
    header = [normalize_text(cell) or f"Unnamed: {index}" for index, cell in enumerate(header)]
    exact_names = set(names).intersection(header)
    inexact_names = {fold_name(name): name for name in names if name not in exact_names}
    return [
        cell if cell in exact_names else inexact_names.get(fold_name(cell), cell) for cell in header
    ]


def validate_unique(header: Sequence[str], table_name: str) -> None:
    """Raise CovlibError if a name occurs twice in `header`."""
    for name, count in Counter(header).items():
        if count > 1:
            raise CovlibError(f"{table_name} has {count} columns named {name!r}. Rename them.")


def validate_present(header: Sequence[str], names: Collection[str], table_name: str) -> None:
    """Raise CovlibError if `header` lacks one of `names`."""
    if missing_names := set(names).difference(header):
        raise CovlibError(
            f"{table_name} has no column named {format_names(list(map(repr, missing_names)))}. "
            f"{format_header(header)} A table needs a header row; if its names were split wrongly, "
            "pass `delimiter`."
        )


def format_header(header: Sequence[str]) -> str:
    """Return a sentence that lists a table's columns."""
    return f"Its columns are {format_names([repr(name[:60]) for name in header], 20)}."
