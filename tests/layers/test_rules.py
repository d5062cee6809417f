"""The expressions that trading rules are made of, against plain loops and backtrader."""

import contextlib
import random
import sys

import backtrader as bt
import keras
import numpy as np
import pandas as pd
import pytest
import talib
import tensorflow as tf

from btprep.errors import BtprepError, ConfigError, DataError
from btprep.layers import BarsSince, Cross, Features, Hold, Rolling, base, compute_features, register

NAN = np.nan


def values(bars, expression):
    return compute_features(pd.DataFrame(bars), expression).to_numpy()[:, 0]


def through(layer, *series):
    return layer(np.array(series, float).T[None]).numpy()[0, :, 0]


def in_chunks(features, x, cuts, step=None):
    state, outputs = features.initial_state(1), []
    for chunk in np.split(x[None], cuts, axis=1):
        y, state = (step or features.step)(tf.constant(chunk), state)
        outputs.append(y[0])
    return np.concatenate(outputs)


def held(enter, leave, start):
    result, position = np.full(len(enter), NAN), 0
    for n in range(start, len(enter)):
        result[n] = position = 0 if leave[n] else 1 if enter[n] else position
    return result


def counted(condition, limit, start):
    result, count = np.full(len(condition), NAN), limit
    for n in range(start, len(condition)):
        result[n] = count = 0 if condition[n] else min(count + 1, limit)
    return result


@pytest.fixture(scope="module")
def small():
    """Whole numbers, which often tie."""
    return pd.DataFrame(np.random.default_rng(0).integers(-1, 3, (200, 3)).astype(float), columns=[*"abc"])


@pytest.mark.parametrize(
    "text",
    [
        *(f"a {symbol} b" for symbol in ("<", "<=", ">", ">=", "==", "!=")),
        "0 < a <= b != c",
        "(a < b) < c",
        "a and b or not c",
        "not a < b and c and 1",
        "a > 0 or 2 < 1",
    ],
)
def test_conditions_mean_what_they_do_in_python(small, text):
    assert values(small, text).tolist() == [bool(eval(text, row)) for row in small.to_dict("records")]


def test_numbers_stand_for_series(bars):
    table = compute_features(bars, ["1", "sqrt(4) * -3", "where(close > sma(close, 50), 1, -1)"])
    assert (table.iloc[:, :2] == [1, -6]).all(axis=None)
    np.testing.assert_array_equal(table.iloc[:, 2], np.sign(bars.close - talib.SMA(bars.close, 50)))
    assert values({"note": ["a", "b"], "close": [NAN, 2.0]}, "0.1").tolist() == [0.1, 0.1]


def test_a_count_is_exact(small):
    np.testing.assert_array_equal(values(small, "sum(a > 0, 49)"), (small.a > 0).rolling(49).sum())


def test_a_tie_in_ticks_is_a_tie_wherever_a_chunk_begins():
    cents = 1000 + np.random.default_rng(0).integers(-1, 2, 2000).cumsum()
    sums = pd.Series(cents).rolling(3).sum(), pd.Series(cents).rolling(6).sum()
    features = Features("(sma(close, 3) > sma(close, 6)) - (sma(close, 3) < sma(close, 6))", ["close"])
    for cuts in ([], [1, 500, 1001]):
        result = in_chunks(features, cents[:, None] / 100, cuts)
        np.testing.assert_array_equal(result[5:, 0], np.sign(2 * sums[0] - sums[1])[5:])
    assert values({"a": [1e-8, 1e5]}, "a * (1 + 1e-14) > a").tolist() == [1, 1]


def test_cross_is_backtraders_crossover(small):
    class Watch(bt.Strategy):
        def __init__(self):
            self.crosses = [bt.ind.CrossOver(self.data.close, x) for x in (self.data.open, bt.ind.SMA(period=4))]

    frame = small.rename(columns={"a": "close", "b": "open"}).set_index(pd.date_range("2020", periods=len(small)))
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasData(dataname=frame))
    cerebro.addstrategy(Watch)
    expected = np.transpose([each.array for each in cerebro.run()[0].crosses])
    np.testing.assert_array_equal(
        compute_features(frame, ["cross(close, open)", "cross(close, sma(close, 4))"]), expected
    )


def test_a_touch_is_a_crossing_only_if_the_two_part_the_other_way_round():
    a = [5, 6, 5, 6, 5, 5, 4, 6]
    np.testing.assert_array_equal(values({"a": a}, "cross(a, 5)"), [NAN, 0, 0, 0, 0, 0, -1, 1])


