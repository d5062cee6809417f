"""Batched nodes give the values, and the saved state, of the same nodes run one by one."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep._runtime.graphs import unjoined
from btprep._runtime.onnx_converting import to_onnx
from btprep.layers import Features
from btprep.layers.expressions.nodes import initial_state
from btprep.layers.expressions.program import gather, run

COLUMNS = ["open", "high", "low", "close", "volume"]
OF_A_SERIES = (
    "sma wma sum var std min max slope zscore minmax rank diff lag returns log_returns bollinger wavelet "
    "ornstein_uhlenbeck ema wilder ewvar ewzscore volscale rsi"
)
FAMILIES = {
    name: [f"{name}(close, 4)", f"{name}(high, 6)", f"{name}(sma(low, [2, 3]), [8, 4])", f"{name}(volume + 1, 6)"]
    for name in OF_A_SERIES.split()
} | {
    "bars": [f"{name}({x})" for name in ("atr", "adx", "parkinson", "garman_klass", "vwap") for x in (3, [5, 2])],
    "parts": ["macd(close, 2, 5, 3).signal", "macd(high, 2, [7, 4], 3)", "stochastic(4).d", "stochastic(3).k"],
    "two series": [
        "corr(close, high, 4)",
        "corr(low, sma(open, [2, 3]), 4)",
        "beta(close, low, 3)",
        "beta(low, high, 3)",
    ],
    "arithmetic": [
        "close / 2",
        "sma(high, [2, 3]) / 3",
        "2 / low",
        "close ** 2",
        "low ** 2",
        "low ** 0.5",
        "-low",
        "3",
    ],
    "pointwise": ["log(close)", "log(std(low, [2, 3]) + 1)", "where(close > open, 1, low)", "where(low < 2, open, 3)"],
    "latches": [
        *(f"hold(rsi(close, {n}) < {40 + n}, rsi(close, {n}) > 55)" for n in (2, 3, 5)),
        *(f"cross(close, sma(close, {n}))" for n in (2, [3, 4])),
        *(f"bars_since(close > lag(close, {n}), 3)" for n in (1, 4)),
    ],
    "unbatched": [
        "ema(close, 3, learn=True)",
        "obv()",
        "candle().body",
        "bank_diff(ema(close, [2, 4, 8]))",
        "ffill(low)",
    ],
}


def some_bars(rows):
    frames = [bp.synthetic.random_walk(rows, seed=seed, volatility=0.01) for seed in (1, 2)]
    return np.stack([x[COLUMNS].to_numpy() for x in frames])


def one_by_one(features, x):
    program = features._program
    state = initial_state(program.nodes, len(x), features.compute_dtype)
    values, state = run(program.nodes, {program.source: tf.constant(x, features.compute_dtype)}, state)
    return gather(program.outputs, values), state


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_steps_give_the_values_and_the_saved_state_of_separate_nodes(family):
    features, x = Features(FAMILIES[family], COLUMNS), some_bars(48)
    state, parts = features.initial_state(2), []
    for chunk in np.split(x, [1, 2, 6, 7, 45, 46, 47], axis=1):
        y, state = features.step(tf.constant(chunk), state)
        parts.append(y)
    wanted, separate = one_by_one(features, x)
    np.testing.assert_allclose(np.concatenate(parts, axis=1), wanted, rtol=1e-7, atol=1e-9)
    saved, apart = (np.concatenate(tf.nest.flatten(each), axis=None) for each in (unjoined(state), separate))
    np.testing.assert_allclose(saved, apart, rtol=1e-7, atol=1e-9)


def test_a_table_has_the_values_of_separate_nodes():
    features = Features([text for name in ("ema", "zscore", "parts", "latches") for text in FAMILIES[name]], COLUMNS)
    x = some_bars(48)[:1]
    table = bp.compute_features(pd.DataFrame(x[0], columns=COLUMNS), features)[features.warmup :]
    np.testing.assert_allclose(table, one_by_one(features, x)[0][0, features.warmup :], rtol=1e-7, atol=1e-9)


def test_a_blank_outside_a_short_window_does_not_reach_it_from_a_longer_one():
    features, x = (
        Features(["sma(close, 2)", "max(close, 2)", "sma(close, 5)", "max(close, 5)"], ["close"]),
        [1, np.nan, 3, 5],
    )
    state = features.initial_state(1)
    for value in x:
        y, state = features.step(tf.constant([[[value]]], tf.float64), state)
    np.testing.assert_array_equal(y[0, 0, :3], [4, 5, np.nan])


def test_a_float32_layer_batches_periods_too():
    features, x = Features(["ema(close, [2, 5])", "zscore(close, [3, 5])"], COLUMNS, dtype="float32"), some_bars(8)
    _, state = features.step(x[:, :-1], features.initial_state(2))
    np.testing.assert_allclose(features.step(x[:, -1:], state)[0], one_by_one(features, x)[0][:, -1:], rtol=1e-3)


def test_the_graph_of_a_live_step_does_not_grow_with_the_number_of_periods():
    def operations(periods):
        kinds = (
            "zscore(close, {})",
            "rsi(close, {}) / 50 - 1",
            "(close - ema(close, {})) / atr(9)",
            "returns(close, {})",
        )
        features = Features([kind.format(period) for period in periods for kind in kinds], COLUMNS)
        step = tf.function(features.step, autograph=False)
        return len(step.get_concrete_function(some_bars(1), features.initial_state(2)).graph.get_operations())

    assert operations(range(5, 45)) == operations(range(5, 8))


@pytest.mark.slow
def test_a_batched_step_converts_to_onnx():
    features, x = Features([text for family in FAMILIES.values() for text in family], COLUMNS), some_bars(24)
    first = features.initial_state(2)

    @tf.function(autograph=False)
    def step(x, state):
        y, after = features.step(x, type(first)(state))
        return {"y": y, "after": after.values}

    specs = tf.TensorSpec(x[:, :1].shape, tf.float64, "x"), tf.TensorSpec(first.values.shape, tf.float64, "state")
    session = onnxruntime.InferenceSession(to_onnx(step.get_concrete_function(*specs), {}).SerializeToString())
    state, rows = first.values.numpy(), []
    for row in np.split(x, 24, axis=1):
        y, state = session.run(["y", "after"], {"x": row, "state": state})
        rows.append(y)
    np.testing.assert_allclose(np.concatenate(rows, axis=1), one_by_one(features, x)[0], rtol=1e-7, atol=1e-9)
