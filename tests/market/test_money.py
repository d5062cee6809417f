"""Real instruments and real money: dividends, futures, currencies, financing, margin, delistings and other costs."""

import numpy as np
import pandas as pd
import pytest

from btprep import ConfigError, Cost, DataError, Impact, Market, backtest, read_bars
from btprep.evaluation.audit import compare
from btprep.market.settings import market_from
from btprep.market.upgrading import as_released, upgraded
from tests.market.markets import REAL, backtrader, bars_of, both_engines, free, held, ohlc, simulator, trade

both_sides = pytest.mark.parametrize("side", [1, -1])
A_YEAR = bars_of([100] * 367)


@both_engines
@both_sides
@pytest.mark.parametrize("says", [{"dividend": [0, 0, 2, 0]}, {"adj_close": [98] * 4}], ids=list)
def test_a_dividend_is_neither_a_gain_nor_a_loss(engine, side, says):
    result = trade(free(), bars_of([100, 100, 98, 98], **says), [side] * 4, engine)
    assert result.frame.equity.tolist() == pytest.approx([1000] * 4)
    assert held(result).tolist() == pytest.approx([0, 10 * side, 1000 / 98 * side, 1000 / 98 * side])


@both_engines
@pytest.mark.parametrize(("split", "after"), [(2, -20), (1.25, -13)])
def test_through_a_split_units_lots_and_unit_fees_are_the_real_ones(engine, split, after):
    bars = bars_of([100, 100, 100 / split, 100 / split], split=[0, 0, split, 0])
    result = trade(free(lot=1, unit_fee=1, stop_loss=0.05), bars, [-1, -1, 0, 0], engine)
    assert result.trades[["size", "price", "fee"]].to_numpy().tolist() == [
        [-10, 100, 10],
        [-after, 100 / split, -after],
    ]
    assert result.profit["gross"] == pytest.approx(0, abs=1e-9)
    (trip,) = result.round_trips.itertuples()
    assert (trip.exit, trip.profit, trip.worst) == ("target", pytest.approx(after - 10), pytest.approx(0))


@both_engines
@pytest.mark.parametrize(
    ("rules", "position", "expected"),
    [
        ({"interest": 0.05, "leverage": 2}, 1, -0.05),
        ({"interest": 0.05, "margin_rate": 0.1, "leverage": 2}, 1, -0.105),
        ({"interest": 0.05}, 1, 0),
        ({"interest": 0.05}, -1, -0.05),
        ({"cash_rate": 0.05}, 0, 0.05),
        ({"cash_rate": 0.05}, 1, 0),
        ({"interest": 0.05, "leverage": 2, "multiplier": 10}, 1, 0),
        ({"interest": 0.05, "multiplier": 10}, -1, 0),
        ({"cash_rate": 0.05, "multiplier": 10}, 1, 0.05),
    ],
    ids=str,
)
def test_a_year_of_financing_at_a_flat_price(engine, rules, position, expected):
    result = trade(free(**rules), A_YEAR, [position] * len(A_YEAR), engine)
    assert result.total_return == pytest.approx(expected, abs=0.002)
    assert result.by_asset.net.sum() == pytest.approx(result.profit["net"])


@both_engines
@pytest.mark.parametrize(("bar", "price"), [((100, 106, 85, 105), 90), ((88, 106, 85, 105), 88)])
def test_a_wiped_out_account_is_closed_within_the_bar_and_never_comes_back(engine, bar, price):
    bars = ohlc([100] * 4, [100] * 4, bar, [120] * 4, [130] * 4)
    result = trade(free(leverage=10), bars, [1] * 5, engine)
    assert result.trades.iloc[-1][["order", "size", "price"]].tolist() == ["liquidation", -100, pytest.approx(price)]
    assert result.frame.equity[2:].tolist() == pytest.approx([100 * (price - 90)] * 3, abs=1e-9)
    assert (result.ruined_at, result.round_trips.exit.item()) == (bars.index[2], "liquidation")


