import numpy as np
import pandas as pd
import pytest
from arch.data import sp500
from hypothesis import given, settings
from hypothesis import strategies as st

from btprep import ConfigError, Market, read_bars
from btprep.market.broker import Bar, open_accounts, trade
from btprep.market.cerebro import run_cerebro
from btprep.market.series import observe

REAL = read_bars(sp500.load())


def bars_of(opens, closes):
    prices = {"open": opens, "high": np.maximum(opens, closes), "low": np.minimum(opens, closes), "close": closes}
    return pd.DataFrame(prices, index=pd.date_range("2024-01-01", periods=len(opens)), dtype=float)


def simulate(market, bars, targets):
    """The account at each close."""
    rows = [Bar(*row) for row in bars[list(Bar._fields)].to_numpy()]
    accounts = [open_accounts(market, 1)]
    for target, last, bar in zip(targets, rows, rows[1:], strict=False):
        accounts.append(trade(np, market, accounts[-1], np.full((1, 1), float(target)), last.close, bar)[0])
    return accounts


def through_backtrader(market, bars, targets):
    accounts = []

    def decide(step, account):
        accounts.append(account)
        return targets[step]

    run_cerebro(market, bars, decide)
    return accounts


def column(accounts, name):
    return [getattr(account, name).item() for account in accounts]


both_engines = pytest.mark.parametrize("engine", [simulate, through_backtrader])


@both_engines
def test_an_order_is_sized_at_the_close_filled_at_the_next_open_and_then_held(engine):
    bars = bars_of(opens=[100, 102, 110, 90], closes=[100, 105, 108, 95])
    accounts = engine(Market(cash=1000, fee=0.01, slippage=0.01), bars, [0.5, 0.5, 0, 0])
    bought = 1000 - 5 * 103.02 * 1.01
    sold = bought + 5 * 90 * 0.99  # the open is the bar's low, so nothing slips
    assert column(accounts, "size") == [0, 5, 5, 0]
    assert column(accounts, "equity") == pytest.approx([1000, bought + 5 * 105, bought + 5 * 108, sold])


@both_engines
def test_an_all_in_order_fills_on_credit_after_a_gap(engine):
    accounts = engine(Market(cash=1000, fee=0.001), bars_of([100, 101], [100, 101]), [1, 1])
    assert accounts[1].size == 10
    assert accounts[1].cash == pytest.approx(-11.01)


@both_engines
def test_a_ruined_short_is_closed_even_with_negative_equity_and_never_trades_again(engine):
    bars = bars_of([100, 100, 250, 50, 50], [100, 250, 250, 50, 50])
    accounts = engine(Market(cash=1000, fee=0), bars, [-1, -1, 1, 1, 1])
    assert column(accounts, "size") == [0, -10, 0, 0, 0]
    assert column(accounts, "equity") == [1000, -500, -500, -500, -500]
    assert column(accounts, "ruined") == [False, True, True, True, True]
    assert np.isfinite(column(accounts, "last_return")).all()


def test_ruin_stands_when_the_closing_fill_recovers():
    accounts = simulate(Market(cash=1000, fee=0, ruin=0.5), bars_of([100, 100, 90, 90], [100, 40, 90, 90]), [1, 1, 1])
    assert column(accounts, "equity") == [1000, 400, 900, 900]
    assert column(accounts, "ruined") == [False, True, True, True]


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    fee=st.sampled_from([0, 1e-4, 5e-3]),
    slippage=st.sampled_from([0, 1e-3, 0.05]),
    scale=st.sampled_from([1e-8, 1, 1e4]),
)
def test_the_simulator_keeps_the_same_account_as_backtrader(seed, fee, slippage, scale):
    rng, market = np.random.default_rng(seed), Market(fee=fee, slippage=slippage)
    bars = REAL.iloc[4 * seed :][:150] * scale
    targets = rng.choice([-2, -1, -0.5, 0, 0.5, 1, 3], 75).repeat(2)
    ours, theirs = simulate(market, bars, targets), through_backtrader(market, bars, targets)
    for name in ("target", "size", "equity", "peak", "bars_held", "ruined"):
        assert column(ours, name) == pytest.approx(column(theirs, name), rel=1e-9, abs=0)
    held = np.array(column(ours, "size")) != 0
    np.testing.assert_allclose(*(np.array(column(accounts, "entry"))[held] for accounts in (ours, theirs)), rtol=1e-9)


def seen_at_the_end(bars, cash, volatility=0.01):
    market = Market(cash=cash)
    account = simulate(market, bars, [1] * 10 + [-1] * len(bars))[-1]
    return observe(np, market, account, bars.close.iloc[-1], np.full((1, 1), volatility))[0, 0]


def test_the_account_looks_the_same_at_any_price_and_cash():
    usual = seen_at_the_end(REAL[:30], cash=1e5)
    assert np.all(usual != 0)
    np.testing.assert_allclose(seen_at_the_end(REAL[:30] * 1e-9, cash=1), usual, rtol=1e-9)


def test_what_the_policy_sees_is_bounded_on_flat_prices_and_after_ruin():
    for closes in ([100] * 13, [100] * 12 + [900]):
        assert np.all(np.abs(seen_at_the_end(bars_of([100] * 13, closes), cash=1, volatility=0)) <= 4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fees": 0.1}, "Did you mean 'fee'"),
        ({"fee": -1}, "fee = -1"),
        ({"fee": float("nan")}, "finite"),
        ({"positions": [1]}, "two or more"),
        ({"positions": [1, 1]}, "each once"),
        ({"episode_bars": 0}, "episode_bars = 0"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        Market(**given)
