"""Formatting of file names and class names for messages."""

from collections.abc import Collection, Mapping
from typing import Any

_MAX_CLASSES_SHOWN = 100
_MAX_LINE_LENGTH = 100


def escape_undecodable(name: object) -> str:
    r"""Return `name` as a string, with bytes that are not UTF-8 escaped as in `caf\xe9`."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_names(names: Collection[object], max_count: int = 8) -> str:
    """Join the first `max_count` names in sorted order, and count the rest."""
    shown = ", ".join(sorted(map(str, names))[:max_count])
    omitted_count = len(names) - max_count
    return f"{shown} and {omitted_count} more" if omitted_count > 0 else shown


def format_class_values(values: Mapping[Any, str]) -> str:
    """Format a value for each class as an indented paragraph, such as `  cat (12), dog (9)`."""
    items = [f"{escape_undecodable(label)} ({value})" for label, value in values.items()]
    if (omitted_count := len(items) - _MAX_CLASSES_SHOWN) > 0:
        items[_MAX_CLASSES_SHOWN:] = [f"and {omitted_count:,} more"]
    # textwrap would break lines at the spaces inside an item.
    lines = [f"  {items[0]}"]
    for item in items[1:]:
        lines[-1] += ","
        if len(lines[-1]) + 1 + len(item) >= _MAX_LINE_LENGTH:
            lines.append(f"  {item}")
        else:
            lines[-1] += f" {item}"
    return "\n".join(lines)
