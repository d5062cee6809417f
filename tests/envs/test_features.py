"""Where the environments meet TensorFlow: ready-made features, and what a policy makes of the same bars."""

import gymnasium as gym
import numpy as np
import pytest
import talib
from gymnasium.utils.env_checker import check_env

import btprep as bp
from btprep.envs.spaces import volatility
from btprep.layers import Features
from btprep.strategies.policies.policy import VOLATILITY
from tests.envs.playing import BACKTRADER, BOTH, LONG, TRADING, assert_alike, from_the_top, make, play
from tests.envs.test_strategies import Averages
from tests.helpers import cached, lively, small_agent
from tests.market.markets import REAL, THREE
from tests.test_docs import blocks

BARS = REAL[:200]
SEVERAL = {symbol: bars.loc["1999"] for symbol, bars in THREE.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(("bars", "rules"), [(BARS, {}), (SEVERAL, {"portfolio": True, "continuous": True})])
def test_features_are_one_flat_vector_that_passes_gymnasiums_checks(name, bars, rules):
    env = gym.make(name, bars=bars, market=bp.Market(**rules), features=True).unwrapped
    check_env(env, skip_render_check=True)
    observation = env.reset(seed=0)[0]
    assert (observation.ndim, observation.dtype) == (1, np.float32)
    assert np.abs(observation).max() < 8


@pytest.mark.parametrize("features", ["rsi(close, 14)", Features("rsi(close, 14)", ["close"])])
def test_features_are_warmed_up_and_followed_by_the_account(features):
    steps = from_the_top(make(TRADING, BARS, features=features, window=3), [LONG] * 5)
    raw = from_the_top(make(TRADING, BARS, warmup=16), [LONG] * 5)
    rsi = talib.RSI(BARS.close, 14).to_numpy()
    for row, (step, (seen, *_)) in enumerate(zip(steps, raw, strict=True), 16):
        np.testing.assert_allclose(step.observation, [*rsi[row - 2 : row + 1], *seen["account"], 1, 1], rtol=1e-6)


def test_a_strategys_numbers_join_the_features():
    env = make(BACKTRADER, BARS, features="sma(close, 10)", strategy=Averages)
    observation = play(env, [LONG], seed=0)[-1].observation
    assert observation in env.observation_space
    assert observation[0] == pytest.approx(observation[1])


def test_features_may_read_other_instruments_and_set_a_hedge_ratio():
    rules = {"pair": ["spx", "oil"], "hedge_ratio": "sma(spx.close / oil.close, 5)"}
    steps = [from_the_top(make(name, SEVERAL, rules, features="oil.close"), [LONG] * 6) for name in BOTH]
    assert_alike(*steps)
    first, second = steps[0][-1].info["size"]
    assert -second / first == pytest.approx((SEVERAL["spx"].close / SEVERAL["oil"].close)[:5].mean())
    assert steps[0][0].observation[0] == pytest.approx(SEVERAL["oil"].close.iloc[0])


def test_the_account_is_scaled_by_a_policys_volatility():
    expected = cached(Features(VOLATILITY, ["close"]), BARS)[:, 0]
    np.testing.assert_allclose(volatility(BARS.close.to_numpy()), expected, rtol=1e-9)


def test_an_agents_backtest_is_replayed_to_the_same_equity():
    market = bp.Market(fee=0.001, slippage=0.001, interest=0.1, continuous=True)
    frame = lively(small_agent(market=market), BARS).backtest(BARS).frame
    assert frame.target.nunique() > 20
    for name in BOTH:
        env = gym.make(name, bars=BARS, market=market, window=1)
        steps = play(env, frame.target, options={"start": frame.index[0]})
        np.testing.assert_allclose([step.info["equity"] for step in steps], frame.equity, rtol=1e-9)


def test_the_manuals_indicator_has_the_same_values_in_the_graph():
    example = {}
    exec(next(block for block in blocks("docs/environments.md", "python") if "get_observation" in block), example)
    assert len(example["from_backtrader"]) > 100
    np.testing.assert_allclose(example["from_backtrader"], example["from_the_graph"], rtol=1e-9)
    np.testing.assert_allclose(
        example["from_backtrader"], talib.RSI(example["bars"].close)[example["times"]], rtol=1e-9
    )
