"""btprep's errors and warning, and helpers for their messages. Each message names the cause and the way out."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable

__all__ = ["BtprepError", "BtprepWarning", "ConfigError", "DataError", "RunError", "TrainingError"]


class BtprepError(Exception):
    """The base of btprep's errors: a fault that the user can mend. A command prints it and exits with status 2."""


class ConfigError(BtprepError, ValueError):
    """Raised for a setting, a feature expression or a part of the model that is not usable."""


class DataError(BtprepError, ValueError):
    """Raised for bars that cannot be read, make no sense or are too few."""


class RunError(BtprepError):
    """Raised for a run, a state or a sweep that cannot be saved, loaded or used as asked."""


class TrainingError(BtprepError):
    """Raised when training cannot go on. The agent is as it was after its last whole round."""


class BtprepWarning(UserWarning):
    """A warning that work goes on, but perhaps not as the user meant."""


def warn(message: str) -> None:
    """Give a `BtprepWarning` at the line that called into btprep, however deep the check lies."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    depth = max(level for level, name in enumerate(modules, 1) if name.partition(".")[0] == "btprep")
    warnings.warn(message, BtprepWarning, stacklevel=depth + 1)


def suggest(name: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Return a sentence that suggests the nearest of the `known` names, or lists them all if none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(map(spell, names))}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(text: object, limit: int = 80) -> str:
    """Put a user's text in quotes, cut to `limit` characters and with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(names: list[str], limit: int = 12) -> str:
    shown = ", ".join(quoted(name, 40) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def first_cause(error: BaseException) -> str:
    """Return the first sentence of the innermost error. Keras wraps it once for each layer, with a page of config."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error).strip().replace("\n", " ").partition(". ")[0][:300].rstrip(".") + "."
