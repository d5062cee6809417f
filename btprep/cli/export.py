"""`btprep export`"""

from pathlib import Path
from typing import Annotated

import typer

from btprep.cli.arguments import Code, Run, Symbols, split_symbols
from btprep.cli.loading import load_agent
from btprep.cli.terminal import say


def export(
    run: Run,
    out: Annotated[Path | None, typer.Option(help="The folder to write.", show_default="RUN/export")] = None,
    symbols: Symbols = None,
    code: Code = None,
) -> None:
    """Write a SavedModel, from raw bars to a decision, that runs with TensorFlow alone."""
    from btprep.runs import require_run

    require_run(run)
    out = out or run / "export"
    load_agent(run, code).export(out, symbols=split_symbols(symbols))
    say(f"Saved the model in {out}. Open it with tf.saved_model.load.")
