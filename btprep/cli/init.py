"""`btprep init`"""

from pathlib import Path
from typing import Annotated

import typer

from btprep.cli.terminal import say
from btprep.errors import ConfigError
from btprep.files import replacing


def init(
    file: Annotated[Path | None, typer.Argument(help="Where to write it. The default is to print it.")] = None,
) -> None:
    """Write a config file with every setting, its default and what it does."""
    from btprep.config import template

    if file is not None and file.exists():
        raise ConfigError(f"{file} already exists. Name another file, or delete that one first.")
    if file is None:
        print(template(), end="")
        return
    with replacing(file) as draft:
        draft.write_text(template(), encoding="utf-8")
    say(f"Wrote {file}. Use it with: btprep train DATA --config {file}")
