"""The report of an agent's backtest."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from markupsafe import Markup

from btprep.data.aligning import Bars
from btprep.evaluation import Result
from btprep.evaluation.verdict import judge
from btprep.evaluation.wording import by_symbol, events, extent, overview
from btprep.reports import learning, page, sections, trading
from btprep.settings import Settings

if TYPE_CHECKING:
    from btprep.agent import Agent

MOST_NAMES = 40


def report(agent: "Agent", bars: Bars, history: Bars | None = None) -> page.Page:
    """Backtest the agent, and lay out what happened as one page."""
    return page_of(agent, agent.backtest(bars, history), bars, history)


def page_of(
    agent: "Agent",
    found: Result | dict[str, Result],
    bars: Bars,
    history: Bars | None,
    title: str = "Backtest",
    files: Sequence[str] = (),
) -> page.Page:
    """`found` is the agent's backtest of those bars."""
    results = by_symbol(found)
    parts = [
        sections.banner(judge(list(results.values())), *map(page.note, events(results))),
        *([_instruments(found)] if isinstance(found, dict) else _one_account(found)),
        learning.curves(agent),
        learning.features(agent, results, bars, history),
        _settings(agent, bars, files),
    ]
    return page.Page(title, extent(results), parts)


def _one_account(result: Result) -> list[Markup]:
    shown = sections.equity, sections.statistics, trading.prices, trading.trades, trading.costs
    return [section(result) for section in shown]


def _instruments(results: dict[str, Result]) -> Markup:
    charted = list(results)[: trading.MOST_ASSETS]
    remark = "Each is traded in an account of its own. Of many with no edge, as many as 1 in 20 may seem to have one."
    if len(charted) < len(results):
        remark += f" The first {len(charted)} have charts. To see another's, make a report of it alone."
    table = overview(results).rename(columns=str.capitalize)
    each = [page.details(symbol, *_one_account(results[symbol]), folded=symbol != charted[0]) for symbol in charted]
    return page.section("Instruments", page.table(table), page.note(remark), *each)


def _settings(agent: "Agent", bars: Bars, files: Sequence[str]) -> Markup:
    frames = bars.values() if isinstance(bars, Mapping) else [bars]
    columns = dict.fromkeys(name for frame in frames for name in frame)
    facts = {
        "Files": _listed(files),
        "Columns": _listed(list(columns)),
        "Market": _changes(agent.market, always={"positions", "fee"}),
        "Policy": f"{type(agent.policy).__name__}, {agent.policy.count_params():,} weights",
        "Learner": f"{type(agent.algorithm).__name__}, {_changes(agent.algorithm, always=set()) or 'as by default'}",
        "Training": f"{agent.steps:,} steps, seed {agent.seed}",
    }
    return page.section("Settings", page.part("settings", {name: text for name, text in facts.items() if text}))


def _changes(settings: Settings, always: set[str]) -> str:
    """Those that differ from the defaults."""
    stock = next(kind for kind in type(settings).__mro__ if kind.__module__.startswith("btprep."))
    given, usual = (x.model_dump(mode="json") for x in (settings, stock()))
    return ", ".join(f"{name} = {x}" for name, x in given.items() if name in always or x != usual.get(name))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(map(str, names[:MOST_NAMES])) + more
