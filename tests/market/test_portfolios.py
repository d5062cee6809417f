"""Sizers: allocations, the universe, the calendar, volatility targets and caps."""

import numpy as np
import pandas as pd
import pytest

from btprep import ConfigError, DataError, Market, Sizer
from btprep.evaluation.wording import events
from btprep.market.bars import _period_of
from tests.market.markets import bars_of, both_engines, free, held, trade

FOUR = {symbol: bars_of([100] * 3, sector=n // 3) for n, symbol in enumerate("abcd")}


def targets(result):
    return result.frame.filter(like="target").to_numpy()


@both_engines
@pytest.mark.parametrize(
    ("rules", "expected", "limited"),
    [
        ({}, [0.125, 0.25, -0.125, 0], {"positions": 3, "allocation": 3}),
        ({"continuous": True}, [0.2, 0.6, -0.2, 0], {"allocation": 3}),
        ({"allocation": "weights"}, [0.5, 1.5, -0.5, 0], {}),
        ({"allocation": "weights", "positions": [0, 1]}, [0.5, 1.5, 0, 0], {"positions": 3}),
        ({"allocation": "weights", "max_weight": 1}, [0.5, 1, -0.5, 0], {"max_weight": 3}),
        ({"allocation": "weights", "max_leverage": 1.25}, [0.25, 0.75, -0.25, 0], {"max_leverage": 3}),
        ({"allocation": "softmax"}, np.exp([5, 15, -5, 0]) / (1 + np.exp([5, 15, -5, 0]).sum()), {}),
    ],
    ids=str,
)
def test_each_allocation_and_cap_gives_its_weights_and_the_result_counts_what_it_changed(
    engine, rules, expected, limited
):
    result = trade(free(portfolio=True, **rules), FOUR, [[0.5, 1.5, -0.5, 0]] * 3, engine)
    np.testing.assert_allclose(targets(result), [expected] * 3)
    assert (result.limited, len(result.trades)) == (limited, np.count_nonzero(expected))


@both_engines
def test_a_position_is_limited_to_the_range_of_the_markets(engine):
    result = trade(free(positions=[0, 1]), bars_of([100] * 4), [49, -1, 0.5, 1], engine)
    assert (result.frame.target.tolist(), result.limited) == ([1, 0, 0.5, 1], {"positions": 2})


@pytest.mark.parametrize("rules", [{}, {"pair": ["a", "b"]}], ids=list)
def test_max_leverage_caps_whatever_asked_for_more(rules):
    result = trade(free(leverage=10, max_leverage=2, **rules), FOUR if rules else FOUR["a"], [1] * 3)
    assert result.exposures.abs().sum(axis=1).tolist() == pytest.approx([0, 2, 2])


def test_under_a_cap_one_assets_order_takes_room_from_the_others():
    market = free(portfolio=True, allocation="weights", max_leverage=1)
    assert targets(trade(market, FOUR, [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]]))[:, 0].tolist() == [1, 0.5, 1]


class SectorCap(Sizer):
    def __init__(self, most):
        self.most, self.terms = most, {"sector": "sector"}

    def __call__(self, xp, weights, account, bar):
        same = bar.sector[..., :, None] == bar.sector[..., None, :]
        gross = xp.sum(xp.where(same, abs(weights)[..., None, :], 0), axis=-1)
        return weights * self.most / xp.maximum(gross, self.most)


@both_engines
def test_a_sizer_of_ones_own_is_one_class(engine):
    result = trade(free(portfolio=True, sizing=[SectorCap(0.3)]), FOUR, [[1] * 4] * 3, engine)
    np.testing.assert_allclose(targets(result), [[0.1, 0.1, 0.1, 0.25]] * 3)
    assert (result.limited, len(result.trades)) == ({"sector_cap": 3}, 4)


@both_engines
def test_shares_and_means_are_over_the_universe_of_the_bar(engine):
    days = pd.date_range("2024-01-01", periods=4)
    bars = {"a": bars_of([10] * 4, inside=1), "b": bars_of([10] * 4, inside=[1, 1, 1, 0])}
    bars |= {"out": bars_of([10] * 4, inside=0), "late": bars_of([10] * 2, times=days[2:], inside=1)}
    result = trade(free(portfolio=True, universe="inside"), bars, [[1] * 4] * 4, engine)
    np.testing.assert_allclose(
        targets(result)[1:], [[1 / 2, 1 / 2, 0, 0], [1 / 3, 1 / 3, 0, 1 / 3], [1 / 2, 0, 0, 1 / 2]]
    )
    neutral = trade(free(portfolio=True, universe="inside", neutral=True), bars, [[1, 0, 0, 0]] * 4, engine)
    np.testing.assert_allclose(targets(neutral)[[1, 3]], [[0.25, -0.25, 0, 0], [0.25, 0, 0, -0.25]])


def test_a_holiday_does_not_take_an_asset_out_of_the_universe():
    bars = {"a": bars_of([10] * 4, volume=1), "b": bars_of([10] * 4, volume=1).drop(pd.Timestamp("2024-01-03"))}
    assert (targets(trade(free(portfolio=True, universe="volume > 0"), bars, [[1, 1]] * 4)) == 0.5).all()


@both_engines
def test_by_the_calendar_it_decides_at_each_periods_first_bar_and_exits_do_not_wait(engine):
    days = pd.to_datetime(["2024-01-30", "2024-01-31", "2024-02-02", "2024-02-05", "2024-02-06", "2024-02-07"])
    bars = bars_of([100, 100, 200, 200, 100, 100], times=days)
    result = trade(free(rebalance="1M", trailing_stop=0.3), bars, [0.5, 1, 0.5, -1, 1, 1], engine)
    assert held(result).tolist() == [0, 5, 5, 3.75, 3.75, 0]


@pytest.mark.parametrize(("length", "unit", "pandas"), [(1, "W", "W"), (1, "M", "M"), (3, "M", "Q"), (1, "Y", "Y")])
def test_periods_are_those_of_pandas(length, unit, pandas):
    days = pd.date_range("1890-01-01", "2110-01-01")
    ours = _period_of((days - pd.Timestamp(0)).days.to_numpy(), length, unit)
    np.testing.assert_array_equal(np.diff(ours), np.diff(days.to_period(pandas).asi8))


def walks(rng, volatilities, correlation=0.0, days=1300):
    noise = (1 - correlation) ** 0.5 * rng.normal(size=(days, len(volatilities))) + correlation**0.5 * rng.normal(
        size=(days, 1)
    )
    closes, times = 100 * np.exp((noise * volatilities / 261**0.5).cumsum(axis=0)), pd.bdate_range("2010", periods=days)
    return {f"s{n}": bars_of(np.r_[x[0], x[:-1]], x, times, volatility=volatilities[n]) for n, x in enumerate(closes.T)}


def volatility(result):
    return result.returns.std() * 261**0.5


@pytest.mark.parametrize(("assets", "correlation"), [(1, 0), (16, 0), (16, 0.6)])
@pytest.mark.parametrize("allocation", ["equal", "scaled", "weights"])
def test_the_account_realises_its_target_volatility(assets, correlation, allocation):
    bars = walks(np.random.default_rng(0), np.geomspace(0.01, 0.5, assets), correlation)
    result = trade(free(portfolio=True, allocation=allocation, target_volatility=0.1), bars, np.ones((1300, assets)))
    assert volatility(result) == pytest.approx(0.1, rel=0.1)
    assert result.returns[:60].std() * 261**0.5 < 0.13  # and it starts with care


def test_each_asset_can_have_the_target_instead_and_a_stronger_signal_holds_more():
    bars, signals = walks(np.random.default_rng(0), np.full(16, 0.2)), np.full((1300, 16), 0.4)
    by_asset = trade(free(portfolio=True, target_volatility=0.1, volatility_of="asset"), bars, signals / 0.4)
    assert volatility(by_asset) == pytest.approx(0.1 / 4, rel=0.1)
    signals[-1] = 0.8
    gross = targets(trade(free(portfolio=True, target_volatility=0.1), bars, signals)).sum(axis=1)
    assert gross[-1] / gross[-2] == pytest.approx(2, rel=0.05)


def test_a_signal_that_was_faint_for_years_cannot_then_take_any_size_and_the_result_says_so():
    signals = np.r_[np.full((1299, 4), 0.001), np.ones((1, 4))]
    result = trade(
        free(portfolio=True, target_volatility=0.1), walks(np.random.default_rng(0), np.full(4, 0.2)), signals
    )
    gross = targets(result).sum(axis=1)
    assert (gross[-1] / gross[-2], result.limited["target_volatility"]) == (pytest.approx(4, rel=0.05), 1)


@both_engines
def test_the_band_is_a_fraction_of_each_assets_own_full_position(engine):
    bars = {"bond": bars_of([100] * 4, volatility=0.01), "gas": bars_of([100] * 4, volatility=0.5)}
    market = free(portfolio=True, target_volatility=0.1, volatility_of="asset", band=0.2)
    result = trade(market, bars, [[1, 1], [0.9, 0.9], [0.7, 0.7], [0.7, 0.7]], engine)
    assert held(result).to_dict("list") == {"bond": [0, 50, 50, 35], "gas": [0, 1, 1, 0.7]}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"allocation": "weights"}, "needs portfolio"),
        ({"portfolio": True, "allocation": "softmax", "neutral": True}, "long only"),
        ({"rebalance": "monthly"}, 'such as "1W"'),
        ({"rebalance": "1M", "decide_every": 2}, "leave out decide_every"),
        ({"sizing": [lambda weights: weights]}, "instance of Sizer"),
    ],
)
def test_a_bad_setting_is_named(rules, message):
    with pytest.raises(ConfigError, match=message):
        Market(**rules)


