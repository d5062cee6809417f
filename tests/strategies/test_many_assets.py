"""Cross-sectional features in every kind of strategy: in training, backtests, the live trader and the export."""

import functools

import gymnasium as gym
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from benchmarks.assets import best_rule, sharpe
from btprep.layers import Features, ForecastData
from btprep.learning.direct.account import gains_and_costs
from tests.helpers import small_agent, small_policy
from tests.layers.test_cross_sections import BARS, CLOSES, PRESENT, RETURNS, by_pandas
from tests.live.agents import assert_same, backtested, exported, restless, rows_of, stepped
from tests.market.markets import panel_of

PORTFOLIO, APART = bp.Market(portfolio=True, fee=0.001, episode_bars=20), bp.Market(fee=0.001, episode_bars=20)
FEATURES = ["ema(cs_rank(returns(close, 2), sector), 3, learn=True, max_period=4)", "standardise(cs_demean(volume))"]
LONG = {symbol: x for symbol, x in BARS.items() if symbol != "g"}


def forecaster():
    features = Features(["sma(cs_zscore(returns(close)), 2)", "standardise(cs_demean(volume))"], ["close", "volume"])
    data = ForecastData(features, window=3, target="cs_rank(returns(close))")
    layers = [data.input(), features, keras.layers.Cropping1D((data.lead_in, 0)), keras.layers.Flatten()]
    return bp.Forecaster(keras.Sequential([*layers, keras.layers.Dense(1)]), data, "cs_demean(forecast) / 2", epochs=1)


@functools.cache
def agent_of(kind):
    if kind == "forecaster":
        return bp.Agent(forecaster(), PORTFOLIO).fit(BARS, progress=False)
    if kind == "policy":
        features = ["sma(cs_rank(returns(close, 2), sector), 2) - 0.5", FEATURES[1]]
        return restless(small_agent(small_policy(features=features), market=PORTFOLIO), BARS)
    rule = bp.Rule("ema(cs_rank(sma(cs_rank(returns(close, 2)), 3), sector), 4) + 20 * cs_mean(returns(close)) - 0.5")
    return bp.Agent(rule, APART if kind == "rule in separate accounts" else PORTFOLIO)


def test_a_rule_holds_the_top_and_the_bottom_as_pandas_picks_them():
    rule = bp.Rule("(cs_rank(returns(close, 5)) > 0.7) - (cs_rank(returns(close, 5)) < 0.3)")
    ranks, market = by_pandas("cs_rank", RETURNS), bp.Market(portfolio=True, continuous=True, fee=0.001)
    expected = bp.backtest((1.0 * (ranks > 0.7) - (ranks < 0.3)).where(ranks.notna()), BARS, market).frame
    assert_same(backtested(bp.Agent(rule, market), BARS), expected.filter(regex="^(target|equity)")[5:])


@pytest.mark.parametrize(
    "kind", ["rule", "rule in separate accounts", "forecaster", pytest.param("policy", marks=pytest.mark.slow)]
)
def test_a_trader_decides_as_the_backtest_does(kind):
    agent, bars = agent_of(kind), LONG if "separate" in kind else BARS
    live = stepped(agent.live(symbols=list(bars)), rows_of(bars))
    assert_same(live, backtested(agent, bars), 1e-5 if kind == "forecaster" else 1e-9)


@pytest.mark.slow
def test_an_export_follows_the_cross_section_and_the_clocks(tmp_path):
    times = pd.date_range("2024-03-08", periods=len(CLOSES), freq="h", tz="UTC")
    bars = {symbol: x.set_axis(times[PRESENT[symbol]]) for symbol, x in BARS.items()}
    zone = "zone='America/New_York'"
    rule = f"cs_rank(close / timeframe('4h', '1h', {zone}, offset='1h').close, sector) * time_of_day({zone}).sin"
    agent = bp.Agent(bp.Rule(rule), PORTFOLIO)
    expected = backtested(agent, bars)
    assert_same(exported(agent, bars, tmp_path, history=3)[0], expected)


@pytest.mark.slow
def test_a_forecaster_is_saved_explained_and_reported(tmp_path):
    agent = agent_of("forecaster")
    agent.save(tmp_path)
    pd.testing.assert_frame_equal(backtested(bp.load(tmp_path), BARS), backtested(agent, BARS))
    assert agent.explain(BARS, repeats=1).importance.ne(0).all()
    assert "cs_zscore(returns(close))" in agent.report(BARS).html


@pytest.mark.slow
def test_a_policy_is_shown_the_cross_section_and_its_own_call_agrees():
    agent = agent_of("policy")
    layer = agent.policy.streams["market"].features
    shown, expected = agent.read_out(BARS).features["market"], bp.compute_features(BARS, layer)
    pd.testing.assert_frame_equal(shown["e"].loc[expected["e"].index[5:]], expected["e"][5:], check_freq=False)

    bars = {
        symbol: BARS["a"].sample(frac=1, random_state=n).set_axis(BARS["a"].index) for n, symbol in enumerate("xyz")
    }
    columns = np.stack([x[list(agent.policy.columns)].assign(time=0.0) for x in bars.values()])
    twice = agent.policy.streams["market"](np.concatenate([columns, columns[::-1] ** 2]), assets=3)
    encoded = agent.read_out(bars).encodings["market"]["y"]
    np.testing.assert_allclose(twice[1, -len(encoded) :], encoded, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [bp.PPO(unroll=8), bp.VTrace(unroll=8), bp.DQN(unroll=8), bp.Direct(members=2, stay_flat=False)],
    ids=repr,
)
def test_every_learner_trains_on_them(algorithm):
    bars = {
        symbol: x.assign(sector=1.0 * (symbol < "s2"))
        for symbol, x in bp.synthetic.relative_value(300, assets=4).bars.items()
    }
    policy = small_policy(features=FEATURES, linear_path=False)  # or Direct may keep the linear path alone
    agent = bp.Agent(policy, PORTFOLIO, algorithm, bp.Workers(envs=4)).fit(bars, 0)
    average = agent.policy.streams["market"].features.stages[2]
    assert agent.fit(bars, 1500, progress=False).steps
    assert average.current_periods != pytest.approx([3], abs=1e-5)


