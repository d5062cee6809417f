import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from btprep import Column, ConfigError, DataError, Impact, Market
from btprep.evaluation.audit import compare
from btprep.evaluation.breakdown import break_down, growth_of
from btprep.evaluation.wording import events
from btprep.market.observation import observe
from btprep.market.panels import require_a_trade
from btprep.market.state import rows_of
from tests.market.markets import (
    REAL,
    THREE,
    backtrader,
    bars_of,
    both_engines,
    compiled,
    free,
    held,
    on_scalars,
    panel_of,
    simulator,
    trade,
    with_cost_columns,
    with_events,
)


@both_engines
def test_an_order_is_sized_at_the_close_filled_at_the_next_open_and_then_held(engine):
    bars = bars_of(opens=[100, 102, 110, 90], closes=[100, 105, 108, 95])
    result = trade(free(fee=0.01, slippage=0.01), bars, [0.5, 0.5, 0, 0], engine)
    bought = 1000 - 5 * 103.02 * 1.01
    sold = bought + 5 * 90 * 0.99  # the open is the bar's low, so nothing slips
    assert held(result).tolist() == [0, 5, 5, 0]
    assert result.frame.equity.tolist() == pytest.approx([1000, bought + 5 * 105, bought + 5 * 108, sold])


@both_engines
def test_a_range_that_leaves_out_its_open_does_not_improve_the_fill(engine):
    bars = bars_of([100, 110], [100, 100]).assign(high=100.0)
    assert trade(free(slippage=0.01), bars, [1, 1], engine).trades.price.item() == 110


@both_engines
def test_an_all_in_order_fills_on_credit_after_a_gap(engine):
    result = trade(free(fee=0.001), bars_of([100, 101]), [1, 1], engine)
    assert held(result).tolist() == [0, 10]
    assert result.frame.equity.iloc[1] == pytest.approx(1010 - 11.01)


@both_engines
def test_a_ruined_short_is_closed_even_with_negative_equity_and_never_trades_again(engine):
    bars = bars_of([100, 100, 250, 50, 50], [100, 250, 250, 50, 50])
    result = trade(free(margin=None), bars, [-1, -1, 1, 1, 1], engine)
    assert result.trades["size"].tolist() == [-10, 10]
    assert result.frame.equity.tolist() == [1000, -500, -500, -500, -500]
    assert result.ruined_at == result.halted_at == bars.index[1]


def test_ruin_stands_when_the_closing_fill_recovers():
    result = trade(free(ruin=0.5), bars_of([100, 100, 90, 90], [100, 40, 90, 90]), [1, 1, 1, 1])
    assert result.frame.equity.tolist() == [1000, 400, 900, 900]
    assert result.frame.target.tolist() == [1, 0, 0, 0]


@both_engines
def test_each_cost_is_as_worked_by_hand(engine):
    days = ["2024-01-04", "2024-01-05", "2024-01-08", "2024-01-09"]  # the third is a Monday
    bars = bars_of(
        [100, 100, 110, 120], [100, 90, 115, 120], days, points=[50, 50, np.nan, 900], rate=[1, 1, 2, np.nan]
    )
    costs = {"spread": Column(name="Points", scale=0.01), "funding": {"name": "rate", "scale": 0.001}}
    result = trade(free(fee=0.001, slippage=0.01, interest=0.365, **costs), bars, [-1, -1, 0, 0], engine)
    expected = {
        "gross": -10 * (120 - 100),
        "fee": -(10 * 99 + 10 * 120) * 0.001,
        "slippage": -10,  # the exit's bar has no range to slip in
        "spread": -10 * (0.5 + 9) / 2,  # which does not stop the spread
        "interest": -10 * 99 * 0.001 * (3 + 1),
        "funding": 10 * 110 * 0.002,  # a short receives it, and not on the bar that it entered
    }
    assert result.profit.to_dict() == pytest.approx(expected | {"net": sum(expected.values())})


@both_engines
def test_leverage_multiplies_a_position_and_lots_round_it_towards_zero(engine):
    result = trade(free(leverage=3, lot=4), bars_of([100] * 4), [1, -0.5, 0.1, 0.1], engine)
    assert held(result).tolist() == [0, 28, -12, 0]
    assert held(trade(free(lot=0.1, cash=30), bars_of([100] * 2), [1, 1], engine)).iloc[1] == 0.3