@both_engines
@pytest.mark.parametrize(("stop", "order", "price"), [(0.05, "stop_loss", 95), (0.12, "liquidation", 90)])
def test_a_stop_saves_the_account_only_if_it_is_the_nearer(engine, stop, order, price):
    bars = ohlc((100, 101, 99, 100), [100] * 4, (100, 106, 85, 105))
    last = trade(free(leverage=10, intrabar=True, stop_loss=stop), bars, [1] * 3, engine).trades.iloc[1:]
    assert (last.order.item(), last.price.item()) == (order, pytest.approx(price))


@both_engines
def test_a_margin_closes_one_position_at_its_level_and_several_at_the_close(engine):
    falling = ohlc([100] * 4, [100] * 4, (100, 100, 50, 60), [100] * 4)
    alone = trade(free(leverage=2, margin=0.25), falling, [1] * 4, engine)
    assert (alone.trades.price.iloc[-1], alone.halted_at) == (pytest.approx(200 / 3), falling.index[2])
    both = trade(free(leverage=2, margin=0.25, portfolio=True), {"a": falling, "b": falling}, [[1, 1]] * 4, engine)
    assert (both.trades.price.tolist(), both.frame.equity.iloc[-1]) == ([100, 100, 60, 60], pytest.approx(200))


@both_engines
@pytest.mark.parametrize(("given", "row", "left"), [(None, 47, 1), (0, 2, 1), (-0.4, 2, 0.8)])
def test_a_delisted_asset_is_sold_and_frees_its_room(engine, given, row, left):
    a = bars_of([100] * 3, **({} if given is None else {"delisting_return": [np.nan, np.nan, given]}))
    b = bars_of([10] * 60 + [20])
    weights = [[0.5, 0.5]] * 50 + [[0, 1]] * 11
    result = trade(free(portfolio=True, continuous=True), {"a": a, "b": b}, weights, engine)
    assert result.total_return == pytest.approx(2 * left - 1)
    assert result.delistings.reset_index().iloc[0].tolist() == [
        b.index[row],
        "a",
        100 * (1 + (given or 0)),
        given or 0,
        5,
    ]
    assert result.round_trips.exit.tolist() == ["delisting", "open"]
    assert result.buy_and_hold_return == pytest.approx(left - 0.5)


def test_zeros_on_ordinary_bars_delist_nothing():
    result = trade(free(), bars_of([100] * 4, delisting_return=[0, 0, 0, -0.5]), [1] * 4)
    assert result.frame.equity.tolist() == [1000, 1000, 1000, 500]


@both_engines
@pytest.mark.parametrize("rules", [{}, {"continuous": True}, {"continuous": True, "neutral": True}], ids=str)
def test_a_holiday_trades_nothing(engine, rules):
    a, b, c = (REAL[start : start + 30].set_axis(REAL.index[:30]) for start in (0, 100, 200))
    bars = {"a": a.drop(a.index[10:13]), "b": b, "c": c.drop(c.index[20])}
    result = trade(free(portfolio=True, **rules), bars, [[0.7, -0.9, 0.3]] * 30, engine)
    assert result.trades.index.unique().tolist() == [REAL.index[1]]


def test_an_asset_with_no_bar_takes_only_the_room_of_its_present_value():
    bars = {"a": bars_of([100] * 2), "b": bars_of([10, 10, 30, 30])}
    result = trade(free(portfolio=True, continuous=True), bars, [[0.5, 0.5]] * 3 + [[0.5, 1]])
    assert result.frame.target_b.tolist() == pytest.approx([0.5, 0.5, 0.5, 0.75])


