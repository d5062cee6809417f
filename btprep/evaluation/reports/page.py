"""A page and its parts. Every part comes from a template that escapes what it is given, so text stays text."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from btprep._runtime.files import FileKind, matching, replacing
from btprep._version import __version__
from btprep.evaluation.wording import UNDEFINED, number

Format = Callable[[Any], str]

PAGE = FileKind("a btprep report", matching(rb"<footer>Made by btprep "))

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


class Page:
    """A report as one self-contained HTML page. As the last value of a notebook's cell, it shows there.

    Attributes:
        html: the page's text.
    """

    def __init__(self, title: str, subtitle: str, parts: Sequence[Markup]) -> None:
        self._title = title
        template = _TEMPLATES.get_template("page.html")
        self.html = template.render(title=title, subtitle=subtitle, parts=parts, version=__version__)

    def save(self, path: str | PathLike, *, overwrite: bool = False) -> None:
        """Write the page.

        Args:
            path: the file to write. It replaces an earlier report.
            overwrite: whether to replace a file of any other kind too.
        """
        with replacing(Path(path).expanduser(), PAGE, overwrite=overwrite) as draft:
            draft.write_text(self.html, encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        return f"Page({self._title!r})"

    def _repr_html_(self) -> str:
        """Embed the page in an iframe, so that its styles and the notebook's do not affect each other."""
        return str(part("frame", self._title, self.html))


def part(name: str, *arguments: object) -> Markup:
    """Render the macro of this name in `parts.html`."""
    return getattr(_TEMPLATES.get_template("parts.html").module, name)(*arguments)


def section(title: str, *parts: Markup) -> Markup:
    return part("section", title, parts)


def details(summary: str, *parts: Markup, folded: bool = True) -> Markup:
    """Render a summary line that shows or hides the parts when it is clicked."""
    return part("details", summary, parts, folded)


def grid(*parts: Markup) -> Markup:
    """Lay the parts out side by side, as far as there is room."""
    return part("grid", parts)


def note(text: str) -> Markup:
    return part("note", text)


def facts(values: Mapping[str, str]) -> Markup:
    return part("facts", values)


def table(frame: pd.DataFrame, formats: Mapping[str, Format] | None = None) -> Markup:
    """Render a table. `formats` has functions that turn a column's values into text. By default numbers are rounded."""
    columns = [map((formats or {}).get(name, _plain), values) for name, values in frame.items()]
    rows = zip(frame.index, zip(*columns, strict=True), strict=True)
    return part("table", frame.index.name or "", list(frame.columns), list(rows))


def money(amount: float) -> str:
    """Format an amount with no currency sign, since btprep does not know the account's currency."""
    return UNDEFINED if pd.isna(amount) else format(amount + 0.0, ",.2f" if abs(amount) < 1e12 else ".3e")


def _plain(value: object) -> str:
    return UNDEFINED if value is None else number(value) if isinstance(value, float) else str(value)
