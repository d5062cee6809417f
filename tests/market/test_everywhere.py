"""Orders and sizing are written once, and hold in every loop."""

import functools
import json

import backtrader as bt
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.data.calendar import epoch_seconds
from tests.cli.commands import btprep
from tests.helpers import small_agent
from tests.market.markets import REAL, THREE, held, ohlc

BARS = REAL[:260].assign(volume=np.where(np.arange(260) % 9, 1.0, 0))
MARKET = bp.Market(
    intrabar=True,
    stop_loss="0.7 * atr(5) / close",
    trailing_stop=0.012,
    take_profit="atr(5) / close",
    limit_offset=0.001,
    maker_fee=-0.0001,
    target_volatility=0.2,
    band=0.05,
    multiplier=5,
    unit_fee=0.5,
    tradable="volume > 0",
)
RULE = "sign(close - sma(close, 4))"


@functools.cache
def agent():
    return bp.Agent(bp.Rule(RULE), MARKET)


@functools.cache
def backtested():
    return agent().backtest(BARS[60:], BARS[:60])


def test_the_compiled_backtest_agrees_with_backtrader():
    assert set(backtested().trades.order) == {"limit", "stop_loss", "trailing_stop", "take_profit"}
    assert agent().audit(BARS[60:], BARS[:60]).agrees


@pytest.mark.parametrize("name", ["btprep/Trading-v0", "btprep/Backtrader-v0"])
def test_an_environment_keeps_the_backtests_account(name):
    env = gym.make(name, bars=BARS, market=MARKET, window=4)
    env.reset(options={"start": BARS.index[60]})
    actions = 1 + np.sign(BARS.close - BARS.close.rolling(4).mean())[60:-1].astype(int)
    np.testing.assert_allclose([env.step(x)[-1]["equity"] for x in actions], backtested().frame.equity[1:], rtol=1e-10)


@functools.cache
def traded_live():
    trader = agent().live().warm_up(BARS[:60])
    rows = [{"target": trader.step(bar), "equity": trader.equity} | trader.levels for bar in BARS[60:].itertuples()]
    return pd.DataFrame(rows, BARS.index[60:], dtype=float)


def test_a_trader_keeps_the_backtests_account_and_gives_the_levels_at_which_it_fills():
    live, trades = traded_live(), backtested().trades
    np.testing.assert_allclose(live[["target", "equity"]], backtested().frame[["target", "equity"]], rtol=1e-10)
    within = trades[trades.quote != BARS.open[trades.index]]
    within = within[~within.index.duplicated()]  # an exit after an entry is measured from where that filled
    names = {"limit": "limit", "stop_loss": "stop", "trailing_stop": "stop", "take_profit": "take_profit"}
    alone = within[(within.order == "limit") | ~within.index.isin(trades.index[trades.order == "limit"])]
    assert set(alone.order) == set(names)
    np.testing.assert_allclose([live.shift().loc[x.Index, names[x.order]] for x in alone.itertuples()], alone.quote)


def test_a_real_account_that_fills_as_the_backtest_does_is_given_the_same_targets():
    trader, frame, units = agent().live().warm_up(BARS[:60]), backtested().frame, held(backtested())
    found = [trader.step(x, units=units[x.Index], equity=frame.equity[x.Index]) for x in BARS[60:].itertuples()]
    np.testing.assert_allclose(found, frame.target, rtol=1e-9)


def test_a_position_whose_stop_was_not_rested_is_closed_and_one_that_is_taken_over_gets_its_levels():
    trader = bp.Agent(bp.Rule("1"), bp.Market(fee=0)).live()
    for bar in BARS[:60].itertuples():
        trader.step(bar)
    trader = bp.Agent(bp.Rule("1"), bp.Market(intrabar=True, stop_loss="atr(5) / close")).live(take_over=trader)
    bar = dict(BARS.iloc[60], time=BARS.index[60])
    trader.warm_up(BARS[:60]).step(bar, units=10, equity=20_000, entry=bar["close"])
    stop = bar["close"] - bp.compute_features(BARS, "atr(5)").iloc[60].item()
    assert (trader.levels["limit"], trader.levels["take_profit"]) == (None, None)
    trader.step(bar | {"time": BARS.index[61]}, units=trader.wanted, equity=20_000, entry=bar["close"])
    assert (trader.levels["stop"], trader.levels["exit_units"]) == (pytest.approx(stop), trader.held)
    touching = bar | {"time": BARS.index[62], "low": stop}
    assert trader.step(touching, units=trader.held, equity=20_000, entry=bar["close"]) == 0 == trader.wanted