def test_hold_and_bars_since_equal_loops_for_each_period_of_a_bank(bars):
    texts = ["hold(rsi(close, [5, 14]) < 30, rsi(close, 9) > 55)", "bars_since(rsi(close, [5, 14]) < 30, 20)"]
    rsi = {n: talib.RSI(bars.close.to_numpy(), n) for n in (5, 9, 14)}
    expected = [held(rsi[n] < 30, rsi[9] > 55, max(n, 9)) for n in (5, 14)]
    expected += [counted(rsi[n] < 30, 20, n) for n in (5, 14)]
    np.testing.assert_array_equal(compute_features(bars, texts), np.transpose(expected))


def test_an_exit_beats_an_entry_on_the_same_bar():
    assert through(Hold(), [1, 0, 1, 0, 1, 1], [0, 0, 1, 0, 1, 0]).tolist() == [1, 1, 0, 0, 0, 1]


def test_values_from_a_warmup_set_no_state():
    # The average is 9, 6 and 3 while it warms up, and 0 after that. The other input's warm-up counts too.
    texts = ["hold(sma(a, 4) > 4, 0)", "hold(a, sma(a, 4) < 0)", "bars_since(sma(a, 4) > 4, 9)"]
    x = np.array([[9.0], [-3], [-3], [-3], [0], [0]])
    features = Features([*texts, "cross(sma(a, 4), 2)"], ["a"])
    np.testing.assert_array_equal(in_chunks(features, np.maximum(x, 0), range(1, 6))[:, :3], [[0, 0, 9]] * 6)
    assert not in_chunks(features, x, [2])[:, 3].any()


def test_a_rule_gives_the_same_in_chunks_and_compiled_bar_by_bar(small):
    texts = ["hold(sma(a, 4) > 1, b < 0 and c < 0)", "bars_since(cross(sma(a, 2), b) > 0, 5)", "where(a, 1 / a, 7)"]
    features, x = Features(texts, [*"abc"]), small.to_numpy()
    whole = features(x[None])[0]
    np.testing.assert_array_equal(in_chunks(features, x, [2, 3, 50, 50, 131]), whole)
    compiled = tf.function(features.step, jit_compile=True)
    np.testing.assert_array_equal(in_chunks(features, x, range(1, len(x)), compiled), whole)


def test_state_is_carried_across_a_million_bars():
    a = np.zeros(1_000_000)
    a[[3, 900_000]] = 1, -1
    table = compute_features(pd.DataFrame({"a": a}), ["hold(a > 0, a < 0)", "cross(a, 0)", "bars_since(a, 1000000)"])
    assert table.iloc[[899_999, 900_000]].to_numpy().tolist() == [[1, 0, 899_996], [0, -1, 0]]


@pytest.mark.parametrize(
    "text",
    ["a > 0", "a != 0", "not a", "0 and a", "1 or a", "where(a, 1, 0)", "sign(a)", "maximum(0, a)", "hold(0, a > 5)"],
)
def test_a_blank_is_never_read_as_false(text):
    with pytest.raises(DataError, match="row 1: the column a has no finite value"):
        values({"a": [1, NAN, 1]}, text)


def test_a_signal_is_blank_for_as_long_as_it_depends_on_a_blank():
    np.testing.assert_array_equal(through(Hold(), [0, NAN, 0, 1], [0, 0, 0, 0]), [0, NAN, NAN, 1])
    np.testing.assert_array_equal(through(BarsSince(2), [1, NAN, 0, 0, NAN, 1]), [0, NAN, NAN, 2, NAN, 0])
    np.testing.assert_array_equal(through(Cross(), [1, NAN, -1, 1], [0, 0, 0, 0]), [0, NAN, NAN, 1])


def test_the_branch_not_taken_is_neither_refused_nor_blamed():
    bars = {"a": [-1, np.e, -2, 1], "b": [1, NAN, 1, 1]}
    assert values(bars, "where(a > 0, log(a), b)").tolist() == [1, 1, 1, 0]
    with pytest.raises(DataError, match=r"row 2: log\(a\) is given -2"):
        values(bars, "where(a != -1, log(a), 0)")


@pytest.mark.parametrize(("text", "message"), [("sqrt(-a)", "not negative"), ("exp(a)", "at most 709")])
def test_values_out_of_range_are_refused(text, message):
    with pytest.raises(DataError, match=message):
        values({"a": [710.0]}, text)