@both_engines
def test_gains_are_converted_at_their_bars_rate(engine):
    yen = bars_of([100, 100, 125])
    assert trade(free(futures=True, fx="1 / close"), yen, [1] * 3, engine).total_return == pytest.approx(0.2)
    abroad = bars_of([100, 100, 110], rate=[2, 2, 3])
    assert trade(free(fx="rate"), abroad, [1] * 3, engine).total_return == pytest.approx(1.1 * 1.5 - 1)
    assert trade(free(fx="rate", multiplier=1), abroad, [1] * 3, engine).total_return == pytest.approx(0.1 * 1.5)


@both_engines
@pytest.mark.parametrize("prices", [{}, {"raw_close": [100, 100, 103, 103]}], ids=list)
def test_a_roll_is_no_profit_and_costs_two_trades(engine, prices):
    bars = bars_of([103] * 4 if prices else [100, 100, 103, 103], contract=[1, 1, 2, 2], **prices)
    result = trade(free(multiplier=2, lot=1, fee=0.01, unit_fee=1), bars, [1] * 4, engine)
    expected = {"gross": 0, "fee": -15, "roll": -(0.01 * 10 * 203 + 10)}
    assert result.profit[list(expected)].to_dict() == pytest.approx(expected, abs=1e-9)
    assert (held(result).tolist(), len(result.trades), len(result.round_trips)) == ([0, 5, 5, 5], 1, 1)


def test_a_future_rounds_to_the_nearest_lot_and_anything_else_down():
    bars = bars_of([100] * 2)
    sizes = [held(trade(free(multiplier=3.6, lot=1, futures=x), bars, [1, 1])).iloc[1] for x in (None, False)]
    assert sizes == [3, 2]


def test_a_pair_is_hedged_in_the_units_that_its_strategy_sees_and_stopped_by_its_money():
    split = {"a": bars_of([200, 200, 100], split=[0, 0, 2]), "b": bars_of([100] * 3)}
    assert held(trade(free(pair=["a", "b"]), split, [1] * 3)).to_dict("list") == {"a": [0, 2.5, 5], "b": [0, -5, -5]}
    legs = {"a": bars_of([100, 100, 104, 104]), "b": bars_of([100, 100, 104, 104])}
    market = free(pair=["a", "b"], multiplier={"a": 1, "b": 9}, stop_loss=0.03)
    assert trade(market, legs, [1] * 4).round_trips.exit.item() == "stop_loss"


def futures_book(rng, symbol):
    bars = REAL.iloc[:300, :5].drop(REAL.index[rng.integers(1, 299, 10)])
    contract = (rng.random(len(bars)) < 0.05).cumsum()
    steps = np.where(np.diff(contract, prepend=contract[0]), rng.uniform(0.95, 1.05, len(bars)), 1)
    rate = np.exp(rng.normal(0, 0.01, len(bars)).cumsum())
    return bars.assign(raw_close=bars.close * steps.cumprod(), contract=contract.astype(float), fx=rate)


@both_engines
def test_a_book_of_futures_equals_a_plain_sum_over_its_fills(engine):
    rng = np.random.default_rng(0)
    terms = pd.DataFrame({"multiplier": [5, 20], "unit_fee": [1.5, 2], "spread": [0.25, 1]}, ["x", "y"])
    bars = {symbol: futures_book(rng, symbol).eval("open = close\nhigh = close\nlow = close") for symbol in terms.index}
    market = Market(portfolio=True, cash=1e6, fee=0, lot=1, fx="fx", **terms)
    result = trade(market, bars, rng.uniform(-1, 1, (100, 2)).repeat(3, axis=0), engine)

    profit = pd.Series(0.0, result.frame.index)
    for symbol, x in bars.items():
        multiplier, unit_fee, spread = terms.loc[symbol]
        traded = result.trades[result.trades.symbol == symbol]["size"].reindex(x.index, fill_value=0)
        carried = traded.cumsum().shift(fill_value=0)
        gain = carried * multiplier * x.raw_close.shift() * x.close.pct_change()
        contracts = traded.abs() + 2 * carried.abs() * (x.contract.diff() > 0)
        profit = profit.add((gain.fillna(0) - contracts * (unit_fee + multiplier * spread / 2)) * x.fx, fill_value=0)
    assert (result.trades["size"] % 1 == 0).all()
    np.testing.assert_allclose(result.frame.equity, 1e6 + profit.cumsum(), rtol=1e-10)