@both_engines
def test_between_decisions_the_target_stands(engine):
    result = trade(free(decide_every=3), bars_of([100] * 7), [1, 0, 0, -1, 1, 1, 0], engine)
    assert result.frame.target.tolist() == [1, 1, 1, -1, -1, -1, 0]


@both_engines
@pytest.mark.parametrize(("rule", "side"), [({"stop_loss": 0.05}, 1), ({"take_profit": 0.05}, -1)])
def test_an_exit_holds_until_the_policy_gives_up_that_side(engine, rule, side):
    bars = bars_of([100, 100, 96, 95, 94, 94, 94, 94])
    result = trade(free(**rule), bars, side * np.array([1, 1, 1, 1, 1, 0, 1, 1]), engine)
    assert (side * result.frame.target).tolist() == [1, 1, 1, 0, 0, 0, 1, 1]


@both_engines
@pytest.mark.parametrize(("rule", "row"), [({"max_drawdown": 0.1}, 3), ({"max_profit": 0.2}, 2)])
def test_a_limit_ends_trading_and_is_not_ruin(engine, rule, row):
    bars = bars_of([100, 100, 120, 107, 107, 107])
    result = trade(free(**rule), bars, [1] * 6, engine)
    assert (result.halted_at, result.ruined_at) == (bars.index[row], None)
    assert result.frame.target.tolist() == [1] * row + [0] * (6 - row)


@both_engines
def test_an_order_waits_for_its_asset_and_no_dates_are_dropped(engine):
    days = pd.date_range("2024-01-01", periods=5)
    bars = {"a": bars_of([100] * 4, times=days[:4]), "b": bars_of([50, 40, 40], times=days[[1, 3, 4]])}
    result = trade(free(portfolio=True, fixed_universe=True), bars, [[1, 1], [1, 1], [1, -1], [0, 1], [1, 1]], engine)
    assert result.frame.index.equals(days.rename("time"))
    assert held(result).to_dict("list") == {"a": [0, 5, 5, 5, 5], "b": [0, 0, 0, 10, 10]}  # a has delisted
    assert result.frame.target_b.tolist() == [0, 0.5, 0.5, 0.5, 0.5]
    assert result.trades[["symbol", "price"]].to_numpy().tolist() == [["a", 100], ["b", 40]]
    assert result.frame.buy_and_hold.tolist() == [1000] * 5
    assert "a has no bar after 2024-01-04" in next(events({"": result}))


def test_weights_are_scaled_down_to_fit_beside_those_that_cannot_change():
    days = pd.date_range("2024-01-01", periods=3)
    bars = {"a": bars_of([10] * 3), "b": bars_of([10] * 3), "c": bars_of([10] * 2, times=days[:2])}
    result = trade(free(portfolio=True, continuous=True), bars, [[0.2, -0.1, 0], [1, -0.5, 0.5], [1, 0.5, 0]])
    expected = [[0.2, -0.1, 0], [0.5, -0.25, 0.25], [0.5, 0.25, 0.25]]
    np.testing.assert_allclose(result.frame.filter(like="target"), expected)


@both_engines
def test_a_pair_reads_its_hedge_ratio_when_the_target_changes(engine):
    bars = {"a": bars_of([60] * 5, ratio=[np.nan, 2, 5, 7, 7]), "b": bars_of([20] * 5)}
    result = trade(free(pair=["a", "b"], hedge_ratio="ratio"), bars, [1, 1, 1, -1, -1], engine)
    assert result.frame.target.tolist() == [0, 1, 1, -1, -1]
    assert held(result).to_dict("list") == {"a": [0, 0, 10, 10, -5], "b": [0, 0, -20, -20, 35]}


def perhaps(*values):
    return st.sampled_from(values)


