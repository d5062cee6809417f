"""The report of an agent's backtest, which adds its learning curves and features to a result's report."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup
from matplotlib.ticker import EngFormatter, MaxNLocator

from btprep.data.instruments import Bars, Universe, as_instruments, by_symbol, of_symbol
from btprep.errors import ConfigError
from btprep.evaluation import Result
from btprep.evaluation.backtest import Backtester
from btprep.evaluation.baselines import Comparison, compare_each
from btprep.evaluation.explanation import MAX_BARS, MAX_CURVES, Explanation, draw_importance, draw_response, explain
from btprep.evaluation.overfitting import in_sample, side_by_side
from btprep.evaluation.reports import charts, page, sections
from btprep.evaluation.reports.sections import one_account
from btprep.evaluation.result import overview, remarks
from btprep.evaluation.statistics import Prices
from btprep.evaluation.verdict import judge
from btprep.evaluation.wording import number, time_format, with_commas
from btprep.market.panels import universe_of
from btprep.simulation.cache import panels_for

MAX_NAMES = 40
BARS_EXPLAINED = 100_000  # over all features and accounts

RECENT_BARS, MAX_CHANNELS = 250, 24
CURVES = {  # the rest are folded away
    "held_out_sharpe": "Sharpe ratio on the held-out blocks",
    "reward": "Reward for each step",
    "traded": "Fraction of steps with a trade",
    "entropy": "Entropy of the decisions",
}


class Subject(NamedTuple):
    """The facts about an agent that its report shows."""

    backtester: Backtester
    learning_curve: pd.DataFrame
    validation_curve: pd.Series
    learns: bool  # it learns by acting, and so has learning curves and an encoder
    facts: Mapping[str, str]  # more lines for its table of settings


def page_of(
    agent: Subject,
    found: Result | dict[str, Result],
    bars: Bars,
    history: Bars | None,
    title: str = "Backtest",
    files: Sequence[str] = (),
    baselines: Mapping[str, Any] | None = None,
    benchmark: Prices | None = None,
) -> page.Page:
    """Build the page for an agent's backtest of `bars`, whose outcome is `found`."""
    results, compared = by_symbol(found), compare_each(found, baselines, benchmark)
    parts = [
        sections.banner(judge(list(results.values())), *map(page.note, remarks(results))),
        *([_instruments(found, compared)] if isinstance(found, dict) else one_account(found, *compared.values())),
        _training_and_test(in_sample(agent.backtester, history), results),
        _learning_curves(agent),
        _explanation(_explained(agent, results, bars, history)),
        _features(agent, results, bars, history),
        _settings(agent, bars, files),
    ]
    return page.Page(title, sections.subtitle(results), parts)


def _instruments(results: dict[str, Result], compared: dict[str, Comparison]) -> Markup:
    charted = list(results)[: sections.MAX_ASSETS]
    remark = "Each is traded in an account of its own. Of many with no edge, as many as 1 in 20 may seem to have one."
    if len(charted) < len(results):
        remark += f" The first {len(charted)} have charts. To see another's, make a report of it alone."
    table = sections.as_headings(overview(results, compared), compared[charted[0]])
    each = [page.details(x, *one_account(results[x], compared[x]), folded=x != charted[0]) for x in charted]
    return page.section("Instruments", page.table(table), page.note(remark), *each)


def _training_and_test(training: Mapping[str, Result], results: Mapping[str, Result]) -> Markup:
    if not training:
        return Markup()
    remark = "The training figures are from bars that the agent has learnt from. Only the test says what it is worth."
    table = side_by_side(training, results).rename(index=str.capitalize, columns=str.capitalize)
    return page.section("Training and test", page.table(table), page.note(remark))