def test_an_environment_observes_them():
    env = gym.make(
        "btprep/Trading-v0", bars=LONG, market=bp.Market(portfolio=True), features="cs_rank(returns(close, 5))"
    )
    observation, info = env.reset(seed=0)
    np.testing.assert_allclose(
        observation[: len(LONG)], by_pandas("cs_rank", RETURNS).loc[info["time"], list(LONG)], atol=1e-6
    )


def test_one_instrument_is_refused_by_every_way_in():
    agent, pair = bp.Agent(bp.Rule("cs_rank(close)")), bp.Market(pair=("a", "b"))
    for call in (
        lambda: agent.backtest(BARS["a"]),
        lambda: agent.live().step(next(BARS["a"].itertuples())),
        lambda: bp.Agent(bp.Rule("cs_rank(close)"), pair).backtest(BARS),
        lambda: bp.Agent(forecaster()).fit(BARS["a"]),
        lambda: small_agent(small_policy(features=FEATURES)).fit(BARS["a"]),
    ):
        with pytest.raises(bp.DataError, match="needs several"):
            call()


def test_separate_accounts_whose_bars_start_apart_are_not_compared():
    late = {"a": BARS["a"], "b": BARS["b"].shift(5, "h")}
    with pytest.raises(bp.DataError, match="opens during"):
        bp.Agent(bp.Rule("cs_rank(close)")).backtest(late)
    assert set(bp.Agent(bp.Rule("sign(diff(close))")).backtest(late)) == {"a", "b"}


@pytest.mark.slow
def test_a_trader_warns_of_such_bars_and_refuses_a_local_clock_with_no_zone():
    with pytest.warns(bp.BtprepWarning, match="opens during"):
        bp.Agent(bp.Rule("cs_rank(close)")).live().warm_up({"a": BARS["a"], "b": BARS["b"].shift(5, "h")})
    with pytest.raises(bp.DataError, match="the bars' times have none"):
        bp.Agent(bp.Rule("time_of_day('Asia/Tokyo').sin")).live().step(next(BARS["a"].itertuples()))


@pytest.mark.slow
def test_direct_shortens_its_updates_as_the_assets_grow_in_number():
    market, sizes = bp.Market(portfolio=True, continuous=True, neutral=True), []
    for assets in (4, 300):
        frame = bp.synthetic.random_walk(2100)
        agent = bp.Agent(bp.SparsePolicy(["time_of_day().sin"]), market, bp.Direct())
        blocks = agent._state.prepare({f"s{n}": frame for n in range(assets)}).work
        sizes.append((blocks.batch_size, blocks.unroll))
    assert sizes == [(4, 256), (2, 48)]


@pytest.mark.slow
def test_direct_finds_a_faint_relative_edge_with_a_neutral_portfolio():
    market = bp.Market(portfolio=True, continuous=True, neutral=True, fee=0.0005, ruin=0)
    agent = bp.Agent(None, market, bp.Direct()).fit(bp.synthetic.relative_value().bars, progress=False)
    test, expected = bp.synthetic.relative_value(15_000, seed=1000)
    closes = pd.DataFrame({symbol: x.close for symbol, x in test.items()})
    targets = agent.backtest(test).frame.filter(regex="^target")
    assert targets.sum(axis=1).abs().max() < 1e-9
    assert sharpe(targets.to_numpy(), closes.loc[targets.index]) > 0.85 * best_rule(expected, closes)


@pytest.mark.slow
def test_a_rule_of_the_market_may_compare_assets_too():
    ranks = by_pandas("cs_rank", RETURNS)
    liquid = {symbol: x.assign(liquid=1.0 * (ranks[symbol] > 0.4)) for symbol, x in BARS.items()}
    found, expected = (
        backtested(bp.Agent(bp.Rule("sign(diff(close, 5))"), bp.Market(portfolio=True, tradable=text)), liquid)
        for text in ("cs_rank(returns(close, 5)) > 0.4", "liquid")
    )
    assert_same(found, expected)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_flat_neutral_portfolio_has_the_gradient_of_relative_returns(continuous):
    market = bp.Market(portfolio=True, neutral=True, continuous=continuous, fee=0)
    panel = panel_of(market, bp.synthetic.relative_value(2, assets=3).bars)
    positions = tf.zeros([1, 1, 3], tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(positions)
        gain, _ = gains_and_costs(market, positions, tf.nest.map_structure(tf.constant, panel.at(np.array([[0, 1]]))))
    returns = panel.bars.close[1] / panel.bars.close[0] - 1
    np.testing.assert_allclose(
        tape.gradient(gain, positions)[0, 0], (returns - returns.mean()) / (1 if continuous else 3)
    )
