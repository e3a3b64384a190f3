"""The site, built from the committed notebooks, in Chromium with a phone's viewport."""

import re
import shutil
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import expect, sync_playwright

from covlib.lab import show
from covlib.lab.reporting import build

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CHAPTERS = sorted(ROOT.glob("notebooks/*.ipynb"))
MANUAL_PAGES = [f"manual/{path.stem}.html" for path in sorted(ROOT.glob("reports/manual/*.md"))]
SAMPLE_PAGE = "99_sample.html"
PAGES = ["index.html", *(f"{path.stem}.html" for path in CHAPTERS[1:]), SAMPLE_PAGE, *MANUAL_PAGES]
WIDTH, HEIGHT = 360, 740
NUMBER = re.compile(r"[-+−]?\d+(?:\.\d+)?")


def write_sample_chapter(path):
    """Write a chapter with wide, long and Markdown tables, a figure and overflowing formulas."""
    outputs = []

    def display(data, raw, metadata=None):
        outputs.append(new_output("display_data", data, metadata=metadata or {}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(show, "display", display)
        patch.setattr(show, "get_ipython", object)
        patch.setattr(show, "_state", show._ChapterState(99))
        numbers = pd.DataFrame(1234.5, [f"row {i}" for i in range(60)], list("abcdefghijkl"))
        show.table(numbers, "wide", "It is wide.", ".1f")
        show.table(numbers[["a"]], "long", "It is long.", folded=True)
        links = pd.DataFrame({"found": ["[](#table-long) at $x^2$"]}, ["It *helps*"])
        show.table(links, "links", "It links.", markdown=True)
        show.figure(plt.subplots()[0], "It is empty.", "empty", alt="Two bare axes.")
    long_formula = " + ".join(f"x_{{{i}}}" for i in range(14))
    text = rf"""
Here are ${long_formula}$ and

$${long_formula} + {long_formula}$$

Zebras graze far down the page, on $\mathrm{{zebra}}^2$. See [](99_sample.ipynb#figure-empty).
"""
    cells = [new_markdown_cell("# A sample chapter"), new_code_cell("copy = 'me'", outputs=outputs)]
    notebook = new_notebook(cells=[*cells, new_markdown_cell(text)])
    notebook.metadata = nbformat.read(CHAPTERS[0], 4).metadata
    nbformat.write(notebook, path)
    return path


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    sample_chapter = write_sample_chapter(directory / "99_sample.ipynb")
    return build.build_site(ROOT, [*CHAPTERS, sample_chapter], directory)


@pytest.fixture(scope="module")
def browser_page(site, skip_or_fail):
    """The browser page that all tests share, and the list of its errors."""
    names = "chromium", "chromium-browser", "google-chrome"
    executable = next(filter(None, map(shutil.which, names)), None)
    if not executable:
        skip_or_fail("Chromium is not on PATH")
    errors = []

    def block_request(route):
        errors.append(f"network request: {route.request.url}")
        route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(
            viewport={"width": WIDTH, "height": HEIGHT},
            has_touch=True,
            reduced_motion="reduce",
            permissions=["clipboard-read", "clipboard-write"],
        )
        page.route(re.compile("^https?:"), block_request)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("requestfailed", lambda request: errors.append(f"failed: {request.url}"))
        yield page, errors


def wait_until_ready(page):
    page.locator("html[data-ready]").wait_for(state="attached")
    return page


@pytest.fixture
def open_page(site, browser_page):
    page, errors = browser_page

    def navigate(page_name):
        if page.url != (url := f"{site.as_uri()}/{page_name}"):
            page.goto(url)
        return page if page_name.startswith("search") else wait_until_ready(page)

    errors.clear()
    yield navigate
    assert not errors


# The formulas that overflow their nearest clipping ancestor, or a .scroller's scrollable width.
FIND_CLIPPED_FORMULAS_JS = """() => [...document.querySelectorAll("article mjx-container > svg")].filter(svg => {
  const box = svg.getBoundingClientRect();
  const scroller = svg.closest(".frame.wide > .scroller");
  let clip = scroller ?? svg.parentElement;
  while (getComputedStyle(clip).overflowX == "visible" && clip.tagName != "ARTICLE") clip = clip.parentElement;
  const {left, right} = clip.getBoundingClientRect();
  return box.width && (box.left < left - 1 || box.right > (scroller ? left + clip.scrollWidth : right) + 1);
}).map(svg => svg.parentElement.textContent)"""
GET_PROSE_JS = """() => {
  const article = document.querySelector("article").cloneNode(true);
  article.querySelectorAll("pre, code, .sig, mjx-container, script, style").forEach(part => part.replaceWith("X"));
  return article.textContent;
}"""
RAW_MARKUP = re.compile(
    r"\$|\\[a-zA-Z(\[]|\]\(|\*\*|`|\| *:?--|\|.+\|.+\||^#+ \w|:\w+:X|\{\w+\}X|[-−]0\.0+(?!\d)", re.M
)


@pytest.mark.parametrize("page_name", PAGES)
def test_page_renders_completely_on_a_phone(open_page, page_name):
    page = open_page(page_name)
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    assert page.locator("mjx-container").count() == page.locator(".math").count()
    assert not page.locator("mjx-container [fill=red], [data-mjx-error]").count()
    assert not page.evaluate(FIND_CLIPPED_FORMULAS_JS)
    assert not [
        line for line in page.evaluate(GET_PROSE_JS).splitlines() if RAW_MARKUP.search(line)
    ]
    for text in page.locator("article img").evaluate_all("images => images.map(i => i.alt)"):
        assert len(text.split()) >= 3, "an image lacks descriptive alternative text"
    anchors = page.locator("article [id]:not(svg *)").evaluate_all("parts => parts.map(p => p.id)")
    assert len(anchors) == len(set(anchors))


def test_sidebar_lists_chapters_by_number_and_then_the_manual(open_page):
    links = open_page("index.html").locator("nav.bd-links li a")
    sidebar = links.evaluate_all("links => links.map(link => link.getAttribute('href'))")[1:]
    assert sidebar[: len(CHAPTERS)] == [
        *(f"{path.stem}.html" for path in CHAPTERS[1:]),
        SAMPLE_PAGE,
    ]
    assert sorted(sidebar[len(CHAPTERS) :]) == MANUAL_PAGES


def test_next_links_follow_the_chapter_numbers(site):
    for page_name, expected in pairwise([*PAGES[: len(CHAPTERS) + 1], "manual/api.html"]):
        content = (site / page_name).read_text("utf-8")
        assert re.findall(r'<a class="right-next"\s+href="([^"]+)"', content) == [expected]


@pytest.mark.parametrize("path", CHAPTERS, ids=lambda path: path.stem)
def test_captions_are_numbered_consecutively_within_the_chapter(path):
    chapter = int(path.stem[:2])
    prefix = f"{chapter}." if chapter else ""
    captions = re.findall(r"<strong>(Table|Figure) ([\d.]+)\.</strong>", path.read_text("utf-8"))
    assert captions
    for kind in "Table", "Figure":
        numbers = [number for caption_kind, number in captions if caption_kind == kind]
        assert numbers == [f"{prefix}{index + 1}" for index in range(len(numbers))]


def test_each_verdict_links_to_the_table_or_figure_that_holds_its_number(open_page):
    links = open_page("index.html").locator("article table a.reference")
    targets = {}
    for text, url in links.evaluate_all(
        "links => links.map(link => [link.textContent, link.href])"
    ):
        if numbers := NUMBER.findall(re.sub(r"(Table|Figure|Chapter) [\d.]+|\w-\d+", "", text)):
            parts = urlsplit(url)
            targets.setdefault((Path(parts.path).name, parts.fragment), set()).update(numbers)
    assert targets
    for (page_name, anchor), numbers in sorted(targets.items()):
        assert anchor.startswith(("table-", "figure-")), f"{numbers} link to {page_name}#{anchor}"
        caption = open_page(page_name).locator(f"[id='{anchor}']")
        target_text = caption.evaluate(
            "caption => (caption.closest('.numbered') ?? caption).textContent"
        )
        assert numbers <= set(NUMBER.findall(target_text)), f"{page_name}#{anchor}"


def test_link_shows_the_table_number_and_expands_the_table(open_page):
    page = open_page(SAMPLE_PAGE)
    expect(page.get_by_role("link", name="Figure 99.1")).to_have_attribute("href", "#figure-empty")
    expect(page.locator("#table-long + details table")).to_be_hidden()
    page.get_by_role("link", name="Table 99.2").click()
    expect(page.locator("#table-long + details td").first).to_be_in_viewport()
    assert is_unobscured(page.locator("#table-long"))
    page.mouse.wheel(0, 900)
    expect(page.locator("#table-long")).not_to_be_in_viewport()
    assert is_unobscured(page.locator("#table-long + details thead th").last)


def is_unobscured(locator):
    """Return whether the element is in the viewport, and no other element covers it."""
    return locator.evaluate("""element => {
      const box = element.getBoundingClientRect();
      return element.contains(document.elementFromPoint(box.left + box.width / 2, box.top + 5));
    }""")


def test_wide_table_has_a_scroll_hint_and_sticky_headers(open_page):
    frame = open_page(f"{SAMPLE_PAGE}#table-wide").locator("#table-wide + .frame")
    assert "Scroll" in frame.evaluate("frame => getComputedStyle(frame, '::before').content")
    assert not is_unobscured(frame.locator("thead th").last)
    frame.locator(".scroller").evaluate("scroller => scroller.scrollTo(9999, 9999)")
    assert is_unobscured(frame.locator("thead th").last)
    assert is_unobscured(frame.locator("tbody th").last)


def test_figure_has_alt_text_and_enlarges_on_tap(open_page):
    page = open_page(SAMPLE_PAGE)
    page.get_by_alt_text("Two bare axes.").tap()
    expect(enlarged_image := page.locator("dialog[open] img")).to_be_visible()
    assert enlarged_image.bounding_box()["width"] > 2 * WIDTH
    page.get_by_role("button", name="Close").tap()
    expect(enlarged_image).to_have_count(0)


def test_search_result_scrolls_to_the_highlighted_passage(open_page):
    page = open_page("search.html?q=grazing zebra")
    page.locator("ul.search a[href*='99_sample']").first.click()
    marks = wait_until_ready(page).locator("p > .highlighted")
    assert marks.all_inner_texts() == ["Zebra", "graz"]
    assert is_unobscured(marks.first)
    assert page.locator("mjx-container").count() == page.locator(".math").count() == 4


def test_notebook_download(open_page):
    page = open_page("index.html")
    page.get_by_label("Download this page").click()
    with page.expect_download() as download:
        page.locator(".btn-download-source-button").click()
    assert download.value.suggested_filename == CHAPTERS[0].name
    assert download.value.path().read_bytes() == CHAPTERS[0].read_bytes()


def test_table_csv_download(open_page):
    page = open_page(SAMPLE_PAGE)
    with page.expect_download() as download:
        page.locator("#table-long a").click()
    assert pd.read_csv(download.value.path())["a"].tolist() == [1234.5] * 60


def test_code_copy_button(open_page):
    page = open_page(SAMPLE_PAGE)
    page.locator("button.copybtn").click()
    assert page.evaluate("navigator.clipboard.readText()").strip() == "copy = 'me'"


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_site_follows_the_system_color_scheme(open_page, scheme):
    page = open_page(SAMPLE_PAGE)
    page.emulate_media(color_scheme=scheme)
    expect(page.locator("html")).to_have_attribute("data-theme", scheme)
    for selector in "article tbody th", "div.cell_input", "body":
        color = page.locator(selector).first.evaluate(
            "part => getComputedStyle(part).backgroundColor"
        )
        assert (int(NUMBER.search(color)[0]) < 128) == (scheme == "dark"), selector
