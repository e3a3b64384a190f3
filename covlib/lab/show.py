"""Notebook output: inline checks, computed sentences, and numbered tables and figures.

Outside IPython, sentences, tables and captions are printed as plain text.
"""

import ast
import base64
import html
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import quote

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from ..exceptions import CovlibError
from ..io.csv_output import escape_cell


@dataclass
class _ChapterState:
    """The arguments of `begin`, and the anchors of the tables and figures shown since."""

    number: int | None = None
    strict: bool = True
    anchors_by_kind: dict[str, list[str]] = field(default_factory=dict)


_state = _ChapterState()


def begin(chapter: int | None = None, *, strict: bool = True) -> None:
    """Start a chapter: set the plot style, seed torch, and limit torch to one thread.

    Args:
        chapter: The 5 of "Table 5.2". Without it, tables and figures have no chapter prefix.
        strict: Whether a false `claim` is an error. If False, such a claim is omitted, which suits
            records other than those that the chapter was written about.

    Raises:
        CovlibError: If papermill passed a parameter that the notebook does not declare.
    """
    global _state
    if shell := get_ipython():  # None in a script, which has no papermill parameters.
        _validate_parameters(shell.user_ns["In"])
    _state = _ChapterState(chapter, strict)
    sns.set_theme("paper", "ticks", font_scale=1.1)
    plt.rcParams.update(
        {
            "figure.constrained_layout.use": True,
            "figure.figsize": (6.4, 3.2),
            "legend.frameon": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "lines.markersize": 4,
        }
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)


def _validate_parameters(cell_sources: list[str]) -> None:
    """Raise CovlibError if papermill's injected cell assigns a name that no earlier cell does.

    papermill itself only warns about an unknown parameter.
    """
    declared_names: set[str] = set()
    for source in cell_sources:
        assigned_names = _find_assigned_names(source)
        unknown_names = assigned_names - declared_names
        if source.startswith("# Parameters\n") and unknown_names:
            raise CovlibError(
                f"Unknown parameter {', '.join(sorted(unknown_names))}. "
                f"This notebook takes: {', '.join(sorted(declared_names)) or 'none'}."
            )
        declared_names |= assigned_names


