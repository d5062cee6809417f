"""The account that Direct differentiates sees the market's money and sizers as the simulator does."""

import numpy as np
import pytest
import tensorflow as tf

from btprep import Impact, Market
from btprep.learning.direct.account import gains_and_costs
from tests.market.markets import REAL, THREE, bars_of, panel_of, simulator, with_events

SMALL = 1e-6  # a leverage at which equity barely moves, as that account takes it not to
RNG = np.random.default_rng(0)
BARS = {
    "spx": with_events(REAL.loc[:, :"volume"][:60], RNG).assign(delisting_return=np.nan),
    "ndx": with_events(THREE["ndx"].loc[:, :"volume"][5:45].drop(REAL.index[[9, 20]]), RNG),
}
BARS["ndx"].loc[REAL.index[44], "delisting_return"] = -0.3
BARS = {symbol: x.assign(volatility=RNG.uniform(0.1, 0.3, len(x))) for symbol, x in BARS.items()}


def net_returns(market, bars, positions):
    panel = panel_of(market, bars)
    sequence = tf.nest.map_structure(lambda x: tf.constant(x[None]), panel.bars)
    gain, cost = gains_and_costs(market, positions[None, :-1], sequence)
    return (gain - cost)[0], panel


@pytest.mark.parametrize(
    "rules",
    [
        {"fx": "exchange", "unit_fee": 0.5},
        {"fx": "exchange", "multiplier": {"spx": 50, "ndx": 20}, "unit_fee": 5, "spread": 0.25},
        {"costs": [Impact(1)], "cash": 1e15},
        {"rebalance": "1W", "universe": "volatility < 0.28"},
        {"allocation": "weights", "max_weight": 0.5 * SMALL},
        {"target_volatility": 0.1, "volatility_of": "asset"},
    ],
    ids=list,
)
def test_it_equals_the_simulator_through_splits_rolls_and_a_delisting(rules):
    market = Market(portfolio=True, leverage=SMALL, fee=0.002, **rules)
    positions = np.random.default_rng(1).choice([-1, -0.3, 0, 0.6], (20, 2)).repeat(3, axis=0)
    found, panel = net_returns(market, BARS, tf.constant(positions))
    expected = np.diff(simulator(market, panel, positions).after.equity[:-1, 0] / market.cash, prepend=1)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize(("position", "yearly"), [(0, 0), (0.5, -0.04), (1, -0.04 - 0.1)])
def test_its_returns_are_those_above_cash_and_borrowing_costs(position, yearly):
    market = Market(fee=0, leverage=2, cash_rate=0.04, interest=0.1)
    found, _ = net_returns(market, bars_of([100] * 4), tf.fill([4, 1], np.float64(position)))
    np.testing.assert_allclose(found[1:], yearly / 365, atol=1e-15)


def test_impact_gives_the_gradient_the_accounts_real_size():
    bars, slopes = bars_of([100] * 3, volume=1e4, volatility=0.02), []
    for cash in (1e4, 1e6):
        positions = tf.constant([[0.5], [0.5], [0.0]], tf.float64)
        with tf.GradientTape() as tape:
            tape.watch(positions)
            total = tf.reduce_sum(net_returns(Market(fee=0, cash=cash, costs=[Impact(1)]), bars, positions)[0])
        slopes.append(tf.convert_to_tensor(tape.gradient(total, positions)).numpy()[0, 0])
    assert slopes == pytest.approx([-1.5 * 0.02 * (0.5 * cash / 1e6) ** 0.5 for cash in (1e4, 1e6)])
