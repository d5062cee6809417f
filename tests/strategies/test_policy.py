import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.encoders import CausalConv
from tests.helpers import BARS, backend_of, lively, small_agent, small_policy


def inputs_for(policy, assets, steps=6):
    """Raw bars of several assets, which are segments of one series, and random situations."""
    rng, count = np.random.default_rng(0), policy.warmup + steps
    frames = [BARS.iloc[100 * asset :][:count] for asset in range(assets)]
    return {
        "bars": np.stack([frame[list(policy.columns)] for frame in frames])[None],
        "time": np.zeros((1, assets, count)),
        "account": rng.normal(size=(1, steps, assets, 7)).astype("float32"),
        "last_action": rng.integers(3, size=(1, steps, assets), dtype="int32"),
        "start": np.arange(steps)[None] == 3,
        "memory": rng.normal(size=(1, assets, policy.recurrent_size)).astype("float32"),
    }


def test_a_constructor_creates_no_weights():
    assert not small_agent().policy.weights


def test_the_cached_path_equals_the_whole_model_on_raw_bars():
    policy = lively(small_agent(small_policy(features=["(close - ema(close, [3, 9])) / std(close, 8)"]))).policy
    inputs = inputs_for(policy, assets=1)
    records = inputs | {"bar": policy.warmup + np.arange(6)[None], "memory": inputs["memory"][:, None]}
    records["forced"] = np.zeros((1, 6, 1), bool)
    seen = tf.nest.map_structure(
        tf.constant, backend_of(bp.Agent(policy, algorithm=bp.PPO())).source.observations(records)
    )
    cached = policy.unroll(policy.encode(seen.segments), seen.observations, seen.recurrent_state)
    for ours, theirs in zip(tf.nest.flatten(cached), tf.nest.flatten(policy(inputs)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_assets_run_apart_with_log_probabilities_summed_and_values_averaged():
    policy = lively(small_agent()).policy
    inputs = inputs_for(policy, assets=2)
    axes = {"bars": 1, "time": 1, "memory": 1, "account": 2, "last_action": 2}
    together, _ = policy(inputs)
    apart = [policy(inputs | {name: inputs[name].take([n], axis) for name, axis in axes.items()})[0] for n in (0, 1)]
    actions = inputs["last_action"]
    summed = apart[0].log_prob(actions[..., :1]) + apart[1].log_prob(actions[..., 1:])
    np.testing.assert_allclose(together.log_prob(actions), summed, atol=1e-5)
    np.testing.assert_allclose(together.value, (apart[0].value + apart[1].value) / 2, atol=1e-5)


def test_the_model_keeps_the_prices_and_only_the_other_columns_that_it_reads():
    policy = small_policy(features=["zscore(flow, 8)"])
    policy.build_for(["open", "high", "low", "close", "volume", "flow", "spare"], choices=3)
    assert policy.columns == ("open", "high", "low", "close", "flow")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"features": ["zscor(close, 8)"]}, "Did you mean 'zscore'"),
        ({"features": ["zscore(clsoe, 8)"]}, "Did you mean 'close'"),
        ({"features": []}, "features"),
        ({"cell": "rnn"}, "'lstm', 'gru'"),
        ({"units": [0]}, "units"),
        ({"unit": [8]}, "Did you mean 'units'"),
        ({"account": ["profit"]}, "unrealised"),
        ({"encoder": CausalConv}, "instance"),
        ({"encoder": keras.layers.Flatten()}, "window=128"),
        ({"window": 9}, "window=5"),
        ({"encoder": keras.layers.Dense(3), "window": 4}, r"\[B, 4, 1\] into \[B, D\]"),
    ],
)
def test_a_bad_policy_is_refused_before_the_first_step(given, message):
    with pytest.raises(bp.ConfigError, match=message):
        small_agent(small_policy(**given)).fit(BARS, 0)


def test_a_column_called_time_is_neither_the_clock_nor_a_signal():
    """Downloads often keep their timestamps as a numeric column beside the index."""
    bars = BARS[:600].set_axis(pd.date_range("2024-01-01", periods=600, freq="h"))
    plain, stamped = (bp.Agent().fit(x, steps=0).policy for x in (bars, bars.assign(time=np.arange(600.0))))
    assert "time" in stamped.columns_read
    assert (stamped.columns, stamped.columns_read) == (plain.columns, plain.columns_read)
    assert stamped.streams["market"].expressions == plain.streams["market"].expressions
