"""Parts chosen by name: from a Python file that the user points to, or from an installed package's entry points."""

import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from btprep.errors import ConfigError, suggest

GROUPS = {
    "encoder": "btprep.encoders",
    "preprocessor": "btprep.preprocessors",
    "cross_asset": "btprep.cross_asset",
    "policy": "btprep.policies",
    "algorithm": "btprep.algorithms",
}

Named = Mapping[str, Callable[..., Any]]


def find(role: str, name: str, known: Named) -> Callable[..., Any]:
    """Return the `role` called `name`, from the `known` ones or else from an entry point."""
    if name in known:
        return known[name]
    offered = entry_points(group=GROUPS[role])
    if name not in offered.names:
        raise ConfigError(
            f"There is no {role} named {name!r}. {suggest(name, [*known, *offered.names], repr)} "
            "Install the package that offers it, or if it is your own, pass its file with --code."
        )
    _refuse_clash(offered[name])
    return offered[name].load()


def names_offering(classes: Iterable[type]) -> dict[str, list[str]]:
    """Return, by role, the names of the entry points that give any of `classes`, without importing them."""
    paths = {f"{kind.__module__}:{kind.__qualname__}" for kind in classes}
    found = {role: {x.name for x in entry_points(group=group) if x.value in paths} for role, group in GROUPS.items()}
    return {role: sorted(names) for role, names in found.items() if names}


def run_file(path: Path) -> Named:
    """Run a Python file, and return the classes and functions that it defines or imports."""
    if not path.is_file():
        raise ConfigError(f"There is no Python file {path}. --code takes the file that defines your classes.")
    # Let the file import its neighbours. Its folder comes last, so it hides no installed package.
    sys.path.append(str(path.parent.absolute()))
    return {name: x for name, x in runpy.run_path(str(path)).items() if callable(x) and not name.startswith("_")}


def _refuse_clash(entry: EntryPoint) -> None:
    """Raise if the user's own module shadows the entry point's package. Check first, or that code would run."""
    package, _, inside = entry.module.partition(".")
    spec = find_spec(package)
    if spec and inside and not PathFinder.find_spec(inside.partition(".")[0], spec.submodule_search_locations or []):
        raise ConfigError(
            f"{entry.name!r} lives in the installed package {package!r}, but {spec.origin or package} has the same "
            "name and hides it. Rename that, or run from another folder."
        )
