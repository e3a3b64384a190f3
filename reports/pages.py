"""A Sphinx extension that adapts notebooks, whose links assume the repository's layout, to the site."""

import base64
import hashlib
import json
import re
from pathlib import Path

import nbformat
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

FRONT_PAGE = "00_findings.ipynb"
# The start of a link's target in the repository, and in the site. They are applied in this order.
LINK_REWRITES = {
    "../reports/": "",
    "../../notebooks/": "../",
    FRONT_PAGE: "index.ipynb",
    f"../{FRONT_PAGE}": "../index.ipynb",
}

# Manual pages that are in neither tuple are listed between the two, alphabetically.
FIRST_MANUAL_PAGES = (
    "api",
    "weight",
    "recipes",
    "classifier",
    "tables",
    "images",
    "studies",
    "records",
)
LAST_MANUAL_PAGES = "developing", "references"

CAPTION_PATTERN = re.compile(r'<p class="caption-text" id="([^"]+)"><strong>(.*?)\.</strong>')


def format_toctrees(docnames: set[str]) -> str:
    """Return the MyST table of contents: the chapters by number, then the manual's pages."""
    chapters = sorted(name for name in docnames if name[0].isdigit())
    manual = {name.removeprefix("manual/") for name in docnames if name.startswith("manual/")}
    unlisted = sorted(manual - {*FIRST_MANUAL_PAGES, *LAST_MANUAL_PAGES})
    manual_order = *FIRST_MANUAL_PAGES, *unlisted, *LAST_MANUAL_PAGES
    entries_by_caption = {
        "Report": chapters,
        "Manual": [f"manual/{name}" for name in manual_order if name in manual],
    }
    return "\n\n".join(
        "\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", "", *entries, "```"])
        for caption, entries in entries_by_caption.items()
        if entries
    )


def prepare_source(app: Sphinx, docname: str, source: list[str]) -> None:
    """Rewrite links for the site's layout, and append the table of contents to the front page."""
    for repository_path, site_path in LINK_REWRITES.items():
        source[0] = source[0].replace(f"]({repository_path}", f"]({site_path}")
    if docname == "index":
        notebook = nbformat.reads(source[0], 4)
        notebook.cells.append(nbformat.v4.new_markdown_cell(format_toctrees(app.env.found_docs)))
        source[0] = nbformat.writes(notebook)


def register_captions(app: Sphinx, doctree: nodes.document) -> None:
    """Register each numbered caption as a link target, so that a broken link fails the build."""
    docname = app.env.docname
    targets = app.env.metadata[docname].setdefault("myst_slugs", {})
    for raw in doctree.findall(nodes.raw):
        for anchor, title in CAPTION_PATTERN.findall(raw.astext()):
            targets[anchor] = raw.line, anchor, title
    # MyST has already failed to resolve same-page links, so convert them to links to this document.
    for link in doctree.findall(addnodes.pending_xref):
        if link["reftype"] == "myst" and not link["refdomain"] and link["reftarget"] in targets:
            link.attributes.update(
                refdomain="doc", reftarget=docname, reftargetid=link["reftarget"]
            )


def restore_alt_texts(app: Sphinx, doctree: nodes.document) -> None:
    """Copy each image output's alternative text, which MyST-NB drops, to its image node."""
    path = app.env.doc2path(app.env.docname)
    if path.suffix != ".ipynb":
        return
    alt_texts = {}  # By the image's SHA-256, which MyST-NB uses as its file name.
    for cell in nbformat.read(path, 4).cells:
        for output in cell.get("outputs", []):
            if alt_text := output.get("metadata", {}).get("image/png", {}).get("alt"):
                digest = hashlib.sha256(base64.b64decode(output.data["image/png"])).hexdigest()
                alt_texts[digest] = alt_text
    for image in doctree.findall(nodes.image):
        if alt_text := alt_texts.get(Path(image["uri"]).stem):
            image["alt"] = alt_text


def write_download_scripts(app: Sphinx, error: Exception | None) -> None:
    """Embed each notebook in a script for report.js, since a file:// page can load only scripts."""
    if error:
        return
    for path in Path(app.srcdir).glob("*.ipynb"):
        file_name = FRONT_PAGE if path.stem == "index" else path.name
        script = f"saveNotebook({json.dumps(file_name)}, {json.dumps(path.read_text('utf-8'))});"
        Path(app.outdir, "_sources", f"{path.name}.js").write_text(script)


def setup(app: Sphinx) -> None:
    app.connect("source-read", prepare_source)
    app.connect("doctree-read", register_captions)
    app.connect("doctree-read", restore_alt_texts)
    app.connect("build-finished", write_download_scripts)
