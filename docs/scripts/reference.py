"""A Griffe extension that makes the API reference show what `help` does, where the source alone says less."""

import inspect
import pkgutil
import re
import textwrap
from typing import Any

import griffe

EXAMPLE = re.compile(r"(?<=^Example:\n)(?:(?: {4}.*)?(?:\n|\Z))+", re.MULTILINE)
SETTINGS = "btprep._runtime.settings.Settings"


class AsInHelp(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if not cls.docstring:
            return
        constructor = cls.all_members.get("__init__")
        if SETTINGS in (base.path for base in cls.mro()):
            kind = pkgutil.resolve_name(cls.path)
            cls.docstring.value = inspect.getdoc(kind)
            cls.set_member("__init__", _constructor(kind))
        elif constructor and constructor.inherited and constructor.docstring:  # as a layer's `period` is
            text, *example = cls.docstring.value.partition("\n\nExample:")
            arguments = constructor.docstring.value.partition("\n\n")[2]
            cls.docstring.value = f"{text}\n\n{arguments}{''.join(example)}"
        _fence_example(cls.docstring)

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        if any(each.callable_path.endswith(".lists_options") for each in func.decorators):
            func.docstring.value = inspect.getdoc(pkgutil.resolve_name(func.path))
        if func.docstring:
            _fence_example(func.docstring)


def _constructor(kind: type) -> griffe.Function:
    """The constructor that pydantic makes of a class's fields."""
    parameters = (
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in inspect.signature(kind).parameters.values()
    )
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


def _fence_example(docstring: griffe.Docstring) -> None:
    def fenced(code: re.Match) -> str:
        return textwrap.indent(f"```python\n{textwrap.dedent(code[0]).rstrip()}\n```\n", " " * 4)

    docstring.value = EXAMPLE.sub(fenced, docstring.value)
