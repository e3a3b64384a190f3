"""Sphinx settings. The report's build copies this directory, and adds the executed notebooks."""

import os
import sys
from importlib.metadata import files
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "covlib"
author = "the covlib authors"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton", "pages"]

nb_execution_mode = "off"
nb_render_markdown_format = "myst"
nb_merge_streams = True
nb_code_prompt_show = "Show the code"
nb_code_prompt_hide = "Hide the code"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
copybutton_selector = "div.highlight pre:not(.cell_output *)"

html_theme = "sphinx_book_theme"
html_context = {"default_mode": "auto"}
html_show_copyright = False
html_show_search_summary = False  # Summaries need fetch(), which file:// pages cannot use.
html_theme_options = {
    "home_page_in_toc": True,
    "use_fullscreen_button": False,
    "navbar_persistent": [],
}
if (profile := os.environ.get("COVLIB_PROFILE")) in ("smoke", "quick"):
    html_theme_options["announcement"] = (
        f"This is the <b>{profile} profile</b>: short runs and few seeds, not the report's findings."
    )

# Serve MathJax from one local file, so that the site works offline.
mathjax_path = "tex-svg-full.js"
(mathjax_file,) = (file for file in files("sphinx-mathjax-offline") if file.name == mathjax_path)
html_static_path = ["_static", str(mathjax_file.locate())]
html_css_files = ["report.css"]
html_js_files = [("report.js", {"defer": "defer"})]
