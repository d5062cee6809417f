"""Resting exits, limit orders, sizing, futures and halts."""

import numpy as np
import pandas as pd
import pytest

from btprep import BtprepWarning, ConfigError, DataError, Market
from btprep.evaluation.audit import compare
from btprep.evaluation.wording import events
from btprep.market.panels import require_a_trade
from tests.market.markets import REAL, backtrader, bars_of, both_engines, free, held, ohlc, panel_of, simulator, trade
from tests.market.plain import plain_backtest

FLAT = 100, 100.5, 99.5, 100
both_sides = pytest.mark.parametrize("side", [1, -1])


def fills(result):
    return [(x.order, pytest.approx(x.price)) for x in result.trades.itertuples()]


def mirrored(side, *rows):
    """For a short, the same bars upside down."""
    return ohlc(*rows) if side > 0 else ohlc(*[(200 - o, 200 - lo, 200 - hi, 200 - c) for o, hi, lo, c in rows])


@both_engines
@both_sides
@pytest.mark.parametrize(
    ("bar", "order", "price", "ambiguous"),
    [
        ((100, 102, 97, 101), "stop_loss", 98, 0),
        ((100, 101, 98, 101), "stop_loss", 98, 0),  # a touch is enough for a stop
        ((95, 104, 94, 103), "stop_loss", 95, 0),
        ((100, 104, 97, 103), "stop_loss", 98, 1),
        ((100, 104, 99, 100), "take_profit", 103, 0),
        ((105, 106, 90, 91), "take_profit", 105, 0),
        ((100, 103, 99, 100), None, None, 0),  # but not for a limit
    ],
)
def test_a_resting_exit_fills_at_its_level_or_an_open_beyond_it(engine, side, bar, order, price, ambiguous):
    market = free(intrabar=True, stop_loss=0.02, take_profit=0.03)
    for bars in [FLAT, FLAT, bar, FLAT], [FLAT, bar, FLAT]:  # and on the bar of the entry
        if len(bars) == 4 or bar[0] == 100:
            result = trade(market, mirrored(side, *bars), [side] * 4, engine)
            assert fills(result) == [("market", 100), *([(order, 100 + side * (price - 100))] if order else [])]
            assert (len(result.ambiguous), result.round_trips.exit.item()) == (ambiguous, order or "open")


@both_engines
def test_a_stop_slips_and_pays_the_fee_and_a_take_profit_pays_the_makers(engine):
    market = free(intrabar=True, stop_loss=0.1, take_profit=0.1, fee=0.01, maker_fee=-0.001, slippage=0.02)
    bars = ohlc(FLAT, (100, 100, 100, 100), (100, 100, 80, 100), FLAT, (100, 100, 100, 100), (100, 120, 100, 100))
    result = trade(market, bars, [1, 1, 0, 1, 1, 1], engine)
    assert fills(result) == [("market", 100), ("stop_loss", 88.2), ("market", 100), ("take_profit", 110)]
    rates = result.trades.fee / (result.trades["size"].abs() * result.trades.price)
    assert rates.tolist() == pytest.approx([0.01, 0.01, 0.01, -0.001])
    assert result.profit["slippage"] == pytest.approx(-18)


@both_engines
def test_a_resting_exit_bars_its_side_until_another_position_is_asked_for(engine):
    bars = ohlc(FLAT, (100, 100, 90, 100), *[FLAT] * 4)
    result = trade(free(intrabar=True, stop_loss=0.05), bars, [1, 1, 0.5, 0, 1, 1], engine)
    assert result.frame.target.tolist() == [1, 0, 0, 0, 1, 1]
    assert held(result).tolist() == [0, 0, 0, 0, 0, 9.5]


@both_engines
@pytest.mark.parametrize(("intrabar", "price", "row"), [(True, 104.5, 4), (False, 103, 5)])
def test_a_trailing_stop_follows_the_best_close_and_not_the_high(engine, intrabar, price, row):
    bars = ohlc(FLAT, (100, 101, 97, 98), (98, 120, 98, 110), (110, 110, 105, 107), (107, 107, 104, 104), [103] * 4)
    (trip,) = trade(free(intrabar=intrabar, trailing_stop=0.05), bars, [1] * 6, engine).round_trips.itertuples()
    assert (trip.exit, trip.exit_price, trip.exit_time) == ("trailing_stop", pytest.approx(price), bars.index[row])


@both_engines
@pytest.mark.parametrize(("intrabar", "price"), [(True, 95), (False, 93)])
def test_an_expression_is_read_at_the_close_that_opens_the_position(engine, intrabar, price):
    bars = ohlc(FLAT, FLAT, FLAT, (100, 100, 97, 97), (97, 97, 94, 94), [93] * 4)
    bars["risk"] = [np.nan, 0.05, 0.01, 0.01, 0.5, 0.5]
    result = trade(free(intrabar=intrabar, stop_loss="risk"), bars, [1] * 6, engine)
    assert result.trades.price.tolist() == pytest.approx([100, price])
    assert result.frame.target.iloc[0] == 0  # no position before its stop is known


