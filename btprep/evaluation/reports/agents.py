"""The report of an agent's backtest, with how it learnt and what it was shown."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.ticker import EngFormatter, MaxNLocator

from btprep._runtime.settings import Settings
from btprep.data.instruments import Bars, as_instruments
from btprep.evaluation import Result
from btprep.evaluation.reports import charts, page, sections
from btprep.evaluation.verdict import judge
from btprep.evaluation.wording import by_symbol, events, extent, overview, time_format

if TYPE_CHECKING:
    from btprep.agent import Agent
    from btprep.strategies.policies import Stream

MOST_NAMES = 40

RECENT_BARS, MOST_CHANNELS = 250, 24
CURVES = {  # the rest are folded away
    "reward": "Reward for each step",
    "traded": "Share of steps with a trade",
    "entropy": "Entropy of the decisions",
}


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
        curves(agent),
        features(agent, results, bars, history),
        _settings(agent, bars, files),
    ]
    return page.Page(title, extent(results), parts)


def _one_account(result: Result) -> list[Markup]:
    shown = sections.equity, sections.statistics, sections.prices, sections.trades, sections.costs
    return [section(result) for section in shown]


def _instruments(results: dict[str, Result]) -> Markup:
    charted = list(results)[: sections.MOST_ASSETS]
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


def curves(agent: "Agent") -> Markup:
    curve, checks = agent.learning_curve, agent.validation_curve
    if not len(curve):
        return page.section("Learning curves", page.note("The agent has not been trained."))
    main = [_curve(caption, curve[name]) for name, caption in CURVES.items() if name in curve]
    if len(checks):
        main.insert(0, _curve("Return on the validation bars", checks, percent=True))
    rest = [_curve(name, x) for name, x in curve.items() if name not in CURVES and x.nunique() > 1]
    remark = page.note("By steps of training. Rewards are from the training bars, with the agent still exploring.")
    more = [page.details("Losses, and other measures", page.grid(*rest))] if rest else []
    return page.section("Learning curves", page.grid(*main), remark, *more)


def features(agent: "Agent", results: dict[str, Result], bars: Bars, history: Bars | None) -> Markup:
    """Over the last bars of one instrument, where single bars can be told apart."""
    symbol, view = _view_of_one(agent, bars, history)
    tested = len(view.loc[min(result.frame.index[0] for result in results.values()) :])
    rows, streams = min(RECENT_BARS, tested, len(view) - agent.policy.warmup), agent.policy.market_streams()
    parts = []
    for name, stream in streams.items():
        shown = _encoder_input(stream, view, rows)
        if len(streams) > 1:
            parts.append(page.part("heading", name))
        parts.append(page.grid(*(_channel(label, x) for label, x in shown.iloc[:, :MOST_CHANNELS].items())))
        if shown.shape[1] > MOST_CHANNELS:
            parts.append(page.note(f"These are the first {MOST_CHANNELS} of {shown.shape[1]:,} channels."))
    where = f"The last {rows:,} bars{f' of {symbol}' if symbol else ''}, to {time_format(view.index)(view.index[-1])}."
    return page.section("Features, as the encoder saw them", *parts, page.note(where))


def _view_of_one(agent: "Agent", bars: Bars, history: Bars | None) -> tuple[str, pd.DataFrame]:
    """The instrument whose bars end last, and what its features read."""
    from btprep.simulation.cache import panels_for  # here, so that other pages can be made without TensorFlow

    earlier = {} if history is None or not len(history) else as_instruments(history)
    series = {symbol: pd.concat([earlier.get(symbol), x]) for symbol, x in as_instruments(bars).items()}
    views = {
        symbol: view.loc[: panel.instruments[symbol].index[-1]]
        for panel in panels_for(agent.policy, agent.market, series)
        for symbol, view in zip(panel.instruments, panel.views, strict=False)  # a pair has one view
        if len(view)
    }
    symbol = max(views, key=lambda x: (len(views[x]) > agent.policy.warmup, views[x].index[-1]))
    return symbol, views[symbol]


def _encoder_input(stream: "Stream", view: pd.DataFrame, rows: int) -> pd.DataFrame:
    from btprep.layers import compute_features

    channels = compute_features(view, stream.features).tail(stream.plan.lookback + rows)
    if stream.preprocessor is None:
        return channels
    output = np.asarray(stream.preprocessor(np.nan_to_num(channels.to_numpy())[None], training=False))[0]
    return pd.DataFrame(output, channels.index).tail(rows).add_prefix("preprocessor, channel ")


def _curve(caption: str, values: pd.Series, percent: bool = False) -> Markup:
    """A long one is noisy, so its running mean is drawn over it."""
    values = values.dropna()
    with charts.chart(caption, height=1.8, width=charts.NARROW) as chart:
        (axes,) = chart.axes
        charts.line(axes, values, color=charts.AGENT, alpha=0.25, linewidth=0.8)
        smooth = values.rolling(1 + len(values) // 30, center=True, min_periods=1).mean()
        charts.line(axes, smooth, color=charts.AGENT, marker="." if len(values) < 30 else "")
        axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
        axes.margins(x=0.02)
        if percent:
            charts.as_percent(axes)
    return chart.html


def _channel(name: str, values: pd.Series) -> Markup:
    with charts.chart(name, height=1.2, width=charts.NARROW) as chart:
        (axes,) = chart.axes
        charts.line(axes, values.reset_index(drop=True), color=charts.AGENT, linewidth=0.8)
        axes.set_xticks([])
    return chart.html
