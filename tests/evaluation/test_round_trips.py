"""Round trips and the tear sheet, against worked examples, backtrader's own trades, pandas and empyrical."""

import backtrader as bt
import empyrical
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from btprep.data.calendar import years_spanned
from btprep.evaluation import tear_sheet
from btprep.evaluation.result import stitch
from btprep.evaluation.statistics import beta
from tests.market.markets import REAL, THREE, bars_of, free, ohlc, trade

POSITIONS = np.random.default_rng(0).choice([-1, -0.5, 0, 0.5, 1], 600).repeat(4)
BARS = REAL[:800]
RESULT = trade(free(fee=0.001), BARS, POSITIONS)


def test_round_trips_are_as_worked_by_hand():
    bars = ohlc([100] * 4, (100, 104, 97, 100), (110, 125, 105, 120), (120, 150, 90, 100), (100, 101, 90, 95))
    trips = trade(free(lot=1, unit_fee=1), bars, [0.5, 1, -0.5, -0.5, 0]).round_trips
    long = {
        "side": 1,
        "entry_price": 940 / 9,
        "exit_price": 120,
        "bars": 2,
        "profit": 1080 - 940 - 18,
        "exit": "target",
    }
    long |= {"best": 125 * 9 / 940 - 1, "worst": 97 * 9 / 940 - 1}
    short = {"side": -1, "entry_price": 120, "exit_price": 95, "bars": 1, "profit": 100 - 4, "exit": "open"}
    short |= {"best": 0.25, "worst": -0.25}
    assert trips[list(long)].to_dict("records") == [pytest.approx(long), pytest.approx(short)]
    assert (trips.entry_time.tolist(), trips.exit_time.tolist()) == (list(bars.index[[1, 3]]), list(bars.index[[3, 4]]))


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({"stop_loss": 0.05}, "stop_loss"),
        ({"trailing_stop": 0.05}, "trailing_stop"),
        ({"take_profit": 0.01}, "take_profit"),
        ({"hours": "Mon-Thu 00:00-24:00"}, "hours"),
        ({"max_drawdown": 0.05}, "limit"),
        ({}, "target"),
    ],
)
def test_each_exit_names_its_cause(rule, reason):
    result = trade(free(**rule), bars_of([100, 100, 102, 90, 90, 90, 90]), [1, 1, 1, 1, 1, 0, 0])
    assert result.round_trips.exit.tolist() == [reason]


def test_a_stop_that_waits_through_a_halt_is_still_its_cause():
    bars = bars_of([100, 100, 99, 99], [100, 97, 99, 99], volume=[1, 1, 0, 1])
    assert trade(free(stop_loss=0.02, tradable="volume > 0"), bars, [1] * 4).round_trips.exit.tolist() == ["stop_loss"]


def test_a_limit_meets_its_own_bars_worst_price_and_a_reversal_is_shared_between_the_sides():
    result = trade(free(limit_offset=0.01), ohlc([100] * 4, (100, 100, 80, 100), (100, 102, 90, 90)), [1, -1, -1])
    assert result.round_trips.worst.tolist() == pytest.approx([80 / 99 - 1, 1 - 102 / 101])
    assert tear_sheet.sides(result).iloc[-1].tolist() == pytest.approx([0.01 / 1.01, 0.11])


def test_higher_costs_do_not_raise_what_is_received():
    found = tear_sheet.at_other_costs(trade(free(fee=0.0005, funding=0.0003), BARS, [-1] * 800), [0, 1, 4])
    assert found.total_return.diff().max() < 0


def test_round_trips_are_backtraders_trades():
    class Follower(bt.Strategy):
        def start(self):
            self.closed = []

        def next(self):
            for size in RESULT.trades["size"][RESULT.trades.index == BARS.index[min(len(self), len(BARS) - 1)]]:
                held = self.position.size + size
                self.order_target_size(target=0 if abs(held) < 1e-9 else held)

        def notify_trade(self, trade):
            if trade.isclosed:
                self.closed.append((1 if trade.long else -1, trade.barlen, trade.pnlcomm))

    cerebro = bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasData(dataname=BARS))
    cerebro.broker.setcommission(commission=0.001, leverage=1024)
    cerebro.addstrategy(Follower)
    ours = RESULT.round_trips.query("exit != 'open'")
    assert len(ours) > 50
    np.testing.assert_allclose(ours[["side", "bars", "profit"]], cerebro.run()[0].closed, atol=1e-9)


def test_trade_statistics_set_longs_beside_shorts():
    prices = [100, 100, 110, 100, 95, 100, 104, 100, 103]
    table = trade(free(lot=1, cash=150), bars_of(prices), [1, 0, 1, 0, -1, 0, 1, 0, 0]).trade_statistics()
    expected = {"count": 4, "win_rate": 0.5, "profit_factor": 13 / 9, "mean_win": 6.5, "mean_loss": -4.5}
    assert table["all"].to_dict() == pytest.approx(expected | {"expectancy": 1, "profit": 4, "mean_bars": 1})
    assert table.loc[["count", "profit"], ["long", "short"]].to_numpy().tolist() == [[3, 1], [8, -4]]
    assert trade(free(), bars_of(prices), [0] * 9).summary()["round_trips"]["all"]["win_rate"] is None