@pytest.mark.slow
def test_predict_and_the_export_give_the_same_levels(tmp_path):
    expected = traded_live()[:40]
    agent().save(tmp_path / "run")
    for name, part in {"a": BARS[:60], "b": BARS[60:80], "c": BARS[80:100]}.items():
        part.to_csv(tmp_path / f"{name}.csv")
    flags = "--history", tmp_path / "a.csv", "--state", tmp_path / "state"
    lines = "".join(btprep("predict", tmp_path / "run", tmp_path / f"{name}.csv", *flags).printed for name in "bc")
    printed = pd.DataFrame([json.loads(line)["levels"] for line in lines.splitlines()], dtype=float)
    np.testing.assert_allclose(printed, expected[printed.columns])

    agent().export(tmp_path / "model")
    model, times, bars = (
        tf.saved_model.load(tmp_path / "model"),
        epoch_seconds(BARS.index),
        BARS.to_numpy()[:, None, :5],
    )
    out = model.begin(times[:60], bars[:60])
    for row, (_, values) in enumerate(expected.iterrows(), 60):
        out = model.step(times[row], bars[row], out["state"])
        np.testing.assert_allclose([out[name][0] for name in values.index], values)


@pytest.mark.parametrize("rules", [{"trailing_stop": 0.06}, {"limit_offset": 0.002}, {"multiplier": 5}])
@pytest.mark.slow
def test_in_a_cerebro_real_orders_fill_as_the_backtests_do(rules):
    """The levels are too wide for the bar of an entry, on which backtrader would not try them."""
    market = bp.Market(fee=0, intrabar=True, stop_loss=0.05, take_profit=0.05, **rules)
    trend, bars = bp.Agent(bp.Rule("sign(sma(close, 10) - sma(close, 40))"), market), REAL[:500]
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasData(dataname=bars))
    cerebro.broker.setcash(market.cash)
    cerebro.broker.setcommission(**{"mult": 5, "margin": 1e-9} if "multiplier" in rules else {"leverage": 1024})
    cerebro.addstrategy(bp.AgentStrategy, agent=trend)
    cerebro.run()
    filled = [x for x in cerebro.broker.orders if x.status == x.Completed]
    assert {x.exectype for x in filled} >= {bt.Order.Limit, bt.Order.Stop}
    found, expected = [(x.executed.size, x.executed.price) for x in filled], trend.backtest(bars).trades
    np.testing.assert_allclose(found, expected[["size", "price"]], rtol=1e-9)


def test_in_a_cerebro_a_limit_that_trims_a_position_leaves_the_rest_its_stop():
    bars = ohlc([100] * 4, (99, 100, 98, 100), (102, 102, 80, 80), [80] * 4).assign(volume=[1, 0.9, 0.9, 0.9])
    market = bp.Market(fee=0, cash=10_000, intrabar=True, stop_loss=0.05, limit_offset=0.005)
    trimming, cerebro = bp.Agent(bp.Rule("volume"), market), bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasData(dataname=bars))
    cerebro.broker.setcommission(leverage=1024)
    cerebro.addstrategy(bp.AgentStrategy, agent=trimming)
    cerebro.run()
    sold = [(x.exectype, x.executed.size) for x in cerebro.broker.orders if x.status == x.Completed and x.issell()]
    assert sold[-1] == (bt.Order.Stop, pytest.approx(-90.9))
    assert cerebro.broker.getposition(cerebro.datas[0]).size == pytest.approx(0)


@pytest.mark.slow
def test_a_policy_trains_under_them_and_resumes_with_its_resting_orders(tmp_path):
    trained = small_agent(market=MARKET).fit(BARS, 32, progress=False)
    trained.save(tmp_path)
    for each in (trained, loaded := bp.load(tmp_path)):
        each.fit(BARS, 32, progress=False)
    assert trained.learning_curve.traded.min() > 0
    pd.testing.assert_series_equal(loaded.learning_curve.reward, trained.learning_curve.reward, check_exact=True)


@pytest.mark.parametrize("bars", THREE.values(), ids=THREE)
def test_a_constant_position_has_about_the_target_volatility_over_twenty_years(bars):
    result = bp.backtest(pd.Series(1.0, bars.index), bars, bp.Market(target_volatility=0.1))
    assert result.statistics().loc["volatility", "agent"] == pytest.approx(0.1, rel=0.15)

    variance = (bars.close.pct_change()[1:] ** 2).ewm(span=40, adjust=False).mean().iloc[-1]
    a_year = (len(bars) - 1) * 365.25 / (bars.index[-1] - bars.index[0]).days
    assert result.frame.target.iloc[-1] == pytest.approx(0.1 / np.sqrt(variance * a_year))


def test_a_level_that_is_not_finite_names_the_expression_and_the_bar():
    with pytest.raises(bp.DataError, match=r"log\(volume\).*1999-01-04"):
        bp.backtest(pd.Series(1.0, BARS.index), BARS, bp.Market(stop_loss="log(volume)"))
