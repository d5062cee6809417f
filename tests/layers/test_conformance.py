"""The suite that no public layer can skip."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx

import btprep.layers as bl
from btprep._runtime.onnx_converting import to_onnx
from btprep._runtime.packing import Packing
from btprep.layers.base import FUNCTIONS, is_stock
from btprep.layers.causality import CONDITION, example_input, input_columns
from btprep.testing import layers as testing


def changed(layer):
    """With weights that a new layer would not have."""
    x = example_input(input_columns(layer), 50)
    layer.build(x.shape)
    if isinstance(layer, bl.Standardiser):
        layer.adapt(x)
    for weight in layer.trainable_weights:
        weight.assign(weight + 0.7)
    return layer


EXPRESSIONS = [
    "(close - ema(sma(close, [2, 5]), 4, learn=True)) / atr(3)",
    "log(1 + std(close, 4)) * time_of_day().sin",
    "where(low < lag(close) <= high and not diff(close) > 1, sqrt(high - lag(close)), -1)",
]
CASES = {
    "SMA": lambda: bl.SMA([1, 5, 40]),
    "EMA": lambda: bl.EMA([1, 2, 9]),
    "EMA learned": lambda: changed(bl.EMA([3, 8], learn=True, max_period=20)),
    "WMA": lambda: bl.WMA([1, 7]),
    "WilderAverage": lambda: bl.WilderAverage(5),
    "VWAP": lambda: bl.VWAP(6),
    "RollingVariance": lambda: bl.RollingVariance(7),
    "RollingStd": lambda: bl.RollingStd([2, 20]),
    "EWVariance": lambda: bl.EWVariance(6),
    "RollingMin": lambda: bl.RollingMin([1, 6]),
    "RollingMax": lambda: bl.RollingMax(11),
    "Slope": lambda: bl.Slope([2, 9]),
    "Correlation": lambda: bl.Correlation([5, 8]),
    "Beta": lambda: bl.Beta(6),
    "ZScore": lambda: bl.ZScore([3, 20]),
    "EWZScore": lambda: bl.EWZScore(7),
    "EWZScore learned": lambda: changed(bl.EWZScore(4, learn=True)),
    "VolatilityScale": lambda: bl.VolatilityScale(8),
    "MinMax": lambda: bl.MinMax(7),
    "Rank": lambda: bl.Rank(6),
    "Standardiser": lambda: changed(bl.Standardiser()),
    "Log": bl.Log,
    "SignedLog": bl.SignedLog,
    "Squash": bl.Squash,
    "Abs": bl.Abs,
    "Clip": lambda: bl.Clip(95.1, 104.1),
    "Lag": lambda: bl.Lag([1, 4]),
    "Difference": lambda: bl.Difference([1, 4]),
    "Return": lambda: bl.Return(3),
    "LogReturn": lambda: bl.LogReturn(2),
    "FractionalDifference": lambda: bl.FractionalDifference(0.4, 12),
    "Wavelet": lambda: bl.Wavelet([2, 4, 8]),
    "BankDifference": bl.BankDifference,
    "RSI": lambda: bl.RSI(6),
    "ATR": lambda: bl.ATR(5),
    "ADX": lambda: bl.ADX(4),
    "MACD": lambda: bl.MACD(3, 7, 9),
    "BollingerBands": lambda: bl.BollingerBands([5, 8], 1.5),
    "Stochastic": lambda: bl.Stochastic(6, 2, 4),
    "OBV": bl.OBV,
    "CandleShape": bl.CandleShape,
    "Parkinson": lambda: bl.Parkinson(5),
    "GarmanKlass": lambda: bl.GarmanKlass(5),
    "TimeOfDay": bl.TimeOfDay,
    "TimeOfWeek": bl.TimeOfWeek,
    "BarsPerYear": bl.BarsPerYear,
    "HigherTimeframe": lambda: bl.HigherTimeframe("1w", "1d"),
    "TimeOfDay local": lambda: bl.TimeOfDay("Europe/London"),
    "HigherTimeframe local": lambda: bl.HigherTimeframe("1w", "1d", "Asia/Tehran", "-7h"),
    "OrnsteinUhlenbeck": lambda: bl.OrnsteinUhlenbeck(12),
    "CrossSectionalMean": bl.CrossSectionalMean,
    "CrossSectionalDemean": bl.CrossSectionalDemean,
    "CrossSectionalZScore": bl.CrossSectionalZScore,
    "CrossSectionalRank": bl.CrossSectionalRank,
    "CrossSectionalRank grouped": lambda: bl.CrossSectionalRank(grouped=True),
    "CrossSectionalTop": lambda: bl.CrossSectionalTop(1),
    "CumulativeMean": bl.CumulativeMean,
    "ForwardFill": lambda: bl.ForwardFill(3, default=-1),
    "RollingSum": lambda: bl.RollingSum([1, 7]),
    "Sign": bl.Sign,
    "Exp": bl.Exp,
    "Sqrt": bl.Sqrt,
    "Maximum": bl.Maximum,
    "Minimum": bl.Minimum,
    "Where": bl.Where,
    "Cross": bl.Cross,
    "Hold": bl.Hold,
    "BarsSince": lambda: bl.BarsSince(6),
    "Features": lambda: changed(bl.Features(EXPRESSIONS, ["time", "high", "low", "close"])),
}
each_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)
mostly_slow = pytest.mark.parametrize(
    "name", [x if x == "Features" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)


def test_every_public_layer_has_a_case_and_a_name_in_expressions():
    public = {getattr(bl, name) for name in bl.__all__} - {bl.CausalLayer, bl.Rolling}
    layers = {kind for kind in public if isinstance(kind, type) and issubclass(kind, bl.CausalLayer)}
    assert {type(make()) for make in CASES.values()} == layers
    assert set(filter(is_stock, FUNCTIONS.values())) == layers - {bl.Features}
    assert all(keras.saving.get_registered_name(kind) == f"btprep>{kind.__name__}" for kind in layers)


@each_case
def test_conforms(make, monkeypatch):
    monkeypatch.setattr(testing, "_check_any_length", lambda *_: None)  # the next test has it
    testing.check_layer(make(), reload=False)


@mostly_slow
def test_a_graph_for_any_length_gives_the_same(name):
    layer = CASES[name]()
    x = testing._input_for(layer)
    testing._check_any_length(layer, x, testing._run(layer, x))


@pytest.mark.slow
def test_every_layer_is_unchanged_in_a_new_process():
    layers = [make() for make in CASES.values()]
    testing._check_reload([(layer, testing._input_for(layer)) for layer in layers])


@each_case
def test_a_blank_in_the_input_shows_in_the_output(make):
    layer = make()
    x = testing._input_for(layer)
    x[:, 70:90] = np.nan
    assert np.isnan(layer(x)).any() != isinstance(layer, bl.ForwardFill)


@each_case
def test_float32_on_request(make):
    layer = make()
    layer = type(layer).from_config(layer.get_config() | {"dtype": "float32"})
    assert layer(testing._input_for(layer)).dtype == tf.float32


@each_case
def test_a_chunk_of_no_bars_changes_nothing(make):
    layer = make()
    x = testing._input_for(layer)
    whole = layer(x)
    _, state = layer.step(x[:, :50], layer.initial_state(2))
    nothing, state = layer.step(x[:, :0], state)
    np.testing.assert_allclose(np.concatenate([nothing, layer.step(x[:, 50:], state)[0]], 1), whole[:, 50:], atol=1e-9)


@pytest.mark.slow
@each_case
def test_a_compiled_single_bar_step_equals_one_pass(make):
    layer = make()
    x = testing._input_for(layer)
    whole, step, state = layer(x), tf.function(layer.step, jit_compile=True), layer.initial_state(2)
    for row in range(x.shape[1]):
        y, state = step(x[:, row : row + 1], state)
        np.testing.assert_allclose(y[:, 0], whole[:, row], atol=1e-9)


@pytest.mark.slow
@each_case
def test_gradients_under_xla_equal_finite_differences(make):
    layer = make()
    x = tf.constant(testing._input_for(layer))
    rng = np.random.default_rng(0)
    direction = rng.normal(size=x.shape) * [name not in ("time", CONDITION) for name in input_columns(layer)]
    mix = rng.normal(size=layer(x).shape)

    @tf.function(jit_compile=True)
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(layer(x) * mix)
        return tape.gradient(total, x)

    step = 1e-7
    expected = np.sum((layer(x + step * direction) - layer(x - step * direction)) * mix) / (2 * step)
    assert np.sum(gradient(x) * direction) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def _onnx_session(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@mostly_slow
def test_a_single_bar_step_in_onnx_equals_one_pass_blanks_included(name):
    layer = CASES[name]()
    x = testing._input_for(layer)
    x[1, -3] = np.nan
    whole, initial = layer(x), layer.initial_state(2)
    states = Packing(initial := (np.zeros(1), initial))  # some layers have no state

    def step(bar, state):
        spare, before = states.unpack(state)
        y, after = layer.step(bar, before)
        return {"y": y, "after": states.pack((spare, after))}

    specs = tf.TensorSpec([2, 1, x.shape[2]], tf.float64, "bar"), tf.TensorSpec([states.size], tf.float64, "state")
    session = _onnx_session(to_onnx(tf.function(step, autograph=False).get_concrete_function(*specs), {}))
    state = np.asarray(states.pack(initial))
    for row in range(x.shape[1]):
        y, state = session.run(["y", "after"], {"bar": x[:, row : row + 1], "state": state})
        np.testing.assert_allclose(y[:, 0], whole[:, row], atol=1e-9)


@mostly_slow
def test_a_keras_model_of_it_converts_with_tf2onnx_alone(name):
    layer = CASES[name]()
    x = testing._input_for(layer)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype="float64"), layer])
    specs = [tf.TensorSpec([None, *x.shape[1:]], tf.float64, "x")]
    converted, _ = tf2onnx.convert.from_function(tf.function(model), specs)
    np.testing.assert_allclose(_onnx_session(converted).run(None, {"x": x})[0], model(x), atol=1e-9)