@both_engines
@pytest.mark.parametrize("rules", [{"allocation": "weights", "max_leverage": 1}, {"allocation": "scaled"}], ids=list)
def test_a_holiday_on_a_periods_first_bar_neither_doubles_the_book_nor_empties_it(engine, rules):
    days = pd.bdate_range("2020-01-30", periods=6)
    bars = {"a": bars_of([100] * 5, times=days.delete(2)), "b": bars_of([100] * 6, times=days)}
    result = trade(free(portfolio=True, rebalance="1M", **rules), bars, [[1, 0]] * 2 + [[0, 1]] + [[1, 0]] * 3, engine)
    assert held(result).to_dict("list") == {"a": [0, 10, 10, 0, 0, 0], "b": [0, 0, 0, 10, 10, 10]}


def test_a_faulty_sizer_is_named():
    class Unit(Sizer):
        def __call__(self, xp, weights, account, bar):
            return weights / xp.sum(abs(weights), axis=-1, keepdims=True)

    class Silent(Sizer):
        def __call__(self, xp, weights, account, bar):
            pass

    with np.errstate(all="ignore"), pytest.raises(DataError, match="weight from unit of a is nan at 2024-01-01"):
        trade(free(portfolio=True, sizing=[Unit()]), FOUR, [[0] * 4] * 3)
    with pytest.raises(ConfigError, match=r"Silent\(\) returned nothing"):
        trade(free(portfolio=True, sizing=[Silent()]), FOUR, [[0] * 4] * 3)


def test_weights_that_drift_far_are_remarked_on():
    bars, weights = {"a": bars_of([100, 100, 300]), "b": bars_of([100] * 3)}, [[0.6, 0.4]] * 3
    for rules, count in [({}, 1), ({"rebalance": 1}, 0)]:
        said = events({"": trade(free(portfolio=True, allocation="weights", **rules), bars, weights)})
        assert sum("a drifted to 81.8% of equity, where 60.0% was asked" in text for text in said) == count
