import json

import empyrical
import numpy as np
import pandas as pd
import pytest

from btprep.evaluation.breakdown import break_down, growth_of, lead_by_bar, shifted, untimed_gain
from btprep.market import Market
from tests.evaluation.strategies import bars_from, clustered, coin, drifting, level, momentum, trade
from tests.market import markets


def example(count=600, freq="B", fee=0.0005, rule=momentum, seed=0):
    rng = np.random.default_rng(seed)
    bars = bars_from(clustered(rng, count), freq, gaps=0.3)
    return trade(bars, rule(rng, bars["close"]), fee)


def foresight(rng, close):
    """Right a little more often than not, and never at full size."""
    return 0.5 * np.sign(close.pct_change().shift(-1).fillna(0) + rng.normal(0, 0.03, len(close)))


@pytest.mark.parametrize("freq", ["B", "D", "bh", "W"])
@pytest.mark.parametrize(("column", "curve"), [("agent", "equity"), ("buy_and_hold", "buy_and_hold")])
def test_the_statistics_match_empyrical(freq, column, curve):
    result = example(freq=freq)
    returns, times = result.frame[curve].pct_change().dropna(), result.frame.index
    year = {"annualization": len(returns) * 365.25 * 86400 / (times[-1] - times[0]).total_seconds()}
    if freq == "bh":  # eight on each weekday, wherever in the week they start and end
        year = {"annualization": 8 * 5 / 7 * 365.25}
    expected = {
        "total_return": empyrical.cum_returns_final(returns),
        "annual_return": empyrical.annual_return(returns, **year),
        "volatility": empyrical.annual_volatility(returns, **year),
        "sharpe": empyrical.sharpe_ratio(returns, **year),
        "sortino": empyrical.sortino_ratio(returns, **year),
        "max_drawdown": empyrical.max_drawdown(returns),
    }
    assert result.statistics()[column][list(expected)].to_dict() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("freq", "bars_a_year"), [("B", 261), ("D", 365.25), ("bh", 261 * 8), ("min", 525_960)])
def test_a_year_has_the_bars_that_the_calendar_gives_it(freq, bars_a_year):
    result = example(2000, freq)
    per_bar = result.frame["equity"].pct_change().std()
    assert (result.statistics().loc["volatility", "agent"] / per_bar) ** 2 == pytest.approx(bars_a_year, rel=0.01)


def test_turnover_and_exposure_in_a_worked_example():
    """At a constant price: long for a bar, half short for two, then flat. That trades 1 + 1.5 + 0.5 in four days."""
    agent = trade(bars_from(np.zeros(5)), [1, -0.5, -0.5, 0, 0]).statistics()["agent"]
    assert agent["turnover"] == pytest.approx(3 / 4 * 365.25)
    assert agent["exposure"] == pytest.approx(2 / 4)


def test_buy_and_holds_are_those_of_an_agent_that_is_always_long():
    table = example(rule=lambda rng, close: np.ones(len(close))).statistics().loc[["turnover", "exposure"]]
    np.testing.assert_allclose(table["buy_and_hold"], table["agent"], rtol=1e-9)


def test_buy_and_hold_keeps_cash_for_an_asset_that_has_yet_to_list():
    """Half is held over four bars, and the other half over the last."""
    bars = {"early": markets.bars_of([10] * 5), "late": markets.bars_of([20] * 5)[3:]}
    table = markets.trade(Market(portfolio=True, fee=0), bars, np.zeros((5, 2))).statistics()["buy_and_hold"]
    assert (table["exposure"], table["turnover"]) == pytest.approx((2.5 / 4, 1 / 4 * 365.25))


def test_buy_and_hold_keeps_no_cash_for_an_asset_that_has_no_bar_in_the_test():
    bars = {"rising": markets.bars_of([10, 10, 11, 12, 13]), "gone": markets.bars_of([20] * 5)[:0]}
    market = Market(portfolio=True, fee=0)
    with_it, alone = (markets.trade(market, x, np.zeros((5, len(x)))) for x in (bars, {"rising": bars["rising"]}))
    assert with_it.buy_and_hold_return == alone.buy_and_hold_return > 0
    assert with_it.statistics().loc["exposure", "buy_and_hold"] == pytest.approx(1)


