"""The arguments and flags that several commands take."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperArgument, TyperCommand, TyperGroup

from btprep._runtime.settings import DEFAULT_STEPS
from btprep.data.io.options import ReadOptions

USUAL_STEPS = f"{DEFAULT_STEPS}; for direct, no cap"
DATA_HELP = "Price files, folders or patterns."

Run = Annotated[Path, typer.Argument(help="The folder of a trained agent.")]
Data = Annotated[list[str], typer.Argument(help=DATA_HELP)]
DataOrSynthetic = Annotated[list[str] | None, typer.Argument(help=DATA_HELP, show_default="a synthetic market")]
ConfigFile = Annotated[Path | None, typer.Option(help="A TOML file of settings, as `btprep init` writes.")]
Start = Annotated[str | None, typer.Option(help="The date to trade from. Earlier bars are history.")]
Symbols = Annotated[str | None, typer.Option(help="Which of several instruments to trade, as in eth,btc.")]
Code = Annotated[Path | None, typer.Option(help="A Python file to run, with your own encoders, policies or layers.")]
Fee = Annotated[
    float | None, typer.Option(help="The commission, as a fraction of each fill's value: 0.0005 is 5 basis points.")
]
AlgorithmName = Annotated[
    str | None,
    typer.Option(
        help="The learner: ppo, vtrace, dqn, or direct, which suits faint edges and stops by itself.",
        show_default="direct; ppo with [workers] or another reward",
    ),
]
Trials = Annotated[
    int,
    typer.Option(
        min=1, max=1_000_000, help="How many strategies you tried on these bars. The verdict allows for them."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


class Command(TyperCommand):
    """A command whose help shows no Python type beside an argument, or beside a flag that takes no value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
            elif isinstance(parameter, TyperArgument):  # whose metavar would replace its name, and not its type
                setattr(parameter, "display_type_rich", lambda ctx: None)  # noqa: B010
        return parameters


class Group(TyperGroup, Command):
    """The `btprep` command itself, which has the others under it."""


def rule_table(expression: str | None) -> dict[str, str] | None:
    """Return the config's [policy] table that --rule stands for."""
    return None if expression is None else {"name": "rule", "expression": expression}


def split_symbols(text: str | None) -> list[str] | None:
    return None if text is None else [symbol.strip() for symbol in text.split(",") if symbol.strip()]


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
    """Make the flag for one reading option.

    Values stay text for ReadOptions to check, so a mistake gets the same message as in Python or a config.
    """
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    flag = typer.Option(
        help=field.description, metavar="|".join(choices) or None, show_default=False, rich_help_panel="Reading files"
    )
    kind = bool | None if bool in (field.annotation, *get_args(field.annotation)) else str | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, flag])
