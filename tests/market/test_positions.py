"""Known positions need no model and few bars, and give the result of the plain loop over every bar."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import btprep as bp
from btprep.evaluation import accounting
from btprep.evaluation.record import TABLES
from btprep.simulation.positions import Asked, PositionSimulator
from tests.helpers import run_python
from tests.market.markets import REAL, THREE, panel_of, trade

SKIPPING = {
    "slippage": st.just(0.002),
    "lot": st.just(0.5),
    "leverage": st.sampled_from([4, 15]),
    "ruin": st.just(0.85),
    "margin": st.just(0.1),
    "max_profit": st.just(0.1),
    "hours": st.just(["Mon-Thu 00:00-24:00"]),
    "tradable": st.just("range > 0.007"),
    "rebalance": st.just("1M"),
    "fx": st.just("rate"),
    "universe": st.just("range < 0.03"),
    "max_leverage": st.just(0.6),
    "delist_after": st.just(3),
}
HOLDINGS = [
    {"symbols": ["spx"]},
    {"portfolio": True},
    {"portfolio": True, "continuous": True, "neutral": True},
    {"pair": ["spx", "oil"], "hedge_ratio": 12.5},
]


def story(market, seed):
    rng, dates, bars = np.random.default_rng(seed), REAL.index[4 * seed :][:200], {}
    for symbol, whole in THREE.items():
        own = whole.loc[dates[rng.integers(15)] : dates[-1 - rng.integers(15)], "open":"volume"]
        own = own[rng.random(len(own)) > 0.02]
        bars[symbol] = own.assign(range=own.high / own.low - 1, rate=np.exp(rng.normal(0, 0.01, len(own)).cumsum()))
    positions = rng.choice([-1, -0.5, 0, 1], (12, 3 if market.portfolio else 1)).repeat(20, axis=0)
    panel = panel_of(market, bars)
    return bars, panel, Asked(positions[: len(panel)], np.zeros_like(positions[: len(panel)], bool))


def assert_the_same(found, expected):
    assert found.total_return == pytest.approx(expected.frame.equity.iloc[-1] / 1e5 - 1, rel=1e-9, abs=1e-12)
    assert (found.halted_at, found.ruined_at, found.limited) == (
        expected.halted_at,
        expected.ruined_at,
        expected.limited,
    )
    for name in (*TABLES, "trades", "round_trips", "by_asset", "delistings"):
        pd.testing.assert_frame_equal(getattr(found, name), getattr(expected, name), rtol=1e-9, atol=1e-7)


@pytest.mark.parametrize("holding", HOLDINGS, ids=str)
@settings(derandomize=True, max_examples=15, deadline=None, database=None, phases=[Phase.generate])
@given(seed=st.integers(0, 1000), rules=st.fixed_dictionaries({}, optional=SKIPPING))
def test_skipping_the_bars_on_which_nothing_happens_changes_nothing(holding, seed, rules):
    market = bp.Market(
        **holding | {name: x for name, x in rules.items() if name != "universe" or "pair" not in holding}
    )
    bars, panel, asked = story(market, seed)
    run = PositionSimulator(market, panel.bars)(asked)
    assert rules or len(run.rows) < len(panel) / 2
    assert_the_same(accounting.result_of_run(market, panel, run), trade(market, bars, asked.position))


@pytest.mark.parametrize("rules", [{"symbols": ["spx"], "stop_loss": 0.02}, {"portfolio": True}], ids=str)
def test_the_compiled_loop_and_numpys_give_the_same_result(rules, monkeypatch):
    monkeypatch.setattr("btprep.simulation.compiled_positions.CHUNK", 32)
    market = bp.Market(**rules)
    bars, panel, asked = story(market, seed=1)
    for most_plain in (0, 10_000):
        run = PositionSimulator(market, panel.bars, most_plain)(asked)
        assert_the_same(accounting.result_of_run(market, panel, run), trade(market, bars, asked.position))


def test_a_lone_bar_returns_nothing_since_no_order_can_fill():
    assert bp.backtest(pd.Series(1.0, REAL.index[:1]), REAL[:1]).total_return == 0


def test_a_small_backtest_of_targets_never_loads_tensorflow():
    code = """
import sys, numpy as np, btprep as bp
bars = bp.synthetic.trend(5000).bars
print(bp.backtest(np.sign(bars.close.diff()), bars, bp.Market(stop_loss=0.01)).summary()["bars"])
print("tensorflow" in sys.modules)
"""
    assert run_python(code).split() == ["5000", "False"]


def test_a_table_is_made_when_it_is_first_read_and_a_pickle_has_them_all(monkeypatch):
    made, make = [], accounting.round_trips
    monkeypatch.setattr(accounting, "round_trips", lambda *given: made.append(1) or make(*given))
    result = bp.backtest(np.sign(REAL.close.diff(20)), REAL)
    assert (result.total_return, len(made)) == (pytest.approx(result.frame.equity.iloc[-1] / 1e5 - 1), 0)
    copy = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(copy.round_trips, result.round_trips)
    assert (copy.total_return, len(made)) == (result.total_return, 1)
