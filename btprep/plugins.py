"""Encoders that installed packages offer by name, through the entry point group `btprep.encoders`."""

from collections.abc import Iterable
from importlib.metadata import entry_points

from btprep.errors import ConfigError, suggest

GROUP = "btprep.encoders"


def load_encoder(name: str, also_known: Iterable[str] = ()) -> type:
    offered = entry_points(group=GROUP)
    if name not in offered.names:
        hint = suggest(name, [*offered.names, *also_known])
        raise ConfigError(f"No installed package offers an encoder named {name!r}. {hint}")
    entry = offered[name]
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"The encoder {name!r} should be {entry.value}, but importing that failed: {error}. If a module of your "
            f"own is called {entry.module.partition('.')[0]}, it hides the installed one: rename it."
        ) from error


def names_offering(classes: Iterable[type]) -> list[str]:
    """The entry points that give any of `classes`, found without importing any."""
    paths = {f"{cls.__module__}:{cls.__qualname__}" for cls in classes}
    return sorted({entry.name for entry in entry_points(group=GROUP) if entry.value in paths})