@both_engines
@both_sides
def test_a_limit_must_be_passed_lasts_a_bar_and_is_placed_anew(engine, side):
    bars = mirrored(side, FLAT, (100, 101, 99, 100), (100, 101, 99.5, 100), (100, 101, 98, 100), (103, 104, 102, 103))
    result = trade(free(limit_offset=0.01, slippage=0.01), bars, side * np.array([1, 1, 1, 0, 0]), engine)
    assert fills(result) == [("limit", 100 - side), ("limit", 100 + 3 * side)]
    assert result.unfilled.equals(result.frame.index[1:3])
    assert list(events({"": result})) == ["Of 4 limit orders, 2 lapsed unfilled."]


@both_engines
def test_a_limit_that_fills_on_the_way_down_is_not_given_the_bars_high(engine):
    market = free(intrabar=True, limit_offset=0.01, take_profit=0.02)
    assert fills(trade(market, ohlc(FLAT, (100, 105, 98, 100)), [1, 1], engine)) == [("limit", 99)]
    assert fills(trade(market, ohlc(FLAT, (100, 105, 98, 102)), [1, 1], engine))[1] == ("take_profit", 99 * 1.02)


@both_engines
def test_the_markets_own_exits_wait_for_no_limit_or_band(engine):
    bars = ohlc(FLAT, (98, 98, 90, 90), (89, 89, 80, 80), (70, 70, 60, 60))
    result = trade(free(limit_offset=0.01, stop_loss=0.05, band=0.95), bars, [1] * 4, engine)
    assert fills(result) == [("limit", 98), ("market", 89)]


@both_engines
@both_sides
@pytest.mark.parametrize("entry", [{}, {"limit_offset": 0}], ids=str)
@pytest.mark.parametrize("intrabar", [False, True])
def test_a_price_exactly_at_a_stop_hits_it_however_the_share_rounds(engine, side, entry, intrabar):
    for points in range(1, 30):
        bars = mirrored(side, FLAT, FLAT, (100, 100, 100 - points, 100 - points), FLAT)
        result = trade(free(cash=1e5, intrabar=intrabar, stop_loss=points / 100, **entry), bars, [side] * 4, engine)
        assert result.round_trips.exit.item() == "stop_loss", points


RESTING = [
    {"stop_loss": 0.01, "take_profit": 0.012},
    {"stop_loss": "wide", "trailing_stop": "narrow", "take_profit": "wide"},
    {"stop_loss": 0.004, "take_profit": 0.006, "limit_offset": 0.002},
    {"trailing_stop": "wide", "take_profit": "narrow", "limit_offset": 0.006},
    {"stop_loss": "narrow", "limit_offset": 0},
]


@pytest.mark.parametrize("rules", RESTING, ids=str)
def test_resting_orders_equal_a_plain_loop_on_real_bars(rules):
    rng = np.random.default_rng(0)
    bars = REAL.loc["2007":"2010"]
    bars = bars.assign(wide=rng.uniform(0.005, 0.04, len(bars)), narrow=rng.uniform(0.002, 0.02, len(bars)))
    positions = rng.choice([-1, -0.5, 0, 0.5, 1], len(bars)).repeat(2).tolist()
    rules = rules | {"fee": 2e-4, "maker_fee": -1e-4, "slippage": 3e-4}
    equity, made = plain_backtest(bars, positions, **rules)
    result = trade(free(intrabar=True, ruin=0, **rules), bars, positions)
    assert len(made) > 300
    np.testing.assert_allclose(result.frame.equity, equity, rtol=1e-10)
    np.testing.assert_allclose(result.trades[["size", "price"]], [x[1:] for x in made], rtol=1e-9)


def test_the_audit_lists_what_backtrader_cannot_judge_of_resting_exits():
    ours, theirs = (trade(free(intrabar=True, stop_loss=0.01), REAL[:9], [1] * 9, x) for x in (simulator, backtrader))
    assert {"exits on the bar of a fill", "stop_loss"} & set(compare(ours, theirs).unchecked) == {
        "exits on the bar of a fill"
    }


@both_engines
def test_a_band_ignores_small_changes_and_mends_a_large_drift(engine):
    bars = bars_of([100] * 4 + [110, 200, 200])
    result = trade(free(band=0.1), bars, [0.05, 0.5, 0.55, 0.5, 0.5, 0.5, 0.5], engine)
    assert held(result).tolist() == [0, 0, 5, 5, 5, 5, 3.75]


@both_engines
def test_rebalancing_trades_back_to_an_unchanged_target(engine):
    result = trade(free(rebalance=3), bars_of([100, 100, 200, 200, 200, 200]), [0.5] * 6, engine)
    assert held(result).tolist() == [0, 5, 5, 5, 3.75, 3.75]


