"""What users may rely on. A line of public.txt may be added, and never changed or removed.

To add the new ones: python -m tests.test_public
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pydantic
import typer

from btprep.cli import app
from btprep.config import Config
from btprep.data import ReadOptions
from btprep.envs.settings import EnvSettings

LISTED = Path(__file__).with_name("public.txt")
MODULES = ["btprep", *(f"btprep.{name}" for name in ("layers", "encoders", "replay", "testing", "timers"))]
# The other classes' methods are for btprep's own parts, or are Keras's.
WITH_METHODS = {"Agent", "Audit", "Explanation", "Profile", "Readout", "Result", "SequenceReplay", "Trader", "Verdict"}


def arguments(name, function):
    """A line for each, so that adding one changes no other. Those that may be given by position show their place."""
    given = [x for x in inspect.signature(function).parameters.values() if x.name != "self" and x.kind != x.VAR_KEYWORD]
    for place, x in enumerate(given):
        yield f"{name}({'' if x.kind == x.KEYWORD_ONLY else f'{place}: '}{x.name})"


def described(name, thing):
    yield name
    if not inspect.isclass(thing):
        yield from arguments(name, thing) if callable(thing) else ()
    elif issubclass(thing, pydantic.BaseModel):
        yield from (f"{name}({field})" for field in thing.model_fields)
    elif dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
        yield from (f"{name}.{field}" for field in inspect.signature(thing).parameters)
    elif "__init__" in vars(thing) and thing.__name__ not in ("Trader", "Profile", "Recording"):  # users make none
        yield from arguments(name, thing.__init__)
    if getattr(thing, "__name__", "") in WITH_METHODS:
        for member, value in vars(thing).items():
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                yield from described(f"{name}.{member}", value)


def public_surface():
    for module in map(importlib.import_module, [*MODULES, "btprep.data.synthetic"]):
        for name in module.__all__:
            yield from described(f"{module.__name__.replace('.data', '')}.{name}", getattr(module, name))
    for name, settings in {"config": Config, "read_bars": ReadOptions, "environment": EnvSettings}.items():
        yield from described(name, settings)
    program = typer.main.get_command(app)
    yield from (f"$ btprep {flag}" for option in program.params for flag in option.opts)
    for name, command in program.commands.items():
        yield from (f"$ btprep {name} {flag}" for option in command.params for flag in option.opts)


def test_nothing_public_has_gone_and_nothing_has_become_public_unnoticed():
    assert set(public_surface()) == set(LISTED.read_text().splitlines())


if __name__ == "__main__":
    LISTED.write_text("\n".join(sorted({*public_surface(), *LISTED.read_text().splitlines()})) + "\n")
