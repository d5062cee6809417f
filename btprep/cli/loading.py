"""Loads TensorFlow, the user's code and a saved agent. A command does so last, so that a mistake is reported sooner."""

import gc
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from btprep._runtime.plugins import Named, run_file

if TYPE_CHECKING:
    from btprep.agent import Agent


def load_agent(run: Path, code: Path | None) -> "Agent":
    own = load_code(code)
    from btprep.agent import load

    return load(run, own)


def load_code(path: Path | None) -> Named:
    """Import TensorFlow, then run the user's file, if there is one, and return what it defines.

    The garbage collector is off during the import. TensorFlow makes a million lasting objects, and searching them over
    and over is a fifth of its time.
    """
    if "tensorflow" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("btprep.agent")
            gc.freeze()
        finally:
            gc.enable()
    return run_file(path) if path else {}
