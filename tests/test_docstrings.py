"""Every public name says what it does, takes and returns, both in `help` and in the API reference."""

import inspect
import pkgutil
import pydoc
import re
import textwrap
from pathlib import Path

import pytest

import btprep as bp
from btprep.data import ReadOptions

API = Path(__file__).parents[1] / "docs" / "api"
PUBLIC = re.findall(r"^btprep\.[\w.]+$", Path(__file__).with_name("public.txt").read_text(), re.MULTILINE)
WITH_EXAMPLES = "Agent Agent.fit Agent.backtest Agent.live Direct Market PPO RecurrentPolicy Result Rule Trader"
WITH_EXAMPLES += " backtest load read_bars split sweep"
NOT_MADE_BY_USERS = "Page", "Sweep", "Trader"
INCOMPLETE = "btprep.compute_features", "btprep.layers.Features"


def in_the_reference():
    text = "\n".join(page.read_text() for page in sorted(API.glob("*.md")))
    for name, members in re.findall(r"^::: (\S+)(?:\n +options:\n +members: \[(.*)\])?", text, re.MULTILINE):
        yield name
        yield from (f"{name}.{member}" for member in re.findall(r"\w+", members))


NAMES = list(in_the_reference())


def find(name):
    return pkgutil.resolve_name(name.replace("btprep.", "btprep:", 1) if name in PUBLIC else name)


def section(docstring, heading):
    found = re.search(
        rf"^(?:{heading}):\n((?:(?: {{4}}.*)?(?:\n|\Z))+)", inspect.cleandoc(docstring or ""), re.MULTILINE
    )
    return textwrap.dedent(found[1]) if found else ""


def described(docstring, heading="Args|Attributes"):
    return set(re.findall(r"^\**(\w+): \S", section(docstring, heading), re.MULTILINE))


def parameters(thing):
    """Those that a user gives. What a layer passes on to Keras is Keras's to describe."""
    return set(inspect.signature(thing).parameters) - {"self", "args", "kwargs"}


def faults(name):
    thing = find(name)
    if not thing.__doc__:
        yield "has no docstring"
    elif inspect.isfunction(thing):
        if unlike := parameters(thing) ^ described(thing.__doc__):
            yield f"has Args that differ from its signature: {unlike}"
        gives = inspect.signature(thing).return_annotation
        if gives is not None and "Iterator[None]" not in str(gives) and not section(thing.__doc__, "Returns|Yields"):
            yield "does not say what it returns"
    elif inspect.isclass(thing) and not issubclass(thing, Exception) and thing.__name__ not in NOT_MADE_BY_USERS:
        maker = thing if hasattr(thing, "model_fields") or hasattr(thing, "_fields") else thing.__init__
        maker_is_bps = thing is not bp.AgentStrategy  # backtrader makes that one of its `params`
        wanted = parameters(maker) if maker_is_bps else set(thing.params._getkeys())
        inherited = described(bp.Policy.__doc__) if thing is bp.FeedForwardPolicy else described(maker.__doc__)
        if missing := wanted - described(thing.__doc__) - inherited:
            yield f"does not describe {missing}"


def test_the_reference_has_every_public_name():
    fields = {f"{name}.{x}" for name in NAMES for x in described(find(name).__doc__)}
    assert set(PUBLIC) - {"btprep.layers.compute_features"} - set(NAMES) - fields == set()


def test_every_name_in_the_reference_says_what_it_does_takes_and_returns():
    assert [f"{name} {fault}" for name in NAMES if not name.startswith(INCOMPLETE) for fault in faults(name)] == []


def test_the_main_names_have_an_example():
    assert [name for name in WITH_EXAMPLES.split() if not section(find(f"btprep.{name}").__doc__, "Example")] == []


def test_help_gives_each_setting_with_its_default_and_none_of_pydantics_workings():
    text = " ".join(pydoc.render_doc(bp.Market, renderer=pydoc.plaintext).partition("Method resolution")[0].split())
    assert "cash: The equity at the start. Default: `100000.0`." in text
    assert "Annotated" not in text
    assert described(bp.read_bars.__doc__, "Keyword Args") == set(ReadOptions.model_fields)


@pytest.mark.slow
def test_the_examples_run(from_wheel):
    start = re.findall(r"```python\n(.*?)```", (API / "index.md").read_text(), re.DOTALL)[0]
    examples = filter(None, (section(find(name).__doc__, "Example") for name in NAMES))
    runs = [f"exec({example!r}, dict(globals()))" for example in examples]
    assert from_wheel("python", "-c", "\n".join([start, "import btprep", "bars.to_csv('prices.csv')", *runs]))
