"""What users may rely on. A line of public.txt may be added, and never changed or removed.

To add the new ones: python -m tests.test_public
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pydantic
import typer

import btprep as bp
from btprep._runtime.settings import arguments_of
from btprep.cli import app
from btprep.config import Config
from btprep.data import ReadOptions
from btprep.envs.settings import EnvSettings
from btprep.layers.base import STOCK
from btprep.layers.expressions.syntax import _arguments

LISTED = Path(__file__).with_name("public.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "api"
MODULES = ["btprep", *(f"btprep.{name}" for name in ("layers", "encoders", "replay", "testing", "timers"))]
# All of these classes' methods are public. Of any other, only the members that the API reference shows are.
WITH_METHODS = {"Agent", "Audit", "Explanation", "Profile", "Readout", "Result", "SequenceReplay", "Trader", "Verdict"}


def arguments(name, function):
    """A line for each, so that adding one changes no other. Those that may be given by position show their place."""
    given = [x for x in inspect.signature(function).parameters.values() if x.name != "self" and x.kind != x.VAR_KEYWORD]
    for place, x in enumerate(given):
        yield f"{name}({'' if x.kind == x.KEYWORD_ONLY else f'{place}: '}{x.name})"


def is_ours(function):
    return getattr(function, "__module__", "").startswith("btprep.")


def described(name, thing):
    yield name
    if not inspect.isclass(thing):
        yield from arguments(name, thing) if callable(thing) else ()
    elif issubclass(thing, pydantic.BaseModel):
        yield from (f"{name}({field})" for field in thing.model_fields)
    elif dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
        yield from (f"{name}.{field}" for field in inspect.signature(thing).parameters)
    elif is_ours(thing.__init__) and thing.__name__ not in ("Trader", "Profile", "Recording"):  # users make none
        yield from arguments(name, thing.__init__)
        if issubclass(thing, bp.Policy):  # each hands its other keywords on to its base
            own = inspect.signature(thing.__init__).parameters
            yield from (f"{name}({keyword})" for keyword in arguments_of(thing) if keyword not in own)
    if getattr(thing, "__name__", "") in WITH_METHODS:
        for member, value in vars(thing).items():
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                yield from described(f"{name}.{member}", value)


def documented_members():
    """The members that the API reference lists, such as the hooks of a subclass and a sweep's tables."""
    text = "\n".join(page.read_text() for page in REFERENCE.glob("*.md"))
    for path, members in re.findall(r"^::: (\S+)\n(?: .*\n)*? +members: \[(.*)]", text, re.MULTILINE):
        kind = pkgutil.resolve_name(path)
        homes = [home for home in MODULES if kind.__name__ in importlib.import_module(home).__all__]
        for member in members.split(", "):
            yield from described(".".join([*homes[:1], kind.__name__, member]), getattr(kind, member, None))


def expression_functions():
    """A function's series come first, then its arguments. A part is picked as in `macd(close).signal`."""
    for function, kind in STOCK.items():
        name, series = f"expression {function}", 0 if kind.columns else kind.arity
        yield f"{name} of {series} series"
        yield from (f"{name}({place}: {x})" for place, x in enumerate(_arguments(kind).parameters, series))
        yield from (f"{name}().{part}" for part in kind.parts)


def public_surface():
    yield from documented_members()
    yield from expression_functions()
    yield from (f"btprep.AgentStrategy({name})" for name in bp.AgentStrategy.params._getkeys())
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
