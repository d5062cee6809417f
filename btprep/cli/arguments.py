"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(help="The folder of a trained agent.")]
Data = Annotated[list[str], typer.Argument(help="Price files, folders or patterns.")]
DataOrSynthetic = Annotated[
    list[str] | None, typer.Argument(help="Price files, folders or patterns.", show_default="a synthetic market")
]
ConfigFile = Annotated[Path | None, typer.Option(help="A TOML file of settings, as `btprep init` writes.")]
Start = Annotated[str | None, typer.Option(help="The date to trade from. Earlier bars are history.")]
Symbols = Annotated[str | None, typer.Option(help="Which of several instruments to trade, as in eth,btc.")]
Code = Annotated[Path | None, typer.Option(help="A Python file to run, with your own encoders, policies or layers.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def split_symbols(text: str | None) -> list[str] | None:
    return None if text is None else [symbol.strip() for symbol in text.split(",") if symbol.strip()]
