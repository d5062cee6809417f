"""The flags of every command that reads price files: one for each of the reader's options."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from btprep.data.options import ReadOptions


def with_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's parameter `reading` with flags. It receives those that the user gave, as a dict."""
    signature = inspect.signature(command, eval_str=True)
    own = [parameter for name, parameter in signature.parameters.items() if name != "reading"]
    parameters = own + [_flag(name, field) for name, field in ReadOptions.model_fields.items()]

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        flags = {name: arguments.pop(name, None) for name in ReadOptions.model_fields}
        given = {name: value for name, value in flags.items() if value is not None}
        command(**arguments, reading=ReadOptions(**given).model_dump(include=set(given)))

    with_flags.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text for ReadOptions to check, so a mistake gets the same message as in Python or a config."""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    flag = typer.Option(
        help=field.description, metavar="|".join(choices) or None, show_default=False, rich_help_panel="Reading files"
    )
    kind = bool | None if field.annotation is bool else str | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, flag])
