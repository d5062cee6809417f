"""`Direct`: its account against the simulator, its gradient against finite differences, and its agents."""

import functools
import json
import warnings
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from bs4 import BeautifulSoup

import btprep as bp
from benchmarks import faint_edges
from btprep._runtime.graphs import take
from btprep.learning.direct.account import follow, gains_and_costs, smooth_positions
from btprep.learning.direct.blocks import Blocks
from btprep.learning.direct.held_out import HeldOut
from btprep.simulation.cache import FeatureCache
from btprep.strategies.policies.heads import Aim
from tests.cli.commands import btprep
from tests.market.markets import REAL, THREE, bars_of, panel_of, simulator, with_cost_columns
from tests.strategies import test_every_kind as ways

STEPS = 48
DAYS = with_cost_columns(REAL[: STEPS + 1], np.random.default_rng(0))
HOURS = bp.synthetic.trend(STEPS + 1).bars
UNALIGNED = {"spx": REAL[: STEPS + 1], "ndx": THREE["ndx"][: STEPS + 1].drop(REAL.index[[5, 6, 20]])}
ALIGNED = {symbol: THREE[symbol][: STEPS + 1] for symbol in UNALIGNED}
SMOOTH_MARKETS = {
    "costs": ({"fee": 0.001, "slippage": 0.004, "spread": "width", "funding": "rate"}, DAYS),
    "interest": ({"interest": 0.3}, bars_of(np.full(STEPS + 1, 50.0), times=DAYS.index)),
    "hours": ({"hours": "03:00-15:00", "decide_every": 4}, HOURS),
    "portfolio": ({"portfolio": True}, UNALIGNED),
    "weights": ({"portfolio": True, "continuous": True}, ALIGNED),
    "pair": ({"pair": ("spx", "ndx"), "hedge_ratio": 0.5}, UNALIGNED),
    "futures": (
        {"multiplier": 50, "unit_fee": 20, "target_volatility": 0.1, "tradable": "volatility < 0.25"},
        DAYS.assign(volatility=np.random.default_rng(0).uniform(0.1, 0.3, STEPS + 1)),
    ),
}


def as_sequence(panel):
    return tf.nest.map_structure(lambda x: tf.constant(x[None]), panel.bars)


