"""Whole backtests of weights and rules in the compiled loop, against plain pandas."""

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.market.markets import REAL, bars_of, free

WEIGHTS = free(portfolio=True, allocation="weights", fee=0.001)


def test_a_target_that_follows_bars_with_none_rebalances_even_if_it_equals_the_last():
    days = pd.date_range("2024-01-01", "2024-03-01")
    a = np.select([days < "2024-01-15", days < "2024-02-15"], [100, 200], 100)
    weights = pd.DataFrame(0.5, pd.to_datetime(["2024-01-01", "2024-02-01"]), ["a", "b"])
    market, bars = free(portfolio=True, allocation="weights"), {"a": bars_of(a), "b": bars_of([100] * len(days))}
    assert bp.backtest(weights, bars, market).total_return == pytest.approx(0.125)
    assert bp.backtest(weights.reindex(days).ffill(), bars, market).total_return == pytest.approx(0)


def plain_portfolio(weights, closes, fee):
    """Weights are sized at a close and filled at the next. An asset is sold once it has had no bar for 45 days."""
    cash, equities, marks = 1000.0, [], closes.ffill().fillna(0)
    units = wanted = pd.Series(0.0, closes.columns)
    last_seen = closes.apply(lambda x: x.index.to_series().where(x.notna()).ffill())
    for day, prices in marks.iterrows():
        gone = day - last_seen.loc[day] >= pd.Timedelta(days=45)
        wanted = wanted.mask(gone, 0.0)
        traded = (wanted - units).where(closes.loc[day].notna() | gone, 0.0)
        cash, units = cash - (traded * prices).sum() - fee * (traded.abs() * prices).sum(), units + traded
        equities.append(cash + (units * prices).sum())
        if day in weights.index:
            wanted = (weights.loc[day] * equities[-1] / closes.loc[day]).fillna(wanted)
    return equities


def test_monthly_weights_equal_a_plain_loop_with_late_listings_and_delistings():
    rng, days = np.random.default_rng(0), REAL.index[:400]
    closes = pd.DataFrame(100 * np.exp(rng.normal(0, 0.02, (400, 4)).cumsum(axis=0)), days, list("abcd"))
    closes.loc[: days[130], "b"] = closes.loc[days[200] :, "c"] = np.nan
    firsts = closes.groupby(days.to_period("M")).head(1)
    weights = (firsts * 0 + rng.choice([0, 0.2, 0.4, -0.1], firsts.shape)).fillna(0)
    bars = {symbol: bars_of(x.dropna().to_numpy(), times=x.dropna().index) for symbol, x in closes.items()}
    result = bp.backtest(weights, bars, WEIGHTS)
    np.testing.assert_allclose(result.frame.equity, plain_portfolio(weights, closes, 0.001), rtol=1e-10)
    assert result.summary()["delistings"][0]["symbol"] == "c"


def test_targets_beyond_the_markets_positions_are_refused():
    with pytest.raises(bp.DataError, match=r"'-1.0' at 1999-01-05.*beyond the market's positions, \[0.0, 1.0\]"):
        bp.backtest(pd.Series([1.0, -1.0], REAL.index[:2]), REAL[:9], free(positions=[0, 1]))


def members():
    rng, days = np.random.default_rng(1), REAL.index[:130]
    closes = pd.DataFrame(100 * np.exp(rng.normal(0, 0.02, (130, 6)).cumsum(axis=0)), days, list("abcdef"))
    inside = pd.DataFrame(rng.random((13, 6)).repeat(10, axis=0) < 0.7, days, closes.columns)
    return {x: bars_of(closes[x].to_numpy(), times=days, member=inside[x].to_numpy()) for x in closes}, closes, inside


def test_each_month_the_best_of_the_members_are_held_in_a_backtest_and_live():
    bars, closes, inside = members()
    market = free(portfolio=True, allocation="weights", universe="member", rebalance="1M")
    agent = bp.Agent(bp.Rule("cs_top(returns(close, 5), 2) / 2"), market)
    targets = agent.backtest(bars).frame.filter(like="target")
    firsts = closes.groupby(closes.index.to_period("M")).head(1).index[1:]
    best = closes.pct_change(5).where(inside).rank(axis=1, ascending=False) <= 2
    np.testing.assert_array_equal(targets.loc[firsts], best.loc[firsts] / 2)
    assert not (targets.to_numpy() * ~inside[5:]).any(axis=None)

    trader = agent.live()
    live = [trader.step({symbol: x.loc[day] for symbol, x in bars.items()}) for day in closes.index]
    np.testing.assert_array_equal(pd.DataFrame(live[5:]), targets)


def test_stale_prices_are_not_taken_for_a_lack_of_risk():
    closes = np.r_[REAL.close[:200], np.full(400, REAL.close.iloc[199])]
    bars = bars_of(closes, times=REAL.index[:600])
    target = bp.backtest(pd.Series(1.0, bars.index), bars, bp.Market(target_volatility=0.1)).frame.target
    assert target.iloc[-1] < 10 * target.iloc[199]
