"""The softmax allocation, against plain NumPy and in every loop."""

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.market.markets import REAL, THREE, backtrader, bars_of, compiled, free, simulator, trade

DAYS = pd.date_range("2024-01-01", periods=12)


def softmax(**rules):
    return free(portfolio=True, allocation="softmax", **rules)


def targets(result):
    return result.frame.filter(like="target").to_numpy()


def constant(assets):
    return {f"s{n}": bars_of([100] * 3) for n in range(assets)}


@pytest.mark.parametrize("engine", [simulator, backtrader, compiled])
def test_it_equals_numpy_as_assets_list_delist_leave_the_universe_and_miss_a_bar(engine):
    bars = {
        "always": bars_of([100] * 12, inside=1),
        "late": bars_of([50] * 8, times=DAYS[4:], inside=1),
        "delisted": bars_of([20] * 8, inside=1, delisting_return=[np.nan] * 7 + [-0.1]),
        "holiday": bars_of([10] * 11, times=DAYS.delete(5), inside=[1] * 8 + [0, 0, 1]),
    }
    members = np.ones((12, 4), bool)
    members[:4, 1] = members[7:, 2] = members[9:11, 3] = False
    positions = np.random.default_rng(0).uniform(-0.3, 0.3, (12, 4))
    odds = np.exp(10 * positions) * members
    odds[5, 3] = 0
    expected = 2 * odds / (1 + odds.sum(axis=1, keepdims=True))
    expected[5] *= 1 - expected[4, 3] / 2  # the others divide what the absent asset leaves
    expected[5, 3] = expected[4, 3]
    np.testing.assert_allclose(
        targets(trade(softmax(universe="inside", leverage=2), bars, positions, engine)), expected
    )


def test_positions_within_one_span_from_nearly_all_cash_to_nearly_all_in_one_asset():
    weights = targets(trade(softmax(), constant(100), [[-1] * 100, [1] + [0] * 99, [1e6] + [0] * 99]))
    assert (weights[0].sum() < 0.01, weights[1, 0] > 0.99, weights[2, 0]) == (True, True, 1)


def test_positions_that_are_all_zero_sell_everything():
    result = trade(softmax(), constant(2), [[1, 1], [0, 0], [0, 0]])
    assert (result.units.iloc[1].all(), result.units.iloc[2].any()) == (True, False)


def test_a_halted_account_holds_nothing():
    result = trade(softmax(max_drawdown=0.1), {"a": bars_of([100, 100, 50, 50]), "b": bars_of([9] * 4)}, [[1, 0]] * 4)
    assert (result.units.iloc[2].all(), result.units.iloc[3].any()) == (True, False)


def test_a_stopped_asset_may_be_bought_again_once_its_score_has_fallen_to_that_of_cash():
    bars = {"a": bars_of([100, 100, 80, 80, 80, 80]), "b": bars_of([9] * 6)}
    weights = targets(trade(softmax(stop_loss=0.1), bars, [[1, 0.5]] * 4 + [[-1, 0.5], [1, 0.5]]))
    assert weights[:, 0].round(1).tolist() == [1, 1, 0, 0, 0, 1]


def test_the_band_is_a_fraction_of_the_leveraged_position():
    result = trade(softmax(leverage=2, band=0.2), constant(2), [[-0.15, -1], [0, -1], [0, -1]])
    assert (targets(result)[0, 0] > 0.2, result.units.iloc[1].any(), result.units.iloc[2, 0] > 0) == (True, False, True)


def test_a_backtest_its_audit_and_a_trader_agree_and_hold_nothing_during_the_warm_up():
    bars = {"spx": REAL.loc[:, :"volume"][:40], "ndx": THREE["ndx"].loc[:, :"volume"][10:40].drop(REAL.index[25])}
    agent = bp.Agent(bp.Rule("10 * (close / sma(close, 5) - 1)"), softmax(fee=0.001))
    result, trader = agent.backtest(bars), agent.live()
    live = {t: trader.step({s: x.loc[t] for s, x in bars.items() if t in x.index}) for t in bars["spx"].index}
    found = pd.DataFrame([live[time] for time in result.frame.index], dtype=float)
    np.testing.assert_allclose(found.fillna(0), targets(result), rtol=1e-9)
    assert (result.units.ndx[: REAL.index[14]].any(), result.units.iloc[-1].all()) == (False, True)
    assert agent.audit(bars).agrees


@pytest.mark.slow
def test_an_agent_that_direct_keeps_flat_holds_nothing():
    bars = {f"s{n}": bp.synthetic.random_walk(1500, seed=n)[100 * n :] for n in range(3)}
    market = bp.Market(portfolio=True, allocation="softmax", continuous=True)
    with pytest.warns(bp.BtprepWarning, match="flat"):
        agent = bp.Agent(market=market, algorithm=bp.Direct()).fit(bars, progress=False)
    later = {f"s{n}": bp.synthetic.random_walk(600, seed=9 + n) for n in range(3)}
    assert agent.backtest(later).trades.empty
    agent.trade_anyway()
    weights = targets(agent.backtest(later))
    assert weights.min() >= 0 < weights.sum(axis=1).max() <= 1