@both_engines
@pytest.mark.parametrize(("rebalance", "targets"), [(None, [0.5, 1, 4, 2, -2]), (3, [0.5, 0.5, 0.5, 2, -2])])
def test_volatility_targeting_is_capped_and_resizes_as_often_as_it_rebalances(engine, rebalance, targets):
    bars = bars_of([100] * 5, volatility=[0.2, 0.1, 0, 0.05, 0.05])
    result = trade(free(target_volatility=0.1, max_scale=4, rebalance=rebalance), bars, [1, 1, 1, 1, -1], engine)
    assert result.frame.target.tolist() == targets


@both_engines
def test_contracts_earn_their_multiplier_and_pay_by_the_unit(engine):
    market = Market(cash=50_000, fee=0, multiplier=50, lot=1, unit_fee=2.5)
    result = trade(market, bars_of([100, 100, 105]), [1, 0, 0], engine)
    assert result.trades["size"].tolist() == [10, -10]
    assert result.profit[["gross", "fee", "net"]].tolist() == pytest.approx([2500, -50, 2450])
    assert result.exposures.iloc[1].item() == pytest.approx(50_000 / 49_975)


@both_engines
def test_nothing_fills_on_a_bar_that_is_not_tradable(engine):
    bars = ohlc(FLAT, *[[100] * 4] * 3, (102, 103, 101, 102), [90] * 4, (92, 93, 91, 92))
    bars["volume"] = [1.0, 0, 0, 0, 1, 0, 1]
    result = trade(free(tradable="volume > 0", intrabar=True, stop_loss=0.05), bars, [1] * 7, engine)
    assert result.trades.price.to_dict() == {bars.index[4]: 102, bars.index[6]: 92}


@pytest.mark.parametrize("continuous", [False, True])
def test_a_neutral_portfolio_nets_to_nothing_even_while_an_asset_lacks_a_bar(continuous):
    days = pd.date_range("2024-01-01", periods=4)
    bars = {"a": bars_of([10] * 4), "b": bars_of([10] * 4), "c": bars_of([10] * 3, times=days[[0, 2, 3]])}
    market = free(portfolio=True, neutral=True, continuous=continuous)
    targets = trade(market, bars, [[1, 1, -0.5], [0.5, 0, 1], [1, 1, 1], [0.3, 0, 0]]).frame.filter(like="target")
    np.testing.assert_allclose(targets.sum(axis=1), 0, atol=1e-15)
    np.testing.assert_allclose(targets.iloc[0], np.array([0.5, 0.5, -1]) / (2 if continuous else 3))
    assert targets.target_c.iloc[1] == targets.target_c.iloc[0]
    np.testing.assert_allclose(targets.iloc[2], 0, atol=1e-15)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stop_loss": -0.1}, "stop_loss"),
        ({"stop_loss": "-0.1"}, "stop_loss"),
        ({"limit_offset": 1}, "limit_offset"),
        ({"neutral": True}, "needs portfolio"),
        ({"pair": ["a", "b"], "intrabar": True}, "no known high or low"),
        ({"rebalance": 0}, "rebalance = 0"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        Market(**given)


def test_a_negative_level_and_bars_with_only_closes_are_refused():
    with pytest.raises(DataError, match=r"take_profit 'close - 101' at 2024-01-02\S* is -1"):
        trade(free(take_profit="close - 101"), bars_of([102, 100]), [1, 1])
    with pytest.raises(DataError, match="have only closes"):
        trade(free(intrabar=True, stop_loss=0.1), bars_of([102, 100]), [1, 1])


def test_a_stop_in_units_of_the_price_is_refused_with_advice_that_makes_it_act():
    bars, long = bars_of([100, 100, 90, 90]), [1, 1, 1, 1]
    with pytest.raises(DataError, match="is a fraction of the price") as caught:
        trade(free(stop_loss="0 * close + 5"), bars, long)
    mended = str(caught.value).split('"')[1]
    assert len(trade(free(stop_loss=mended), bars, long).trades) == 2
    with pytest.warns(BtprepWarning, match="is a fraction of the price"):
        trade(free(take_profit="0 * close + 5"), bars, long)


def test_negative_prices_are_refused_with_the_way_out():
    bars = bars_of([3, 1, -2])
    for given in (bars, bars[["close"]]):
        with pytest.raises(DataError, match="ratio-adjusted"):
            trade(free(), given, [1] * 3)


@pytest.mark.parametrize(("rule", "message"), [({"tradable": "volume > 0"}, "every bar"), ({"band": 1}, "the band")])
def test_a_market_in_which_nothing_can_fill_is_refused_for_training_and_remarked_on_in_a_backtest(rule, message):
    market, bars = free(**rule), bars_of([100] * 5)
    with pytest.raises(DataError, match=message):
        require_a_trade(market, [panel_of(market, bars)])
    assert "no order filled" in next(events({"": trade(market, bars, [1] * 5)}))