def now_and_then(rng, close):
    return np.arange(len(close)) // 50 % 3 != 1


@pytest.mark.parametrize(("rule", "error"), [(foresight, 0.005), (now_and_then, 0.05)])
def test_trading_again_profits_just_below_the_break_even_fee_and_loses_just_above(rule, error):
    fee = example(rule=rule).statistics().loc["break_even_fee", "agent"]
    below, above = (example(rule=rule, fee=fee * (1 + x)).total_return for x in (-error, error))
    assert above < 0 < below


def test_no_fee_is_low_enough_for_what_loses_without_one():
    result = example(rule=lambda rng, close: -foresight(rng, close))
    assert np.isnan(result.statistics().loc["break_even_fee", "agent"])


def test_random_timing_trades_and_holds_as_much_but_earns_only_the_drift():
    table = example(rule=foresight).statistics()
    same = table.loc[["turnover", "exposure"]]
    np.testing.assert_allclose(same["random_timing"], same["agent"])
    assert table.loc["sharpe", "random_timing"] < 0.5 < 1.5 < table.loc["sharpe", "agent"]
    pd.testing.assert_frame_equal(table, example(rule=foresight).statistics())


def test_positions_that_are_not_moved_give_the_agents_own_equity():
    result = example()
    equity = result.frame["equity"].to_numpy()
    np.testing.assert_allclose(break_down(result).other, 0, atol=1e-12)
    np.testing.assert_allclose(growth_of(shifted(break_down(result), 0)), equity / equity[0], rtol=1e-10)


def test_the_untimed_gain_is_the_mean_of_every_possible_move():
    bars = break_down(example(101, rule=coin, seed=2))
    gains = [sum(np.roll(piece.weights, by) @ piece.moves for piece in bars.pieces) for by in range(100)]
    assert untimed_gain(bars) == pytest.approx(np.mean(gains))


def test_the_lead_looks_back_for_weights_and_ahead_for_moves():
    def usual(w):
        return w.mean() * min(2 * w.mean() ** 2 / (w**2).mean(), 1) if w.any() else 0

    bars = break_down(example(101))
    slow = sum((w[n] - usual(w[: n + 1])) * (r[n] - r[n:].mean()) for _, w, r, _ in bars.pieces for n in range(100))
    assert lead_by_bar(bars).sum() == pytest.approx(slow)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("returns", "targets"),
    [
        ([0.01], [1]),
        ([0.01, 0.02], [1, 1]),
        (np.zeros(50), np.arange(50) % 2),
        (level(np.random.default_rng(0), 50), np.zeros(50)),
        (np.r_[np.zeros(20), 3.0, np.full(29, 0.01)], np.full(50, -1)),
        (np.r_[np.zeros(20), 1.0, np.full(29, 0.01)], np.full(50, -1)),
        (np.abs(drifting(np.random.default_rng(0), 50)), np.ones(50)),
    ],
    ids=["one bar", "two bars", "constant price", "no trades", "in debt", "nothing left", "only gains"],
)
def test_the_summary_is_strict_json_whatever_happened(returns, targets):
    result = trade(bars_from(np.array(returns), "s"), targets)
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    assert summary["statistics"]["agent"]["total_return"] == pytest.approx(summary["total_return"])
    assert summary["statistics"]["flat"]["total_return"] == 0
    assert "nan" not in summary["verdict"]["sentence"]
    assert not summary["verdict"]["edge"]


@pytest.mark.parametrize(("days", "known"), [(2, False), (27, False), (32, True)])
def test_under_a_month_gives_no_annual_return(days, known):
    table = example(24 * days, "h").statistics()
    assert table.loc["annual_return"].notna().tolist() == [known] * 4
