"""Agents with default settings, on markets where the right answer is known. Run with -s to see the figures."""

from pathlib import Path

import numpy as np
import pytest

import btprep as bp
from benchmarks.own_encoders import ENCODERS, share_found
from btprep.config import Config, make_agent, read_config
from networks.autoencoder import pretrain
from tests.helpers import share_of_the_best_rule
from tests.networks.test_networks import POLICIES as READY_MADE


def split_market(correlation, seed):
    bars = bp.synthetic.autocorrelated(70_000, correlation=correlation, seed=seed)
    return bars, *bp.split(bars, test=2 / 7)


def shares_found(agent, correlation, steps):
    """On unseen bars, and on the same bars priced a billion times lower."""
    bars, train, test = split_market(correlation, seed=agent.seed + 10)
    agent.fit(train, steps, progress=False)
    results = [agent.backtest(test * scale, history=train * scale) for scale in (1, 1e-9)]
    shares = [share_of_the_best_rule(result, bars, correlation) for result in results]
    print(f"correlation {correlation}, seed {agent.seed}: {shares[0]:.1%} and {shares[1]:.1%} of the best rule")
    return shares


def test_it_finds_a_planted_edge():
    assert min(shares_found(bp.Agent(algorithm=bp.PPO(), market=bp.Market(fee=0)), -0.3, steps=200_000)) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("correlation", "seed"), [(0.25, 0), (0.25, 1), (-0.3, 2), (-0.3, 3)])
def test_the_defaults_earn_four_fifths_of_the_best_rule(correlation, seed):
    assert (
        min(shares_found(bp.Agent(algorithm=bp.PPO(), market=bp.Market(fee=0), seed=seed), correlation, steps=300_000))
        >= 0.8
    )


@pytest.mark.slow
def test_the_benchmarks_settings_do_too():
    agent = make_agent(read_config(Path(__file__).parents[1] / "benchmarks" / "benchmark.toml"))
    assert min(shares_found(agent, -0.4, steps=600_000)) >= 0.8


@pytest.mark.slow
def test_it_rides_a_slow_sine_where_a_fee_costs_several_bars_of_profit():
    train, test = bp.split(bp.synthetic.sine(amplitude=0.001))
    result = bp.Agent(algorithm=bp.PPO()).fit(train, progress=False).backtest(test, history=train)
    swings = np.abs(np.diff(np.log(test.close))).sum()
    print(f"sine: {result.total_return:.2%} of {swings:.2%} in {len(result.trades)} trades")
    assert result.total_return > 0.5 * swings


@pytest.mark.slow
def test_it_trades_a_cointegrated_pair_at_a_profit_on_unseen_bars():
    train, test = bp.split(bp.synthetic.cointegrated(50_000, ratio=2.5))
    policy = bp.RecurrentPolicy(["zscore(a.close - 2.5 * b.close, 256)"])
    agent = bp.Agent(policy, bp.Market(pair=("a", "b"), hedge_ratio=2.5), bp.PPO()).fit(train, 200_000, progress=False)
    result = agent.backtest(test, history=train)
    print(f"pair: {result.total_return:.1%} in {len(result.trades)} trades. {result.verdict()}")
    assert result.total_return > 0
    assert result.verdict().edge


@pytest.mark.slow
def test_it_finds_nothing_in_a_random_walk():
    _, train, test = split_market(0, seed=4)
    result = (
        bp.Agent(algorithm=bp.PPO(), market=bp.Market(fee=0)).fit(train, progress=False).backtest(test, history=train)
    )
    returns = np.diff(np.log(result.frame.equity))
    t_statistic = returns.mean() / returns.std() * np.sqrt(len(returns))
    print(f"random walk: t = {t_statistic:.2f}")
    assert abs(t_statistic) < 3


@pytest.mark.slow
@pytest.mark.parametrize("fee", [0.0001, 0.001])
def test_with_fees_on_a_random_walk_it_stops_trading(fee):
    _, train, test = split_market(0, seed=5)
    agent = bp.Agent(algorithm=bp.PPO(), market=bp.Market(fee=fee)).fit(train, progress=False)
    traded, trades = agent.learning_curve["traded"], len(agent.backtest(test, history=train).trades)
    print(f"fee {fee}: traded at {traded.iloc[0]:.1%} of steps, then {traded.iloc[-1]:.1%}; {trades} trades held out")
    assert traded.iloc[-1] < traded.iloc[0] / 4
    assert trades < len(test) / 200


POLICIES = {
    "causal_conv": {},
    "autoencoder": {},
    **{cell: {"cell": cell} for cell in ("gru", "mingru", "layer_norm_lstm")},
    "feed_forward": {"name": "feed_forward"},
    "separate_critic": {"separate_critic": True},
    "continuous": {},
    **READY_MADE,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_every_model_finds_a_planted_edge(name):
    bars, train, test = split_market(-0.3, seed=10)
    market = {"fee": 0, "continuous": name == "continuous"}
    agent = make_agent(Config(policy=POLICIES[name], market=market, algorithm={"name": "ppo"})).fit(train, 0)
    if name == "autoencoder":
        stream = agent.policy.streams["market"]
        pretrain(stream.encoder, train, stream.expressions)
    result = agent.fit(train, 200_000, progress=False).backtest(test, history=train)
    assert share_of_the_best_rule(result, bars, -0.3) >= 0.6


@pytest.mark.slow
@pytest.mark.parametrize("name", ENCODERS)
def test_a_small_keras_encoder_finds_most_of_it_too(name):
    assert share_found(name, seed=0) >= 0.6


@pytest.mark.slow
@pytest.mark.parametrize("policy", [bp.SparsePolicy, bp.FeedForwardPolicy, bp.RecurrentPolicy])
def test_direct_finds_a_strong_pattern_with_any_stock_policy(policy):
    assert min(shares_found(bp.Agent(policy(), bp.Market(fee=0), bp.Direct()), -0.3, steps=None)) >= 0.9
