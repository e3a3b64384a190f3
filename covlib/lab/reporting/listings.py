"""Code listings for the chapters, read from the package's source."""

import ast
import inspect
import textwrap
from types import ModuleType
from typing import Any

from IPython.display import display


def show_source(*definitions: Any) -> None:
    """Display the source code of functions and classes."""
    _show_code([textwrap.dedent(inspect.getsource(definition)) for definition in definitions])


def show_assignments(module: ModuleType, *names: str) -> None:
    """Display the top-level statements of `module` that assign `names`."""
    source = inspect.getsource(module)
    assignments = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target): node
        for node in ast.parse(source).body
        if isinstance(node, ast.Assign | ast.AnnAssign)
    }
    _show_code([ast.get_source_segment(source, assignments[name]) or "" for name in names])


def _show_code(snippets: list[str]) -> None:
    code = "\n\n".join(snippet.rstrip() for snippet in snippets)
    display({"text/markdown": f"```python\n{code}\n```"}, raw=True)
