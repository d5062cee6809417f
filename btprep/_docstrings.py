"""Copies the descriptions of settings into docstrings, so that `help` shows what `btprep init` and `--help` do."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Kind = TypeVar("Kind", bound=type[BaseModel])
Function = TypeVar("Function", bound=Callable)

EXAMPLE = "\n\nExample:\n"
WIDTH = 112  # `help` indents a class's text by eight


def lists_its_fields(kind: Kind) -> Kind:
    """Decorate a class of settings, to add an "Args" section of its fields to its docstring.

    Its signature loses its types, in which pydantic's validators would fill the first screen of `help`.
    """
    kind.__doc__ = _with_section(kind.__doc__, "Args", kind)
    parameters = inspect.signature(kind).parameters.values()
    kind.__signature__ = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return kind


def lists_options(kind: type[BaseModel]) -> Callable[[Function], Function]:
    """Decorate a function whose keywords are the fields of `kind`, to add a section of them to its docstring."""

    def decorate(function: Function) -> Function:
        function.__doc__ = _with_section(function.__doc__, "Keyword Args", kind)
        return function

    return decorate


def _with_section(docstring: str | None, heading: str, kind: type[BaseModel]) -> str:
    text, *example = inspect.cleandoc(docstring or "").partition(EXAMPLE)
    entries = (_entry(name, field) for name, field in kind.model_fields.items())
    return "\n".join([text, "", f"{heading}:", *entries]) + "".join(example)


def _entry(name: str, field: FieldInfo) -> str:
    default = "" if field.is_required() or field.default is None else f" Default: `{field.default!r}`."
    text = f"{name}: {' '.join((field.description or '').split())}{default}"
    return textwrap.fill(text, WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)