def _explained(agent: Subject, results: dict[str, Result], bars: Bars, history: Bars | None) -> Explanation | None:
    """Explain the agent on few enough bars that the report stays quick, or return None if that is not possible."""
    count = sum(len(x.explained.expressions) for x in agent.backtester.strategy.inputs.values() if x.explained)
    if count and any(len(result.trades) for result in results.values()):
        rows = max(BARS_EXPLAINED // (count * len(results)), 1000)
        with suppress(ConfigError):  # a model whose features cannot be reached still has its report
            return explain(agent.backtester, as_instruments(bars), history, repeats=2, most_bars=rows)
    return None


def _explanation(found: Explanation | None) -> Markup:
    if found is None:
        return Markup()
    height = 0.8 + 0.22 * min(len(found.importance), MAX_BARS)
    with charts.chart("How much the result depends on each feature", height=height) as importance:
        draw_importance(importance.axes[0], found.importance, color=charts.AGENT)
    responses = []
    for name in found.importance.index[:MAX_CURVES]:
        with charts.chart(name, height=1.8, width=charts.NARROW) as chart:
            draw_response(chart.axes[0], found.responses[name])
            chart.axes[0].margins(x=0.03)
        responses.append(chart.html)
    remark = (
        f"With nothing shuffled, the Sharpe ratio of the bars used here is {number(found.sharpe)}. A small fall, or a "
        "rise, may be luck. The small charts give the mean target at each tenth of a feature's values."
    )
    return page.section("What it depends on", importance.html, page.grid(*responses), page.note(remark))


def _settings(agent: Subject, bars: Bars, files: Sequence[str]) -> Markup:
    frames = bars.values() if isinstance(bars, Mapping) else [bars]
    columns = dict.fromkeys(str(name) for frame in frames for name in frame)
    facts = {
        "Files": with_commas([str(file) for file in files], MAX_NAMES),
        "Columns": with_commas(list(columns), MAX_NAMES),
        "Market": sections.changes(agent.backtester.market, always={"positions", "fee"}),
        **agent.facts,
    }
    return page.section("Settings", page.part("settings", {name: text for name, text in facts.items() if text}))


def _learning_curves(agent: Subject) -> Markup:
    curve, checks = agent.learning_curve, agent.validation_curve
    if not agent.learns:
        return Markup()
    if not len(curve):
        return page.section("Learning curves", page.note("The agent has not been trained."))
    main = [_curve(caption, curve[name]) for name, caption in CURVES.items() if name in curve]
    if len(checks):
        main.insert(0, _curve("Return on the validation bars", checks, percent=True))
    rest = [_curve(name, x) for name, x in curve.items() if name not in CURVES and x.nunique() > 1]
    remark = page.note("By steps of training. Rewards are from the training bars, and include any exploring.")
    more = [page.details("Losses, and other measures", page.grid(*rest))] if rest else []
    return page.section("Learning curves", page.grid(*main), remark, *more)


def _features(agent: Subject, results: dict[str, Result], bars: Bars, history: Bars | None) -> Markup:
    """Chart the features over the last bars of one instrument, few enough that single bars can be told apart."""
    symbol, universe = _one_to_show(agent.backtester, bars, history)
    strategy, frame = agent.backtester.strategy, universe.frames[symbol]
    tested = len(frame.loc[min(result.frame.index[0] for result in results.values()) :])
    rows = min(RECENT_BARS, tested, len(frame) - strategy.warmup)
    parts, streams = [], strategy.features_shown(universe, symbol, rows)
    for name, shown in streams.items():
        if len(streams) > 1:
            parts.append(page.part("heading", name))
        parts.append(page.grid(*(_channel(label, x) for label, x in shown.iloc[:, :MAX_CHANNELS].items())))
        if shown.shape[1] > MAX_CHANNELS:
            parts.append(page.note(f"These are the first {MAX_CHANNELS} of {shown.shape[1]:,} channels."))
    where = f"The last {rows:,} bars{of_symbol(symbol)}, to {time_format(frame.index)(frame.index[-1])}."
    return page.section("Features, as the encoder saw them" if agent.learns else "Features", *parts, page.note(where))


def _one_to_show(backtester: Backtester, bars: Bars, history: Bars | None) -> tuple[str, Universe]:
    """Pick the instrument whose bars end last, and return it with the features' inputs up to that time."""
    strategy, series = backtester.strategy, backtester.joined(as_instruments(bars), history)
    universe = universe_of(panels_for(strategy, backtester.market, series))
    own = {symbol: x.loc[: series[symbol].index[-1]] for symbol, x in universe.frames.items() if len(x)}
    symbol = max(own, key=lambda x: (len(own[x]) > strategy.warmup, own[x].index[-1]))
    return symbol, universe.map(lambda _, frame: frame.loc[: own[symbol].index[-1]])


def _curve(caption: str, values: pd.Series, percent: bool = False) -> Markup:
    """Draw a small chart of a learning curve. A long curve is noisy, so its moving average is drawn over it."""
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
