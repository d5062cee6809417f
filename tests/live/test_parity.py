"""A backtest, a trader that is restarted, and the exported model, over 10,000 real bars."""

import pandas as pd
import pytest

import btprep as bp
from tests.helpers import small_agent, small_policy
from tests.live.agents import across_a_restart, assert_same, backtested, exported, own_parts, restless
from tests.market.markets import REAL, THREE

pytestmark = pytest.mark.slow

RETURNS = "zscore(diff(log(close)), 32)"
CASES = {
    "lstm": lambda: ({"features": [RETURNS, "(close - ema(close, [8, 32])) / atr(14)"]}, {"stop_loss": 0.03}),
    "gru": lambda: ({"cell": "gru", "features": [RETURNS, "rsi(close, 14) / 50 - 1"]}, {"continuous": True}),
    "trainable": lambda: ({"features": [RETURNS, "(close - ema(close, [4, 16], learn=True)) / atr(14)"]}, {}),
    "own parts": lambda: ({"features": [RETURNS], **own_parts()}, {}),
    "portfolio": lambda: ({"features": [RETURNS]}, {"portfolio": True, "hours": "Mon-Sat 00:00-24:00"}),
}


def concatenate_rows(first, second):
    """Two indices' twenty years as one series, since no bundled one is long enough."""
    later = second * (first.close.iloc[-1] / second.open.iloc[0])
    return pd.concat([first.shift(freq=-pd.Timedelta(weeks=1044)), later])


def check_parity(case, bars, folder):
    """Returns how far the trader's and the model's targets are from the backtest's."""
    policy, rules = CASES[case]()
    agent = restless(small_agent(small_policy(**policy), market=bp.Market(ruin=0, **rules)), bars)
    expected = backtested(agent, bars)
    others = across_a_restart(agent, bars, folder / "state"), exported(agent, bars, folder)[0]
    for found in others:
        assert_same(found, expected, 1e-5 if agent.market.continuous else 1e-9)
    return [(found - expected).filter(like="target").abs().max().max() for found in others]


@pytest.mark.parametrize("case", CASES)
def test_all_three_make_the_same_decisions(case, tmp_path):
    bars = concatenate_rows(REAL, THREE["ndx"])
    assert len(bars) > 10_000
    check_parity(
        case, {"a": bars, "b": concatenate_rows(THREE["oil"], REAL)[500:]} if case == "portfolio" else bars, tmp_path
    )