@pytest.mark.parametrize("name", SMOOTH_MARKETS)
def test_the_account_equals_the_simulator_where_equity_barely_moves(name):
    settings, bars = SMOOTH_MARKETS[name]
    market = bp.Market(leverage=1e-6, **{"fee": 0.002} | settings)
    panel, stride = panel_of(market, bars), market.decide_every
    positions = np.random.default_rng(1).choice([-1, -0.3, 0, 0.6, 0.6], (STEPS // stride + 1, len(panel.frames)))
    equity = simulator(market, panel, positions.repeat(stride, axis=0)).after.equity[:STEPS, 0] / market.cash
    expected = np.diff(equity, prepend=1).reshape(-1, stride).sum(axis=1)
    gain, cost = gains_and_costs(market, tf.constant(positions[None, :-1]), as_sequence(panel))
    assert np.count_nonzero(cost) > 3
    np.testing.assert_allclose((gain - cost)[0], expected, rtol=1e-4, atol=1e-15)


def test_the_band_along_a_sequence_equals_the_head_bar_by_bar():
    market, aims = bp.Market(), np.random.default_rng(2).uniform(-1, 1, (1, STEPS + 1, 1)).astype(np.float32)
    band, expected = np.full_like(aims, 0.4), [aims[:, 0]]
    for step in range(STEPS + 1):
        expected.append(Aim(aims[:, step], band[:, step], expected[-1], ()).choose(()))
    found = follow(market, Aim(tf.constant(aims), band, (), ()), as_sequence(panel_of(market, DAYS)))
    np.testing.assert_array_equal(found, np.stack(expected[1:], axis=1))
    assert 10 < np.count_nonzero(np.diff(found, axis=1)) < STEPS - 10


@pytest.mark.parametrize(("objective", "discrete"), [("sharpe", False), ("drawdown", True), ("mean_variance", False)])
def test_the_gradient_equals_finite_differences(objective, discrete):
    market, rng = bp.Market(**SMOOTH_MARKETS["costs"][0]), np.random.default_rng(3)
    bars, risk = as_sequence(panel_of(market, DAYS)), np.float64(0.01)

    def score(x):  # the aims, and then the band
        actions = follow(market, Aim(x[None, :-1, None], x[-1], (), ()), take(bars, np.s_[:, :-1]))
        gain, cost = gains_and_costs(market, smooth_positions(actions, market.positions, discrete), bars)
        return bp.Direct(objective=objective).score((gain - cost) / risk, tf.ones_like(gain), risk)

    x, direction = tf.constant(np.r_[rng.uniform(-1, 1, STEPS), 0.2]), rng.normal(0, 1e-7, STEPS + 1)
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = score(x)
    slope = np.dot(tf.convert_to_tensor(tape.gradient(value, x)), direction)
    assert slope == pytest.approx((score(x + direction) - score(x - direction)).numpy() / 2, rel=1e-5, abs=0)


def test_the_drawdown_objective_minds_the_order_of_returns_and_sharpe_does_not():
    mixed, bunched, counted = tf.constant([[2.0, -1] * 8]), tf.constant([[2.0] * 8 + [-1] * 8]), tf.ones([1, 16])
    names = "sharpe", "drawdown"
    sharpe, drawdown = (functools.partial(bp.Direct(objective=x).score, counted=counted, risk=1.0) for x in names)
    assert sharpe(mixed) == sharpe(bunched)
    assert drawdown(mixed) > 2 * drawdown(bunched)


def test_blocks_test_each_bar_once_and_keep_it_and_its_neighbours_from_that_member():
    bars = {"a": bp.synthetic.random_walk(900), "b": bp.synthetic.random_walk(900, seed=1)[300:]}
    agent = bp.Agent(bp.Rule("sign(diff(close))"))
    cache = FeatureCache(agent._state.strategy, bars, agent.market)
    blocks = Blocks(bp.Direct(members=3, gap=10, unroll=16), agent._state.strategy, agent.market, cache, "")
    tested = [np.concatenate([test.rows[test.counted] for test in own]) for own in blocks.tests]
    assert sorted(np.concatenate(tested)) == [row for span in cache.data.spans for row in span[:-1]]

    times, closes = cache.data.times, pd.Index(cache.data.bars.close[:, 0])
    batches = [blocks.batch(update, 0.5, current=np.ones(3, bool)) for update in range(5)]
    for member, rows in enumerate(tested):
        seen = np.concatenate([x.bars.close[:, :-1, 0][counted[member] > 0] for x, _, counted in batches])
        learnt = times[closes.get_indexer(seen)].unique()
        distances = np.abs(learnt.to_numpy()[:, None] - times[rows].to_numpy())
        assert distances.min() == pd.Timedelta(minutes=11)
        assert len(learnt) > 550


# One small design serves all the quick tests of an agent, so that it compiles once.
MARKET = bp.Market(fee=0.0005, stop_loss=0.05)
SMALL = {"members": 2, "patience": 2, "unroll": 32, "batch_size": 8, "refine": True}
UPDATE = 32 * 8


def daily(correlation, seed=0):
    bars = bp.synthetic.autocorrelated(1500, correlation=correlation, volatility=0.01, seed=seed)
    return bars.set_axis(pd.date_range(end=ways.TRAIN.index[0], periods=len(bars), name="time"))


BARS = daily(0.3)


def small_agent(seed=0, **settings):
    policy = bp.SparsePolicy(["100 * returns(close)", "100 * lag(returns(close))"])
    return bp.Agent(policy, MARKET, bp.Direct(**SMALL | settings), seed=seed)


@functools.cache
def trained():
    return small_agent().fit(BARS, progress=False)


def sharpe(result):
    returns = result.frame.equity.pct_change()
    return returns.mean() / returns.std()


def same_weights(a, b):
    return all(map(np.array_equal, a.policy.get_weights(), b.policy.get_weights()))


def test_it_finds_an_edge_stops_by_itself_and_beats_following_the_last_sign():
    agent, test = trained(), daily(0.3, seed=1)
    assert sharpe(agent.backtest(test)) > sharpe(bp.backtest(np.sign(test.close.diff()), test, MARKET)) > 0
    assert agent.held_out.gross_t > agent.held_out.t > 5
    assert agent.held_out.t in agent.learning_curve["held_out_t"].tolist()
    assert agent.steps == agent.fit(BARS).steps


@pytest.mark.parametrize(("t", "gross_t", "luck"), [(2, 2, False), (1.9, 2.9, True), (1, 3, False), (0.9, 9, True)])
def test_a_small_profit_is_no_luck_if_the_edge_before_costs_is_beyond_doubt(t, gross_t, luck):
    assert HeldOut(1.0, t, gross_t, least_t=2, flat=False).could_be_luck == luck


@pytest.mark.parametrize(("t", "expected_t", "luck"), [(1, 2, False), (0.9, 9, True), (1.9, 1.9, True)])
def test_a_small_profit_is_no_luck_if_the_regression_expects_it(t, expected_t, luck):
    assert HeldOut(1.0, t, t, least_t=2, flat=False, expected_t=expected_t).could_be_luck == luck


def test_with_no_edge_it_stays_flat_and_says_so_until_overruled():
    with pytest.warns(bp.BtprepWarning, match=r"t = -?\d\.\d, which could be luck \(under 2\)\. The agent stays flat"):
        agent = small_agent().fit(daily(0), progress=False)
    assert agent.held_out.flat
    assert not len(agent.backtest(BARS).trades)
    with pytest.warns(bp.BtprepWarning, match="no feature changes its result"):
        assert not agent.explain(BARS, repeats=1).importance.any()
    page = BeautifulSoup(agent.report(BARS).html, "html.parser")
    assert page.find(string="Sharpe ratio on the held-out blocks").find_parent("details") is None
    assert len(agent.trade_anyway().backtest(BARS).trades)
    assert same_weights(agent.fit(BARS, progress=False), trained())  # other bars start it afresh


@pytest.mark.slow
def test_it_may_be_told_beforehand_to_trade_anyway_and_the_seed_matters():
    agent = small_agent(seed=1, stay_flat=False).fit(daily(0), progress=False)
    assert (agent.held_out.could_be_luck, agent.held_out.flat) == (True, False)
    losses = [list(each.learning_curve["loss"].dropna()[-2:]) for each in (agent.fit(BARS, progress=False), trained())]
    assert losses[0] != losses[1]


def test_a_policy_that_knows_the_bars_starts_again_so_that_its_test_is_as_strict_as_a_first_fit():
    def agent_of(policy):
        return bp.Agent(policy, MARKET, bp.Direct(**SMALL, stay_flat=False))

    first = agent_of(bp.SparsePolicy(["100 * returns(close)"], window=1, encoder=keras.layers.Flatten()))
    figures = first.fit(BARS, 25 * UPDATE, progress=False).held_out
    with pytest.warns(bp.BtprepWarning, match="Direct starts it again from new weights"):
        again = agent_of(first.policy).fit(BARS, 25 * UPDATE, progress=False)
    assert again.policy is first.policy
    assert again.held_out == figures


def test_a_cap_an_interrupt_and_a_save_change_nothing(tmp_path, monkeypatch):
    agent = small_agent().fit(BARS, 31 * UPDATE + 5, progress=False)
    assert agent.steps == 31 * UPDATE

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(agent._state.trainer.members, "test", interrupt)
        agent.fit(BARS, progress=False)
    agent.save(tmp_path)
    resumed = bp.load(tmp_path)
    assert (resumed.steps, resumed.held_out) == (31 * UPDATE, agent.held_out)
    assert same_weights(resumed.fit(BARS, progress=False), trained())


def interrupted_fit(agent, bars, monkeypatch):
    """Press Ctrl-C in the agent's next round."""
    with monkeypatch.context() as patch:
        patch.setattr(Blocks, "sequences", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            agent.fit(bars, progress=False)
    return agent


def test_an_interrupt_in_the_first_round_on_other_bars_leaves_the_sizing_as_it_was(monkeypatch):
    agent = small_agent().fit(BARS, UPDATE, progress=False)
    before = agent.policy.get_weights()
    interrupted_fit(agent, BARS[:500], monkeypatch)
    np.testing.assert_equal(agent.policy.get_weights(), before)


def test_an_interrupt_in_the_very_first_round_does_not_count_as_learning_from_the_bars(monkeypatch):
    def agent():
        policy = bp.SparsePolicy(["100 * returns(close)"], window=1, encoder=keras.layers.Flatten())
        return bp.Agent(policy, MARKET, bp.Direct(**SMALL, stay_flat=False))

    resumed = interrupted_fit(agent(), BARS, monkeypatch)
    with warnings.catch_warnings(action="error", category=bp.BtprepWarning):
        resumed.fit(BARS, UPDATE, progress=False)
    assert same_weights(resumed, agent().fit(BARS, UPDATE, progress=False))


@pytest.mark.parametrize(
    "way", [ways.audited, ways.live, *(pytest.param(x, marks=pytest.mark.slow) for x in (ways.exported, ways.reported))]
)
def test_it_decides_as_its_backtest_does(way, tmp_path):
    expected = trained().backtest(ways.TEST, ways.TRAIN).frame.target
    assert expected.nunique() > 20
    if (found := way(trained(), tmp_path)) is not None:
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("continuous", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ppo_starts_from_what_it_learnt(continuous):
    ppo = bp.Agent(trained().policy, bp.Market(continuous=continuous), bp.PPO())
    taught, found = (x.backtest(BARS[:300]).frame.target for x in (trained(), ppo))
    assert taught.corr(found) > (0.95 if continuous else 0.7)
    assert (ppo.policy.head.kind, trained().policy.head.kind) == ("policy", "direct")
    assert not continuous or ppo.fit(BARS, 1, progress=False).steps


def test_mistakes_are_explained():
    with pytest.raises(bp.DataError, match="Direct needs 32 bars for its 2 blocks, after 32 to warm up, but has 17"):
        small_agent().fit(BARS[:50])
    with pytest.raises(bp.DataError, match="A gap of 900 leaves a member none"):
        small_agent(gap=900).fit(BARS)
    with pytest.raises(bp.ConfigError, match=r"100,000,000 sequences of 32 steps would take .* Lower batch_size"):
        small_agent(batch_size=100_000_000).fit(BARS)
    with pytest.raises(bp.DataError, match="label"):
        bp.Agent(algorithm=bp.Direct()).fit(BARS.assign(label=BARS.close.pct_change().shift(-1).fillna(0)))
    with pytest.raises(bp.ConfigError, match="Direct has no setting 'discount'"):
        bp.Direct(discount=0.9)
    with pytest.raises(bp.ConfigError, match="Pass bars, or use PPO"):
        small_agent().fit(lambda: None)
    with pytest.raises(bp.RunError, match="nothing to override"):
        bp.Agent().trade_anyway()


def test_a_profile_times_each_stage_of_a_copy():
    agent = small_agent()
    found = agent.profile(BARS, rounds=2, progress=False)
    assert list(found.work.index) == ["regression", "gradient", "held-out test"]
    assert found.work["per_round"].sum() == pytest.approx(found.round_seconds)
    assert (found.round_steps, agent.steps) == (13 * UPDATE, 0)
    assert "preprocessing" in str(found)
    with pytest.raises(bp.ConfigError, match="only window can be scanned"):
        agent.profile(BARS, threads=[2])


@pytest.mark.slow
def test_the_command_fits_in_one_round(tmp_path):
    BARS.to_csv(tmp_path / "bars.csv")
    done = btprep("train", tmp_path / "bars.csv", "--algorithm", "direct", "--out", tmp_path / "run", "--json")
    assert done.status == 0, done.said
    report, agent = json.loads(done.printed), bp.load(tmp_path / "run")
    assert report["held_out"]["t"] == agent.held_out.t > 5
    assert len(agent.fit(bp.split(BARS, 0.2)[0], 10**9).learning_curve) == 1


@pytest.mark.slow
def test_a_recurrent_policy_of_the_users_own_parts_learns_a_portfolio_in_whole_positions():
    encoder = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(6, "tanh")])
    features = ["volscale(returns(close), 16, learn=True)"]
    parts = {"window": 3, "preprocessor": keras.layers.Dense(3), "cell": "gru", "units": [6]}
    policy = bp.RecurrentPolicy(features, encoder, linear_path=False, **parts)  # which would leave nothing to learn
    market = bp.Market(portfolio=True, lot=1, interest=0.02)
    train, test = ({symbol: daily(0.3, seed + n) for n, symbol in enumerate("ab")} for seed in (0, 2))
    agent = bp.Agent(policy, market, bp.Direct(discrete=True, **SMALL)).fit(train, progress=False)
    result = agent.backtest(test)
    assert sharpe(result) > 0.7 * sharpe(bp.Agent(bp.Rule("sign(diff(close))"), market).backtest(test))
    assert set(result.trades.target) == {-0.5, 0, 0.5}
    assert policy.streams["market"].features.stages[-1].current_periods != [16]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("regime", 0.75), ("zigzag-conv", 0.6), ("flow-learned", 0.8)])
def test_it_finds_most_of_a_faint_edge(name, share):
    found = faint_edges.measure(faint_edges.CASES[name], range(1))
    assert (found["direct"] > share * found["best"]).all()
    assert (found["direct"] > found["ridge"]).all()


@pytest.mark.slow
def test_it_stays_flat_on_nothing():
    with pytest.warns(bp.BtprepWarning, match="stays flat"):
        assert faint_edges.measure(faint_edges.CASES["nothing"], range(2))["flat"].all()