def test_a_future_that_is_held_earns_the_return_of_its_adjusted_close_whatever_the_opens():
    bars = futures_book(np.random.default_rng(1), "x")
    result = trade(free(cash=1e6, multiplier=5, fx="fx"), bars, [1] * len(bars))
    expected = held(result).iloc[1] * 5 * bars.raw_close.shift() * bars.close.pct_change() * bars.fx
    np.testing.assert_allclose(result.frame.equity.diff()[2:], expected[2:], atol=1e-6)
    np.testing.assert_allclose(result.frame.buy_and_hold, result.frame.equity, rtol=1e-10)


@both_engines
def test_an_order_waits_on_padded_bars_with_no_setting(engine):
    bars = bars_of([100, 100, 100, 102], volume=[5, 0, 0, 5])
    assert trade(free(), bars, [1] * 4, engine).trades.price.to_dict() == {bars.index[3]: 102}
    for market, given in [(free(tradable=True), bars), (free(), bars.assign(volume=0.0))]:
        assert trade(market, given, [1] * 4, engine).trades.index.tolist() == [bars.index[1]]


@pytest.mark.parametrize("columns", [{"spread": 0.5}, {"spread": 2, "ask": 101}], ids=list)
def test_a_spread_column_is_paid(columns):
    assert trade(free(), bars_of([100] * 2, **columns), [1, 1]).profit["spread"] == -10 * columns["spread"] / 2


def test_a_spread_whose_unit_is_unclear_must_be_named_or_set_to_0():
    bars = bars_of([100] * 2, spread=12)
    with pytest.raises(DataError, match=r"spread at 2024-01-01.* is 12, but its unit is unclear"):
        trade(free(), bars, [1, 1])
    assert [trade(free(spread=x), bars, [1, 1]).profit["spread"] for x in (0, "spread")] == [0, -60]


@both_engines
def test_impact_grows_with_the_root_of_the_fills_part_of_the_volume(engine):
    bars = bars_of([100] * 2, volume=1000, volatility=0.02)
    for cash, units in [(1000, 10), (4000, 40)]:
        result = trade(free(cash=cash, costs=[Impact(0.1)]), bars, [1, 1], engine)
        assert result.profit["impact"] == pytest.approx(-0.1 * 0.02 * (units / 1000) ** 0.5 * cash)
    with pytest.raises(DataError, match="volume, but these bars have none"):
        trade(free(costs=[Impact(0.1)]), bars.assign(volume=0.0), [1, 1])


class Ticket(Cost):
    def __init__(self, amount, custody=0.0):
        self.amount, self.terms = amount, {"custody": custody}

    def on_fill(self, xp, fill, bar):
        return self.amount

    def on_hold(self, xp, account, bar):
        return bar.custody * bar.days * bar.value(abs(account.size), bar.open)


@both_engines
def test_a_cost_of_ones_own_is_one_class_and_has_its_own_column(engine):
    market = free(costs=[Ticket(3, custody="rate")])
    result = trade(market, bars_of([100] * 5, rate=0.001), [1, 1, 0, 0, 0], engine)
    assert result.costs.ticket.tolist() == pytest.approx([0, 3, 1, 4, 0])
    assert result.round_trips.profit.item() == result.profit["net"] == pytest.approx(-8)