RULES = {
    "fee": perhaps(0, 5e-3, Column(name="bp", scale=1e-4)),
    "slippage": perhaps(1e-3, 0.05, Column(name="bp", scale=1e-4)),
    "spread": perhaps("width"),
    "interest": perhaps(0.05, Column(name="bp", scale=0.01)),
    "funding": perhaps(-1e-3, "rate"),
    "leverage": perhaps(0.5, 4),
    "decide_every": perhaps(2, 3),
    "hours": perhaps(["Mon-Thu 00:00-24:00"], ["Tue-Sat 00:00-24:00"]),
    "stop_loss": perhaps(0.005, 0.02),
    "take_profit": perhaps(0.005, 0.02),
    "max_drawdown": perhaps(0.2),
    "max_profit": perhaps(0.2),
    "ruin": perhaps(0.8),
}
SIZING = {
    "trailing_stop": perhaps(0.01, "range / 2"),
    "take_profit": perhaps(0.01, "range"),
    "target_volatility": perhaps(0.1),
    "band": perhaps(0.02, 0.3),
    "rebalance": perhaps(1, 4),
    "tradable": perhaps("range > 0.009"),
    "multiplier": perhaps(50, 0.1),
    "unit_fee": perhaps("width"),
}
RESTING = {
    "intrabar": perhaps(True, True, True, False),
    "stop_loss": perhaps(None, 0.005, "range"),
    "limit_offset": perhaps(None, 0, 0.003, "range / 4"),
    "maker_fee": perhaps(None, -1e-4, "rate"),
}
MONEY = {
    "multiplier": perhaps(50, {"spx": 50, "ndx": 20, "oil": 1000}, "exchange"),
    "futures": perhaps(False, {"spx": False, "ndx": True, "oil": True}),
    "fx": perhaps(0.5, "exchange"),
    "lot": perhaps({"spx": 0.1, "ndx": 0, "oil": 0.01}),
    "unit_fee": perhaps({"spx": 0.1, "ndx": 0.2, "oil": 0}),
    "cash_rate": perhaps(0.05),
    "margin_rate": perhaps(0.2),
    "leverage": perhaps(3, 30),
    "margin": perhaps(0.02, 0.3),
    "delist_after": perhaps(4),
    "costs": perhaps([Impact(0.5)]),
    "universe": perhaps("range > 0.008"),
    "max_weight": perhaps(0.4),
    "max_leverage": perhaps(0.7),
    "target_volatility": perhaps(0.1),
}
WIDE = {"positions": [-2, 0, 3]}
HOLDINGS = [
    {"symbols": ["spx"]},
    {"portfolio": True},
    {"portfolio": True, "continuous": True},
    {"pair": ["spx", "oil"], "hedge_ratio": 12.5},
    {"pair": ["ndx", "spx"], "hedge_ratio": "high / low"},
]


quickly = settings(derandomize=True, max_examples=20, deadline=None, database=None, phases=[Phase.generate])


@pytest.mark.parametrize("holding", HOLDINGS, ids=str)
@quickly
@given(
    seed=st.integers(0, 1000),
    rules=st.fixed_dictionaries({}, optional=RULES),
    scale=perhaps(1, 1e-8, 1e4),
    lots=st.booleans(),
)
def test_the_simulator_keeps_the_same_account_as_backtrader(holding, seed, rules, scale, lots):
    assert len(both_agree(Market(**WIDE, **holding, **rules, lot=lots * 0.7 / scale), seed, scale).trades) > 0


@pytest.mark.parametrize("holding", [*HOLDINGS[:4], {"portfolio": True, "neutral": True}], ids=str)
@quickly
@given(
    seed=st.integers(0, 1000),
    rules=st.fixed_dictionaries({}, optional=RULES | SIZING),
    resting=st.fixed_dictionaries(RESTING),
    scale=perhaps(1, 1e-8, 1e4),
)
def test_so_it_does_with_resting_orders_sizing_futures_and_halts(holding, seed, rules, resting, scale):
    both_agree(Market(**WIDE | holding | rules | ({} if "pair" in holding else resting)), seed, scale)


ANY_MARKET = {
    "holding": perhaps(*HOLDINGS[:3], {"portfolio": True, "allocation": "weights", "neutral": True}),
    "seed": st.integers(0, 1000),
    "rules": st.fixed_dictionaries({}, optional=RULES | SIZING | MONEY),
    "resting": st.fixed_dictionaries({}, optional=RESTING),
}


@settings(quickly, max_examples=60)
@given(**ANY_MARKET)
def test_so_it_does_with_splits_rolls_currencies_financing_and_delistings(holding, seed, rules, resting):
    both_agree(Market(**WIDE | holding | rules | resting), seed, scale=1, events=True)