def _find_assigned_names(source: str) -> set[str]:
    """Return the variable names that the code in `source` assigns."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # An interactive kernel's history includes cells that failed to parse.
        return set()
    return {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _display_content(mime_type: str, content: str, plain_text: str) -> None:
    """Display `content` under IPython, or print `plain_text` in a script."""
    if get_ipython():
        display({mime_type: content}, raw=True)
    else:
        print(plain_text)


def check(
    description: str,
    actual: torch.Tensor | float,
    expected: torch.Tensor | float,
    tolerance: float = 1e-9,
) -> None:
    """Assert that two values are close, and print `description` with their relative error.

    Args:
        description: What the check shows.
        actual: A number or a tensor.
        expected: The reference value.
        tolerance: The maximum of ``‖actual - expected‖ / ‖expected‖``.

    Raises:
        AssertionError: If the relative error exceeds `tolerance`, or is NaN.
    """
    actual = torch.as_tensor(actual, dtype=torch.float64).detach()
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    error = ((actual - expected).norm() / expected.norm()).item()
    assert error <= tolerance, (
        f"{description}: relative error {error:.1e} exceeds the tolerance {tolerance:.0e}"
    )
    print(f"✓ {description} (relative error {error:.0e})")


def confirm(statement: str, condition: object) -> None:
    """Assert that `condition` is true, and print `statement` with a check mark."""
    assert condition, f"Check failed: {statement}"
    print(f"✓ {statement}")


def claim(text: str, condition: object) -> None:
    """Display a paragraph that states a result, if the condition that supports it is true.

    Args:
        text: The paragraph, as Markdown.
        condition: Whether the records support `text`.

    Raises:
        AssertionError: If `condition` is false, unless `begin` was called with ``strict=False``.
    """
    if condition:
        say(text)
    else:
        assert not _state.strict, f"The records do not support this claim: {text}"


def say(*paragraphs: str) -> None:
    """Display `paragraphs` as Markdown, omitting empty ones."""
    text = _normalize_typography("\n\n".join(filter(None, paragraphs)))
    _display_content("text/markdown", text, text)


def _normalize_typography(text: str) -> str:
    """Remove the sign of a negative zero, and put no-break spaces in intervals and formulas."""
    text = re.sub(r"(?<![\w)\]}/-])[-−](?=0(\.0+)?(?!\.?\w))", "", text)
    text = re.sub(r"(?<=\d,) (?=[-+−]?[\d.]+\])", "\N{NO-BREAK SPACE}", text)
    return re.sub(" ([=±×]) ", "\N{NO-BREAK SPACE}\\1\N{NO-BREAK SPACE}", text)


def join_items(items: Iterable[str], default: str = "none") -> str:
    """Join `items` as "a, b and c", or return `default` if there are none."""
    *leading_items, last_item = list(items) or [default]
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def format_csv_link(frame: pd.DataFrame, name: str) -> str:
    """Return the HTML of a link that downloads `frame` as `name`.csv."""
    frame = frame.map(escape_cell).rename(index=escape_cell, columns=escape_cell)
    text = frame.to_csv(float_format="{:z.10g}".format)
    content = quote(text.encode("utf-8-sig"))  # Excel needs the byte order mark to read UTF-8.
    return f'<a download="{html.escape(name)}.csv" href="data:text/csv;charset=utf-8,{content}">CSV</a>'


def _format_caption(kind: str, name: str, text: str, suffix_html: str = "") -> str:
    """Return the HTML of a numbered caption with the anchor `kind`-`name`.

    An anchor that was already shown keeps its number, so rerunning a cell does not renumber it.
    """
    anchor = f"{kind}-" + re.sub(r"\W+", "-", name.lower()).strip("-")
    anchors = _state.anchors_by_kind.setdefault(kind, [])
    if anchor not in anchors:
        anchors.append(anchor)
    chapter_prefix = f"{_state.number}." if _state.number else ""
    title = f"{kind.capitalize()} {chapter_prefix}{anchors.index(anchor) + 1}."
    return (
        f'<p class="caption-text" id="{anchor}"><strong>{title}</strong> '
        f"{html.escape(_normalize_typography(text))}{suffix_html}</p>"
    )


def table(
    frame: pd.DataFrame,
    name: str,
    caption: str,
    digits: str = ".3g",
    *,
    data: pd.DataFrame | None = None,
    folded: bool = False,
    markdown: bool = False,
) -> None:
    """Display a numbered table, with a link that downloads it as CSV.

    Args:
        frame: The cells. Its index holds the row labels.
        name: The stem of the CSV file's name, and the NAME of the anchor ``#table-NAME``.
        caption: The table's conclusion, as plain text.
        digits: The format specification of floats. The CSV has ten significant digits.
        data: The CSV's content, if `frame` holds formatted text: a number in each cell, and the
            units in the column names.
        folded: Collapse the table under its caption until the reader expands it.
        markdown: Render the cells as Markdown, so that they can hold links and formulas.
    """

    def format_cell(cell: object) -> str:
        if isinstance(cell, float):
            return _normalize_typography(f"{cell:{digits}}".replace("-", "−"))
        return _normalize_typography(str(cell))

    cells = frame.map(format_cell).mask(frame.isna(), "–")
    if markdown:
        mime_type, body = "text/markdown", f"\n\n{_format_markdown_table(cells)}\n\n"
    else:
        mime_type, body = "text/html", cells.to_html(border=0, index_names=False, classes="results")
    if folded:
        body = f"<details><summary>Show the table</summary>{body}</details>"
    link = format_csv_link(frame if data is None else data, name)
    caption_html = _format_caption("table", name, caption, f" {link}")
    content = f'<div class="numbered">{caption_html}{body}</div>'
    _display_content(mime_type, content, f"{caption}\n{cells.to_string()}")


def _format_markdown_table(cells: pd.DataFrame) -> str:
    """Return `cells` as a left-aligned Markdown table, with the index as its first column."""
    header = [cells.index.name or "", *cells.columns]
    rows = [header, [":--"] * len(header), *cells.itertuples()]
    escaped = ([str(cell).replace("|", r"\|").replace("\n", " ") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def figure(
    drawing: Figure, caption: str, name: str | None = None, *, alt: str | None = None
) -> None:
    """Display a numbered figure under its caption.

    Args:
        drawing: The Matplotlib figure, which this function closes.
        caption: The figure's conclusion, as plain text.
        name: The NAME of the anchor ``#figure-NAME``. The default is derived from `caption`.
        alt: The image's alternative text. The default is `caption`.
    """
    buffer = io.BytesIO()
    drawing.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    plt.close(drawing)
    caption_html = _format_caption("figure", name or caption, caption)
    _display_content("text/html", caption_html, f"Figure: {caption}")
    if get_ipython():
        encoded = base64.b64encode(buffer.getvalue()).decode()
        display({"image/png": encoded}, metadata={"image/png": {"alt": alt or caption}}, raw=True)