def test_a_cost_is_saved_by_its_name_and_arguments_and_needs_its_code_only_to_trade():
    market = free(costs=[Ticket(3, custody=pd.Series({"a": 0.1})), Impact(0.2)])
    table = market.model_dump(mode="json")
    assert table["costs"] == [
        {"class": "Ticket", "amount": 3, "custody": {"a": 0.1}},
        {"class": "Impact", "coefficient": 0.2},
    ]
    assert market_from(table, {"Ticket": Ticket}) == market != free(costs=[Ticket(4), Impact(0.2)])
    with pytest.raises(ConfigError, match=r"part Ticket.*custom_objects"):
        trade(market_from(table, {}), bars_of([100] * 2, volume=1, volatility=0.1), [1, 1])


def test_a_cost_cannot_change_in_a_market_and_one_that_is_not_finite_is_named():
    market = free(costs=[cost := Ticket(np.inf)])
    with pytest.raises(ConfigError, match="amount cannot change"):
        cost.amount = 5
    with np.errstate(all="ignore"), pytest.raises(DataError, match="cost ticket is inf at 2024-01-02"):
        trade(market, bars_of([100] * 4), [1] * 4)


def test_the_audit_lists_what_backtrader_cannot_judge():
    market, bars = free(multiplier=2, fx=2, cash_rate=0.01), bars_of([100, 100, 103], contract=[1, 1, 2])
    audit = compare(*(trade(market, bars, [1] * 3, engine) for engine in (simulator, backtrader)))
    assert audit.agrees
    assert audit.unchecked == ("sizing", "ruin", "fx", "cash_rate", "splits, dividends and rolls")


TWO = {"a": bars_of([100] * 3, rate=1), "b": bars_of([100] * 3, rate=[1, 0, 1])}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"multiplier": {"a": 5}}, "multiplier is given by symbol, but not for 'b'"),
        ({"fee": pd.Series({"a": 0.1, "b": np.nan})}, "fee is given by symbol, but not for 'b'"),
        ({"fx": "rate"}, "fx of b at 2024-01-02T00:00:00 is 0, but must be positive"),
        ({"fx": "rate - 1"}, "fx of a at 2024-01-01T00:00:00 is 0, but must be positive"),
    ],
)
def test_a_bad_term_names_the_symbol_and_the_bar(rules, message):
    with pytest.raises(DataError, match=message):
        trade(free(portfolio=True, **rules), TWO, [[1, 1]] * 3)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"fx": -1}, "fx = -1.*positive"),
        ({"fx": {"a": 0}}, r"fx\['a'\] = 0.*positive"),
        ({"fee": "0.001"}, "without quotes"),
        ({"fee": [0.1]}, "a dict or a Series by symbol"),
        ({"fx": pd.Series([1, 2], ["a", "a"])}, "symbol 'a' twice"),
        ({"cash_rate": pd.Series(0.01, REAL.index)}, "a table by time"),
        ({"fx": {"a": "rate"}}, r"fx\['a'\] = 'rate'"),
        ({"costs": [Cost()]}, "would cost nothing"),
        ({"costs": [0.1]}, "instance of Cost"),
        ({"pair": ["a", "b"], "fx": "1 / close"}, "first leg alone"),
    ],
)
def test_a_bad_setting_is_named(rules, message):
    with pytest.raises(ConfigError, match=message):
        Market(**rules)


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {"multiplier": 5.0, "interest": 0.1},
        {"portfolio": True, "target_volatility": 0.1, "max_leverage": 3.0, "band": 0.1},
    ],
    ids=list,
)
def test_an_upgraded_market_has_the_settings_that_its_traders_digest_was_made_of(changed):
    assert as_released(Market(**upgraded(changed))) == as_released(Market(**changed)) == as_released(Market()) | changed


def test_funding_from_a_column_that_resampling_did_not_sum_is_refused():
    hourly = bars_of([100] * 48, times=pd.date_range("2024-01-01", periods=48, freq="h"), fr=0.001)
    bars = read_bars(hourly, resample="8h")
    with pytest.raises(DataError, match="only its last value"):
        backtest(pd.Series(1.0, bars.index), bars, Market(funding="fr"))