@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_the_compiled_rollout_keeps_the_same_account_too(examples):
    @settings(quickly, max_examples=examples)
    @given(**ANY_MARKET)
    def check(holding, seed, rules, resting):
        both_agree(Market(**WIDE | holding | rules | resting), seed, scale=1, events=True, other=compiled)

    check()


@settings(quickly, max_examples=30)
@given(**ANY_MARKET | {"holding": perhaps(HOLDINGS[0])})
def test_so_do_the_rules_when_compiled_for_scalars(holding, seed, rules, resting):
    both_agree(Market(**WIDE | holding | rules | resting), seed, scale=1, events=True, other=on_scalars)


def test_what_rounding_leaves_under_a_cap_is_not_traded():
    market = Market(
        **WIDE, portfolio=True, rebalance=4, max_leverage=0.7, intrabar=True, stop_loss=0.005, limit_offset=0
    )
    assert both_agree(market, seed=146, scale=1, events=True).trades["value"].min() > 1e-6


def both_agree(market, seed, scale, events=False, other=backtrader):
    rng, dates, bars = np.random.default_rng(seed), REAL.index[4 * seed :][:90], {}
    for symbol, whole in THREE.items():  # each lists and delists at its own dates, and lacks some bars
        own = whole.loc[dates[rng.integers(15)] : dates[-1 - rng.integers(15)], "open":"volume"]
        own = with_cost_columns(own[rng.random(len(own)) > 0.1] * scale, rng)
        own = own.assign(range=own.high / own.low - 1, volatility=rng.uniform(0.05, 0.3, len(own)))
        bars[symbol] = with_events(own, rng) if events else own
    positions = rng.choice([-2, -1, -0.5, 0, 0.5, 1, 3], (60, 3 if market.portfolio else 1)).repeat(2, axis=0)

    ours, theirs = (trade(market, bars, positions, engine) for engine in (simulator, other))
    money = 1e-9 * market.cash
    assert compare(ours, theirs).agrees
    pd.testing.assert_frame_equal(ours.frame, theirs.frame, rtol=1e-9, atol=money * (ours.halted_at is not None))
    pd.testing.assert_frame_equal(ours.trades, theirs.trades, rtol=1e-9, atol=0)
    pd.testing.assert_frame_equal(ours.round_trips, theirs.round_trips, rtol=1e-9, atol=1e-7)
    pd.testing.assert_series_equal(ours.by_asset.sum(), ours.profit, check_names=False, atol=money)
    unowned = ours.profit.get("cash_interest", 0)
    assert ours.round_trips.profit.sum() + unowned == pytest.approx(ours.profit["net"], abs=money)
    if events:
        return ours

    trades = ours.trades if "symbol" in ours.trades else ours.trades.assign(symbol="spx")
    quotes = [getattr(x, "quote", None) or bars[x.symbol].open[x.Index] for x in trades.itertuples()]
    moves = trades["size"] * (ours.closes.iloc[-1][trades.symbol].to_numpy() - quotes) * (market.multiplier or 1)
    assert ours.profit["gross"] == pytest.approx(moves.sum(), abs=1e-9 * market.cash)
    if ours.frame.equity.min() > 0:
        np.testing.assert_allclose(market.cash * growth_of(break_down(ours)), ours.frame.equity, rtol=1e-9)
    return ours


def test_the_audit_names_the_first_bar_that_differs():
    ours, theirs = (trade(free(spread=1), REAL[:9], positions) for positions in ([1] * 9, [1] * 5 + [0] * 4))
    audit = compare(ours, theirs)
    assert (audit.agrees, audit.first_difference) == (False, REAL.index[5])
    assert "the simulator has target 1 and" in str(audit)
    assert audit.unchecked == ("sizing", "ruin", "spread")


def test_buy_and_hold_is_a_long_held_throughout_at_the_same_costs():
    bars = with_cost_columns(REAL[:50], np.random.default_rng(0))
    frame = trade(Market(fee=0.01, slippage=0.002, spread="width", funding="rate"), bars, [1] * 50).frame
    np.testing.assert_allclose(frame.buy_and_hold, frame.equity, rtol=1e-12)