def test_the_round_trips_of_stitched_results_still_add_up():
    whole = stitch([trade(free(fee=0.001), part, POSITIONS) for part in (BARS[:300], BARS[300:])])
    assert whole.round_trips.profit.sum() == pytest.approx(whole.profit["net"])


def test_empyrical_takes_the_returns_and_gives_the_same_months_and_drawdown():
    equity = RESULT.frame.equity
    assert empyrical.cum_returns_final(RESULT.returns) == pytest.approx(RESULT.total_return)
    table = tear_sheet.monthly_returns(equity)
    months = table.drop(columns="year").stack().dropna()
    np.testing.assert_allclose(months, empyrical.aggregate_returns(RESULT.returns, "monthly"), atol=1e-12)
    np.testing.assert_allclose(table["year"], empyrical.aggregate_returns(RESULT.returns, "yearly"))
    assert tear_sheet.worst_drawdowns(equity).depth[0] == pytest.approx(empyrical.max_drawdown(RESULT.returns))
    theirs = empyrical.roll_sharpe_ratio(RESULT.returns, 60, annualization=799 / years_spanned(BARS.index))
    np.testing.assert_allclose(tear_sheet.rolling_figures(RESULT, 60).sharpe[59:], theirs, rtol=1e-6)


def test_drawdowns_have_their_dates_and_recovery():
    days = pd.date_range("2024-01-01", periods=8)
    worst = tear_sheet.worst_drawdowns(pd.Series([100, 90, 95, 100, 120, 100, 60, 70.0], days))
    assert worst.iloc[0].tolist() == [-0.5, days[4], days[6], pd.NaT, 3]
    assert worst.iloc[1].tolist() == [pytest.approx(-0.1), days[0], days[1], days[3], 3]


def test_other_costs_are_close_to_backtests_at_those_costs():
    found = tear_sheet.at_other_costs(RESULT, [0.5, 1, 4]).total_return
    real = [trade(free(fee=0.001 * x), BARS, POSITIONS).total_return for x in found.index]
    np.testing.assert_allclose(1 + found, 1 + np.array(real), rtol=2e-3)
    assert found[1] == pytest.approx(RESULT.total_return, abs=1e-12)


@pytest.mark.parametrize("rules", [{}, {"intrabar": True, "stop_loss": 0.01, "limit_offset": 0.002}])
def test_a_portfolios_sides_add_up_and_a_long_only_one_has_no_short_side(rules):
    bars, market = {x: THREE[x][:300] for x in ("spx", "ndx")}, free(portfolio=True, **rules)
    both, longs = (trade(market, bars, x) for x in (POSITIONS.reshape(2, -1).T, abs(POSITIONS.reshape(2, -1).T)))
    np.testing.assert_allclose(tear_sheet.sides(both).sum(axis=1), both.returns, atol=1e-12)
    np.testing.assert_allclose(tear_sheet.sides(longs).short, 0, atol=1e-12)
    index = pd.DataFrame({x: own.close for x, own in bars.items()}).pct_change().mean(axis=1)[1:]
    ours = beta(longs.returns.to_numpy(), tear_sheet.equal_weighted(longs))
    assert ours == pytest.approx(empyrical.beta(longs.returns, index))


def sessions(count, start="2024-01-08", opens="14:30:00", minutes=390):
    days = pd.bdate_range(start, periods=count) + pd.Timedelta(opens)
    return pd.DatetimeIndex([day + pd.Timedelta(minutes=n) for day in days for n in range(minutes)])


@pytest.mark.parametrize("start", ["2024-01-08", "2024-01-11"])
@pytest.mark.parametrize(("opens", "minutes"), [("14:30:00", 390), ("-02:00:00", 1440), ("-01:00:00", 360)])
@pytest.mark.parametrize("count", [5, 6, 8, 50])
def test_a_few_sessions_give_as_many_bars_in_a_year_as_many_do(start, opens, minutes, count):
    times = sessions(count, start, opens, minutes)
    assert len(times) / years_spanned(times) == pytest.approx(minutes * 365.25 * 5 / 7, rel=0.04)


@pytest.mark.parametrize("hours", [5, 30, 100, 1000])
def test_a_market_that_never_closes_has_its_plain_span(hours):
    for start in pd.date_range("2024-01-01 07:00", periods=7):
        assert years_spanned(pd.date_range(start, periods=hours + 1, freq="h")) == pytest.approx(hours / 8766)


def test_the_report_has_the_tear_sheet_and_names_the_instrument():
    bars = BARS.copy()
    bars.attrs["name"] = "<b>index</b>"
    shown = BeautifulSoup(trade(free(fee=0.001), bars, POSITIONS).report().html, "html.parser")
    assert shown.header.p.text == "<b>index</b>: 800 bars, 1999-01-04 to 2002-03-12"
    assert [x.text for x in shown.select(".heat tbody th")] == ["1999", "2000", "2001", "2002"]
    assert [x.text for x in shown("h3")] == [
        *("By month", "Worst drawdowns", "Rolling Sharpe ratio and volatility", "At other costs")
    ]
    assert shown.find("th", string="Round trips").find_next("td").text == str(len(RESULT.round_trips))
