"""`cross_asset` and `embed`: what they see, what is refused, and that every loop agrees on ragged listings."""

import functools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import btprep as bp
from networks.asset_attention import AssetAttention
from networks.variable_selection import VariableSelection
from tests.helpers import lively
from tests.live.agents import STOCKS, across_a_restart, assert_same, backtested, exported
from tests.live.test_onnx_export import through_onnx

SECTORS = {"spx": 45102010, "ndx": 45102011, "oil": 45102010}  # which float32 cannot tell apart
BARS = {symbol: bars.assign(sector=SECTORS[symbol]) for symbol, bars in STOCKS.items()}
MARKET = bp.Market(portfolio=True, continuous=True)


def policy_of(**changes):
    settings = {"units": [4], "cross_asset": AssetAttention(2, 3), "embed": {"symbol": 2, "sector": 3}} | changes
    return bp.RecurrentPolicy(["100 * returns(close)", "100 * returns(close, 3)"], VariableSelection(4), **settings)


@functools.cache
def agent_of(allocation="scaled"):
    agent = bp.Agent(policy_of(), bp.Market(portfolio=True, continuous=True, allocation=allocation), bp.Direct())
    rng = np.random.default_rng(0)
    for weight in agent.fit(BARS, 0).policy.trainable_weights:
        weight.assign_add(rng.normal(0, 0.02 if "pairs" in weight.path else 0.1, weight.shape))
    return agent


def test_attention_equals_a_plain_loop_over_the_other_assets_that_have_a_bar():
    layer, x = AssetAttention(heads=1, width=2), np.random.default_rng(0).normal(size=(1, 4, 3)).astype("f")
    found = layer(x, mask=tf.constant([[True, True, False, True]])).numpy()[0]
    query, key, value = np.split(x[0] @ layer.projection.kernel.numpy(), 3, axis=1)
    for own, others in {0: [1, 3], 1: [0, 3], 3: [0, 1]}.items():
        cosines = key[others] @ query[own] / np.linalg.norm(key[others], axis=1) / np.linalg.norm(query[own])
        weights = np.exp(6 * cosines)
        np.testing.assert_allclose(found[own], [*x[0, own], *weights @ value[others] / weights.sum()], atol=1e-4)


def test_vectors_follow_symbols_and_codes_in_any_order_and_a_new_one_gets_zeros():
    agent = agent_of()
    other = {"new": BARS["oil"].assign(sector=7), "ndx": BARS["ndx"], "spx": BARS["spx"]}
    encodings, streams = agent.read_out(other).encodings, agent.policy.market_streams()
    for name, rows in {"embed symbol": [0, 1], "embed sector": [0, 1]}.items():
        found = encodings[name].loc[BARS["ndx"].index[-1]]
        np.testing.assert_array_equal([found["spx"], found["ndx"]], streams[name].vectors.numpy()[rows])
        assert not found["new"].any()


def test_no_decision_depends_on_a_later_bar_or_a_later_listing_but_each_depends_on_the_other_assets():
    cut = BARS["oil"].index[0]
    whole, early = (
        backtested(agent_of(), x) for x in (BARS, {s: BARS[s][BARS[s].index < cut] for s in ("spx", "ndx")})
    )
    assert_same(whole, early[["target_spx", "target_ndx"]], 1e-6)
    shuffled = BARS | {"ndx": BARS["ndx"][::-1].set_axis(BARS["ndx"].index)}
    aims = [agent_of().read_out(x).probabilities["spx", "aim"].dropna() for x in (BARS, shuffled)]
    assert (aims[0] != aims[1]).mean() > 0.3


@pytest.mark.slow
def test_it_trades_live_and_once_loaded_as_in_its_backtest(tmp_path):
    agent_of().save(tmp_path / "run")
    assert_same(
        across_a_restart(bp.load(tmp_path / "run"), BARS, tmp_path / "state"), backtested(agent_of(), BARS), 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("allocation", ["scaled", "softmax"])
def test_both_exports_decide_as_its_backtest_does(allocation, tmp_path):
    agent, expected = agent_of(allocation), backtested(agent_of(allocation), BARS)
    assert_same(exported(agent, BARS, tmp_path)[0], expected, 1e-4)
    assert_same(through_onnx(agent, BARS, tmp_path), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "allocation"),
    [
        (bp.Direct(members=2, stay_flat=False), "softmax"),
        (bp.PPO(unroll=8), "softmax"),
        (bp.VTrace(unroll=8, auxiliary=bp.Auxiliary(return_prediction=0.5)), "scaled"),
        (bp.DQN(unroll=8), "equal"),
    ],
)
def test_every_learner_trains_them(algorithm, allocation):
    market = bp.Market(portfolio=True, continuous=allocation != "equal", allocation=allocation)
    policy = policy_of(separate_critic=isinstance(algorithm, bp.PPO), linear_path=False)
    workers = None if isinstance(algorithm, bp.Direct) else bp.Workers(envs=8)
    agent = bp.Agent(policy, market, algorithm, workers)
    agent = lively(agent, BARS) if workers else agent.fit(BARS, 0)
    weights = [
        *policy.cross_asset.weights,
        *(policy.market_streams()[f"embed {x}"].vectors for x in ("symbol", "sector")),
    ]
    before = [x.numpy() for x in weights]
    agent.fit(BARS, 2048, progress=False)
    assert all(np.isfinite(x).all() and not np.array_equal(x, old) for x, old in zip(weights, before, strict=True))


def test_a_saved_sample_opens_and_decides_as_it_did():
    folder = Path(__file__).parents[1] / "samples" / "deep-4"
    targets = bp.load(folder).backtest(bp.read_bars(folder / "bars.csv", all_symbols=True)).frame["target_s0"]
    np.testing.assert_allclose(targets, json.loads((folder / "expected.json").read_text()), atol=1e-4)
    assert targets.std() > 0.1


class Across(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking, self.scale = function, True, self.add_weight((), "ones")

    def call(self, x, mask):
        return self.function(x * self.scale, tf.cast(mask, x.dtype)[..., None])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, mask: x - tf.reduce_mean(x, axis=0), "mixes the items of a batch"),
        (lambda x, mask: x - tf.reduce_mean(x, axis=1, keepdims=True), "would know of assets that list later"),
        (lambda x, mask: x / tf.reduce_sum(mask, axis=1, keepdims=True), "not finite when one asset or none"),
        (lambda x, mask: tf.reduce_sum(x, axis=1), r"must turn \[B, 3, 9\] into \[B, 3, D\]"),
    ],
)
def test_a_layer_that_could_see_later_bars_is_refused(function, message):
    with pytest.raises(bp.ConfigError, match=message):
        bp.Agent(policy_of(cross_asset=Across(function)), MARKET, bp.PPO()).fit(BARS, 0)


def test_mistakes_are_explained():
    def build(bars=BARS, market=MARKET, **changes):
        bp.Agent(policy_of(**changes), market).fit(bars, 0)

    with pytest.raises(bp.ConfigError, match=r"Use Market\(portfolio=True\)"):
        build(market=bp.Market())
    with pytest.raises(bp.ConfigError, match="the bars have none"):
        build(BARS["spx"], bp.Market(), cross_asset=None)
    with pytest.raises(bp.DataError, match=r"embed has 'sectors'.*sector"):
        build(embed={"sectors": 2})
    with pytest.raises(bp.DataError, match="must hold whole numbers"):
        build(embed={"close": 2})
