"""The statistics and the verdict with futures, foreign money, adjusted bars, interest on cash, delistings and caps."""

import json
from dataclasses import replace

import empyrical
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.evaluation import tear_sheet
from btprep.evaluation.breakdown import break_down
from btprep.evaluation.result import stitch
from btprep.evaluation.statistics import sharpe_ratio
from btprep.evaluation.wording import events
from tests.market.markets import REAL, bars_of, free, ohlc, trade

RNG = np.random.default_rng(0)
BARS = REAL[:250].assign(rate=np.exp(RNG.normal(0, 0.01, 250).cumsum()))
STEPS = RNG.choice([1, 0.98, 0.5], 250, p=[0.94, 0.05, 0.01]).cumprod()
POSITIONS = np.repeat(RNG.choice([-1, 0, 1], 50), 5)
INSTRUMENTS = {
    "a foreign stock": (BARS, {"fx": "rate"}),
    "a foreign future": (BARS, {"fx": "rate", "multiplier": 50}),
    "a stock with splits and dividends": (BARS.assign(raw_close=BARS.close * STEPS), {}),
    "all that a stock can have": (BARS.assign(raw_close=BARS.close * STEPS), {"fx": "rate"}),
}
ROLLED = BARS.assign(raw_close=BARS.close * 1.01 ** (np.arange(250) // 60), contract=np.arange(250) // 60)


@pytest.mark.parametrize("orders", [{}, {"stop_loss": 0.01, "intrabar": True, "limit_offset": 0.002}])
@pytest.mark.parametrize("name", INSTRUMENTS)
def test_the_moves_of_what_was_held_explain_every_return(name, orders):
    bars, terms = INSTRUMENTS[name]
    result = trade(free(fee=0.001, **terms, **orders), bars, POSITIONS)
    np.testing.assert_allclose(break_down(result).other, 0, atol=1e-12)
    assert tear_sheet.sides(result).sum(axis=1).tolist() == pytest.approx(
        (result.gains.sum(axis=1) / result.frame.equity.shift())[1:].tolist()
    )


def test_the_step_at_a_roll_is_no_move():
    other = break_down(trade(free(multiplier=50), ROLLED, POSITIONS)).other
    assert abs(other).max() < 0.01 * ROLLED.close.pct_change().abs().max()


@pytest.mark.parametrize(("bars", "terms"), [*INSTRUMENTS.values(), (ROLLED, {"multiplier": 50, "cash_rate": 0.2})])
def test_buy_and_hold_has_the_statistics_of_an_agent_that_is_always_long(bars, terms):
    table = trade(free(fee=0.001, **terms), bars, np.ones(250)).statistics().drop("break_even_fee")
    np.testing.assert_allclose(table["buy_and_hold"], table["agent"], rtol=1e-3)


def test_timing_a_foreign_stocks_currency_is_a_lead_and_a_futures_is_none():
    bars = bars_of(np.full(250, 100.0), rate=BARS.rate.to_numpy())
    foreseen = np.sign(bars.rate.diff().shift(-2)).fillna(0).to_numpy()
    stock, future = (trade(free(fx="rate", futures=x), bars, foreseen).verdict() for x in (False, True))
    assert (stock.finding, future.lead.value) == ("edge", 0)


def test_ratios_are_of_the_returns_beyond_cash():
    result = trade(free(cash_rate=0.05), BARS, POSITIONS)
    returns, cash, times = result.returns, result.risk_free, result.frame.index
    year = len(returns) * 365.25 / (times[-1] - times[0]).days
    table = result.statistics(benchmark=BARS.close)
    expected = {
        "sharpe": empyrical.sharpe_ratio(returns - cash, annualization=year),
        "sortino": empyrical.sortino_ratio(returns - cash, annualization=year),
        "alpha": year * np.polyfit(BARS.close.pct_change()[1:] - cash, returns - cash, 1)[1],
    }
    assert table["agent"][list(expected)].to_dict() == pytest.approx(expected)
    others = (
        sharpe_ratio([result]),
        tear_sheet.at_other_costs(result, [1]).sharpe[1],
        tear_sheet.rolling_figures(result, 249).sharpe.iloc[-1],
    )
    assert others == pytest.approx([expected["sharpe"]] * 3)


def test_flat_earns_the_rate_on_cash_and_has_no_ratio():
    table = trade(free(cash_rate=0.05), BARS, np.zeros(250)).statistics()
    assert table.loc["annual_return"].drop("buy_and_hold").tolist() == pytest.approx([np.expm1(0.05)] * 3, abs=1e-4)
    assert table.loc[["sharpe", "sortino"], ["agent", "flat", "random_timing"]].isna().all(axis=None)


def test_interest_on_cash_makes_no_edge_of_timing_that_does_not_pay_its_costs():
    bars = bp.synthetic.autocorrelated(1000).set_axis(pd.date_range("2020", periods=1000))
    verdict = trade(free(fee=0.0004, cash_rate=0.3), bars, 0.1 * np.sign(bars.close - bars.open).to_numpy()).verdict()
    assert min(verdict.total_return.low, verdict.lead.low) > 0
    assert not verdict.edge
    assert "Cash alone returned +127" in str(verdict)


def test_stitched_and_shortened_results_keep_their_rate_on_cash():
    market = free(cash_rate=0.05, fx="rate")
    first, second = (trade(market, BARS[rows], POSITIONS[rows]) for rows in (np.s_[:100], np.s_[100:]))
    whole = stitch([first, second])
    assert whole.verdict().cash_return == pytest.approx((1 + whole.risk_free).prod() - 1)
    with pytest.warns(bp.BtprepWarning, match="same period"):
        table = whole.statistics({"second": second})
    assert table.loc["sharpe", ["agent", "second"]].tolist() == pytest.approx([second.statistics().agent.sharpe] * 2)


@pytest.mark.parametrize(
    ("left", "words"),
    [(-0.3, "-30.0% from its last close"), (-1, "-100.0% from its last close"), (0, "its last close")],
)
def test_a_delisting_is_told_and_ends_the_exposure(left, words):
    bars = {
        "a": bars_of([10] * 3, delisting_return=[np.nan, np.nan, left]),
        "b": bars_of([10] * 7, delisting_return=np.nan),
    }
    result = trade(free(portfolio=True, allocation="weights"), bars, np.full((7, 2), 0.5))
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    (delisting,) = summary["delistings"]
    assert summary["events"][-1] == f"Delisted: a at {delisting['time'][:10]} (closed at {words})."
    assert (delisting["symbol"], delisting["return"], summary["by_asset"]["a"]["net"]) == (
        "a",
        pytest.approx(left),
        pytest.approx(500 * left),
    )
    if left > -1:
        exposures = result.statistics().loc["exposure"]
        assert exposures["buy_and_hold"] == pytest.approx(exposures["agent"])


def test_a_cap_and_a_liquidation_are_told():
    bars = dict.fromkeys("ab", bars_of([10] * 4))
    capped = trade(free(portfolio=True, allocation="weights", max_weight=0.3), bars, [[0.5, 0]] * 3 + [[0, 0]])
    assert capped.summary()["events"] == ["max_weight changed what the strategy asked for on 3 of 4 bars."]
    assert capped.summary()["exposure"]["gross"] == pytest.approx({"mean": 0.225, "min": 0, "max": 0.3})
    wiped = trade(free(leverage=10), ohlc([100] * 4, [100] * 4, [100, 105, 85, 105], [105] * 4), [1] * 4)
    assert list(events({"": wiped})) == ["Equity fell to the margin at 2024-01-03, so all was closed, for good."]


def test_costs_by_symbol_and_of_other_kinds_are_named():
    market = free(portfolio=True, fee={"a": 0.001}, spread="rate", costs=[bp.Impact(0.1)])
    sentence = str(replace(trade(free(), BARS, POSITIONS), market=market).verdict())
    assert sentence.endswith("Costs: fee by symbol, spread from the column 'rate' and Impact; by default, slippage 0.")


def test_the_bars_own_spread_is_named_though_no_setting_asks_for_it():
    verdict = trade(free(), BARS.assign(spread=0.5), POSITIONS).verdict()
    assert str(verdict).endswith("by default, slippage 0 and spread from the column 'spread'.")