def seen_at_the_end(bars, volatility=0.01, **rules):
    market = Market(**rules)
    panel = panel_of(market, bars)
    account = rows_of(simulator(market, panel, [1] * 10 + [-1] * len(panel)).after, np.s_[-2:-1])
    return observe(np, market, account, panel.at([-1]), np.full((1, len(panel.frames)), volatility))[0, 0]


def test_the_account_looks_the_same_at_any_price_and_cash_and_much_the_same_at_any_leverage():
    usual = seen_at_the_end(REAL[:30], cash=1e5)
    assert np.all(usual != 0)
    np.testing.assert_allclose(seen_at_the_end(REAL[:30] * 1e-9, cash=1), usual, rtol=1e-9)
    np.testing.assert_allclose(seen_at_the_end({"a": REAL[:30], "b": REAL[:30]}, portfolio=True), usual, rtol=1e-9)
    np.testing.assert_allclose(seen_at_the_end(REAL[:30], leverage=0.1), usual, atol=0.05)


def test_what_the_policy_sees_is_bounded_on_flat_prices_and_after_ruin():
    for closes in ([100] * 13, [100] * 12 + [900]):
        assert np.all(np.abs(seen_at_the_end(bars_of([100] * 13, closes), cash=1, volatility=0)) <= 4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fees": 0.1}, "Did you mean 'fee'"),
        ({"fee": -1}, "fee = -1"),
        ({"fee": float("nan")}, "finite"),
        ({"spread": {"column": "x"}}, "Column has no setting 'column'"),
        ({"positions": [1]}, "two or more"),
        ({"positions": [1, 1]}, "each once"),
        ({"episode_bars": 0}, "episode_bars = 0"),
        ({"reward": "sharpe"}, "no reward 'sharpe'"),
        ({"max_gap": 60}, "with its unit"),
        ({"max_gap": "soon"}, "with its unit"),
        ({"hours": "9 to 5"}, "cannot be read"),
        ({"hours": "09:00-17:00 London"}, "no time zone 'London'"),
        ({"pair": ["a", "a"]}, "only once"),
        ({"pair": ["a", "b"], "portfolio": True}, "leave out portfolio"),
        ({"hedge_ratio": 2}, "belongs to a pair"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        Market(**given)


PLAIN = bars_of([1.1] * 20, points=12, late=[np.nan] + [0] * 19)


@pytest.mark.parametrize(
    ("rules", "bars", "message"),
    [
        ({"spread": "point"}, PLAIN, "lack it. Did you mean 'points'"),
        ({"spread": "points"}, PLAIN, "is 12, but must be from 0 to half of the price.*scale"),
        ({"fee": "late"}, {"x": PLAIN}, "fee of x at 2024-01-01T00:00:00 is blank"),
        ({"portfolio": True}, PLAIN, "needs several instruments"),
        ({"pair": ["btc", "eht"]}, {"btc": PLAIN, "eth": PLAIN}, "'eht'.*Did you mean 'eth'"),
        ({"portfolio": True}, {"a": PLAIN, "b": PLAIN[::2]}, "a has bars of 1 day and b has bars of 2 days"),
        ({"portfolio": True}, {"a": PLAIN, "b": PLAIN.tz_localize("UTC")}, "have a zone and others have none"),
        (
            {"portfolio": True},
            {"a": PLAIN, "b": PLAIN.shift(5, "h")},
            "b at 2024-01-01T05:00:00 opens during that of a",
        ),
        ({"lot": 100_000}, PLAIN, "worth 100,000, which never buys one lot"),
        ({"hours": "09:30-16:00"}, PLAIN, "never hold three bars in a row"),
        ({"pair": ["a", "b"]}, {"a": PLAIN, "b": PLAIN.shift(99, "D")}, "never have a bar at the same time"),
        ({}, {"a": PLAIN, "b": PLAIN * -1}, "In b: .*positive"),
        ({"hours": "09:00-17:00 UTC"}, PLAIN, "option timezone"),
        ({"hours": "09:00-17:00"}, PLAIN.tz_localize("UTC"), "the hours need one too"),
    ],
)
def test_bars_that_do_not_suit_the_market_are_refused(rules, bars, message):
    with pytest.raises(DataError, match=message):
        require_a_trade(Market(**rules), [panel_of(Market(**rules), bars)])
