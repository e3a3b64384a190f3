import base64
import io
import re
from types import SimpleNamespace
from urllib.parse import unquote

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt

from covlib.exceptions import CovlibError
from covlib.lab import show

FRAME = pd.DataFrame({"accuracy (%)": [79.123456, -0.004, None]}, index=["MMD", "CORAL", "none"])


@pytest.fixture
def cell_history(monkeypatch):
    """The input history of a mock IPython shell."""
    history = []
    monkeypatch.setattr(show, "get_ipython", lambda: SimpleNamespace(user_ns={"In": history}))
    with plt.rc_context():
        yield history


@pytest.fixture
def outputs(monkeypatch, cell_history):
    """The MIME bundles displayed since `show.begin(5)`."""
    bundles = []
    monkeypatch.setattr(
        show, "display", lambda data, raw, **keywords: bundles.append(data | keywords)
    )
    show.begin(5)
    return bundles


def read_csv_link(text):
    content = unquote(re.search(r'href="data:text/csv;charset=utf-8,([^"]*)"', text)[1])
    return pd.read_csv(io.StringIO(content), index_col=0)


def test_check_prints_the_error_within_tolerance(capsys):
    show.check("close", torch.tensor([3, 4.01]), torch.tensor([3, 4]), 3e-3)
    assert capsys.readouterr().out == "✓ close (relative error 2e-03)\n"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(1 + 2e-9, 1), (-1, 1), (2e-30, 1e-30), (torch.nan, 1), (1, torch.inf), (1e-30, 0), ([], [])],
)
def test_check_fails_outside_tolerance(actual, expected, capsys):
    with pytest.raises(AssertionError, match="differs: relative error"):
        show.check("differs", actual, expected)
    assert not capsys.readouterr().out


def test_confirm_requires_a_true_condition(capsys):
    show.confirm("1 < 2", True)
    with pytest.raises(AssertionError, match="Check failed: 2 < 1"):
        show.confirm("2 < 1", torch.tensor(False))
    assert capsys.readouterr().out == "✓ 1 < 2\n"


def test_false_claim_raises_if_strict_and_is_otherwise_omitted(outputs):
    with pytest.raises(AssertionError, match="do not support this claim: It helps"):
        show.claim("It helps.", False)
    show.begin(5, strict=False)
    show.claim("It helps.", False)
    show.claim("It does not.", True)
    assert outputs == [{"text/markdown": "It does not."}]


def test_begin_rejects_an_unknown_parameter(cell_history):
    cell_history += ["kappa = 0.01", "invalid syntax (", "# Parameters\nkapa = 1"]
    with pytest.raises(CovlibError, match="Unknown parameter kapa. This notebook takes: kappa"):
        show.begin()


def test_tables_and_figures_have_separate_stable_numbers(outputs):
    for name in "first", "By task", "first":
        show.table(FRAME, name, "A <caption>.")
    show.figure(plt.figure(figsize=(1, 1)), "It rises.", "trend", alt="A line.")
    show.begin()
    show.figure(plt.figure(figsize=(1, 1)), "It falls.")
    text = "".join(output.get("text/html", "") for output in outputs)
    assert re.findall(r'id="(.*?)"><strong>(.*?)</strong>', text) == [
        ("table-first", "Table 5.1."),
        ("table-by-task", "Table 5.2."),
        ("table-first", "Table 5.1."),
        ("figure-trend", "Figure 5.1."),
        ("figure-it-falls", "Figure 1."),
    ]
    assert "A &lt;caption&gt;." in text
    images = [output for output in outputs if "image/png" in output]
    assert [image["metadata"]["image/png"]["alt"] for image in images] == ["A line.", "It falls."]
    assert base64.b64decode(images[0]["image/png"]).startswith(b"\x89PNG")


def test_table_is_rounded_and_csv_is_not(outputs):
    show.table(FRAME, "scores", "Scores.", ".1f")
    assert re.findall("<td>(.*)</td>", outputs[0]["text/html"]) == ["79.1", "0.0", "–"]
    pd.testing.assert_frame_equal(read_csv_link(outputs[0]["text/html"]), FRAME)


def test_folded_table_keeps_its_caption_and_csv_visible(outputs):
    cells = pd.DataFrame({"time": ["1.66 (2.3×)", "<b>"]})
    show.table(cells, "times", "Times.", data=FRAME, folded=True)
    visible, folded = outputs[0]["text/html"].split("<details>")
    pd.testing.assert_frame_equal(read_csv_link(visible), FRAME)
    assert re.findall("<td>(.*)</td>", folded) == ["1.66 (2.3×)", "&lt;b&gt;"]


def test_csv_escapes_spreadsheet_formulas():
    frame = read_csv_link(
        show.format_csv_link(pd.DataFrame({"@a": ["=1+1"], "b": [-2]}, ["=2+3"]), "classes")
    )
    assert frame.to_dict() == {"'@a": {"'=2+3": "'=1+1"}, "b": {"'=2+3": -2}}


def test_markdown_table_renders_links(outputs):
    cells = pd.DataFrame({"found": ["[+3.0](07.ipynb#table-a) | more"]}, index=["It *helps*"])
    show.table(cells, "verdicts", "Verdicts.", markdown=True)
    rendered = MarkdownIt().enable("table").render(outputs[0]["text/markdown"])
    assert re.findall("<td.*?>(.*)</td>", rendered) == [
        "It <em>helps</em>",
        '<a href="07.ipynb#table-a">+3.0</a> | more',
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("+0.4 [−0.0, +0.9]", "+0.4 [0.0,\N{NO-BREAK SPACE}+0.9]"),
        ("-0.00, -0% and −0.", "0.00, 0% and 0."),
        *(
            (unchanged, unchanged)
            for unchanged in ["−0.04", "-0.5", "1e-0", "run-0.0", "-0.jpg", "-007"]
        ),
    ],
)
def test_say_removes_the_sign_of_negative_zero(outputs, text, expected):
    show.say(text)
    assert outputs == [{"text/markdown": expected}]


def test_items_are_joined_with_commas_and_a_conjunction():
    assert [show.join_items("abc"[:size]) for size in range(4)] == [
        "none",
        "a",
        "a and b",
        "a, b and c",
    ]


def test_script_prints_plain_text(monkeypatch, capsys, cell_history):
    monkeypatch.setattr(show, "get_ipython", lambda: None)
    show.begin(8)
    show.say("A sentence.")
    show.table(FRAME[:1], "scores", "A caption.")
    show.figure(plt.figure(), "Empty axes.")
    expected = "A sentence. A caption. accuracy (%) MMD 79.1 Figure: Empty axes."
    assert capsys.readouterr().out.split() == expected.split()
