"""Orders and sizing are written once, and hold in every loop."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.helpers import small_agent
from tests.market.markets import REAL, THREE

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