@pytest.mark.parametrize("xla", [False, True])
def test_gradients_are_finite_and_reach_every_weight(xla):
    texts = ["where(a > 0, log(a) * ema(a, 2, learn=True), sqrt(-a))", "a > ema(a, 3, learn=True)"]
    features = Features([*texts, "where(a < 700, exp(a) * a, 0)"], ["a"])
    features.build((None, None, 1))

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = features(x)
        return tape.gradient(y, [x, *features.trainable_weights])

    x = tf.constant(np.array([1.0, 2, 3, -1, 0, 800, 2])[None, :, None])
    of_x, through_where, through_comparison = (tf.function(gradients, jit_compile=True) if xla else gradients)(x)
    assert np.isfinite(of_x).all()
    assert 0 < abs(through_where[0]) < np.inf
    assert through_comparison[0] == 0


def test_columns_named_like_functions_are_still_columns():
    assert values({"sign": [-2.0, 3], "sum": [1.0, 1]}, "sign(sign) + sum(sum, 1) + sum").tolist() == [1, 3]


class Twice(Rolling):
    def __init__(self, period=1, **kwargs):
        super().__init__(period, **kwargs)

    def compute(self, x, period):
        return 2 * x


@pytest.fixture
def forget():
    """Unregisters whatever the test has registered, when called and at the end."""
    before = dict(base.FUNCTIONS)
    yield lambda: base.FUNCTIONS.update(before)
    base.FUNCTIONS.update(before)


@pytest.mark.parametrize("name", ["sign", "abs", "sma"])
def test_a_users_layer_wins_over_any_of_btpreps(forget, name):
    register(name)(Twice)
    assert values({"a": [3.0]}, f"{name}(a)") == 6


def test_an_underscore_always_means_btpreps_own(forget):
    register("abs")(Twice)
    assert values({"a": [-3.0]}, "_abs(a)") == 3
    for name in ("_abs", "col"):
        with pytest.raises(ConfigError, match="part of the syntax"):
            register(name)


def test_an_installed_packages_layer_wins_too(forget, tmp_path, monkeypatch):
    assert values({"a": [4.0]}, "sqrt(a)") == 2
    (about := tmp_path / "roots-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: roots\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[btprep.layers]\nsqrt = roots:Twice\nabs = roots:Twice\n")
    monkeypatch.setitem(sys.modules, "roots", sys.modules[__name__])
    monkeypatch.syspath_prepend(tmp_path)
    assert values({"a": [4.0]}, "sqrt(a) + abs(a)") == 8 + 8


def test_a_saved_layer_keeps_the_meaning_of_its_names(forget):
    save, load = keras.saving.serialize_keras_object, keras.saving.deserialize_keras_object
    with_stock = save(Features("sign(a)", ["a"]))
    register("sign")(Twice)
    with_own = save(Features("sign(a)", ["a"]))
    assert [through(load(saved), [3.0]) for saved in (with_stock, with_own)] == [1, 6]
    forget()
    with pytest.raises(TypeError, match="layer of your own called 'sign'"):  # Keras wraps the ConfigError
        load(with_own)


def test_a_users_layer_with_a_cross_sectional_name_needs_no_other_assets(forget):
    save, load = keras.saving.serialize_keras_object, keras.saving.deserialize_keras_object
    with_stock = save(Features("cs_rank(a)", ["a"]))
    register("cs_rank")(Twice)
    assert through(load(save(Features("cs_rank(a, 2)", ["a"]))), [3.0]) == 6
    assert load(with_stock).cross_sectional


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["a", "b", "c", "col('[ab]')", "0", "1", "-2.5", "1e300"])
    forms = ["@ < @", "@ <= @ != @", "@ == @", "@ and @", "@ or @ or @", "not @", "-@", "(@)", "(@)", "@ / @", "@ ** @"]
    forms += ["sign(@)", "exp(@)", "sqrt(@)", "sum(@, [2, 3])", "maximum(@, @)", "minimum(@, @)", "where(@, @, @)"]
    forms += ["cross(@, @)", "hold(@, @)", "bars_since(@, 3)", "lag(@)"]
    first, *rest = rng.choice(forms).split("@")
    return first + "".join(random_expression(rng, depth - 1) + piece for piece in rest)


@pytest.mark.filterwarnings("ignore:invalid decimal literal")
def test_any_text_gives_features_or_one_of_btpreps_errors(small):
    rng, understood = random.Random(0), 0
    for _ in range(400):
        text = random_expression(rng, 3)
        if rng.random() < 0.4:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice([*"&|~^=<(),.*", " if ", " not ", " is ", "[2]", ""]) + text[at + 1 :]
        with contextlib.suppress(BtprepError):
            table = compute_features(small[:30], text)
            assert np.isfinite(table[-10:]).all(axis=None), text
            understood += 1
    assert 100 < understood < 350


def test_nested_chains_do_not_double_at_each_level(small):
    text = "0 <= (" * 60 + "a" + ") <= 1" * 60
    assert values(small, text).all()
