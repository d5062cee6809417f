import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import btprep.layers as bl
from btprep.errors import ConfigError, DataError
from btprep.layers import Features, compute_features
from btprep.layers.expressions.syntax import parse_all

COLUMNS = ["open", "high", "low", "close", "volume"]


@pytest.mark.parametrize(
    "expression",
    [
        "-close + 2 * open",
        "high - (low - close) / 3",
        "-close ** 2 / open ** 0.5",
        "2 ** -(high / low)",
        "+close - -1e2",
    ],
)
def test_arithmetic_is_that_of_pandas(bars, expression):
    np.testing.assert_allclose(compute_features(bars, expression)[expression], bars.eval(expression), rtol=1e-13)


def test_a_division_by_zero_is_zero_and_any_other_is_exact():
    bars = pd.DataFrame({"a": [0.0, 1, 1e9, 1e-30], "b": [0.0, 0, 2e-8, 2e-30]})
    assert compute_features(bars, "a / b")["a / b"].tolist() == [0, 0, 5e16, 0.5]


def test_each_channels_name_is_an_expression_for_it(bars):
    banks = ["-(close - lag(col('[hl]*'), lag=[1, 2])) * -2", "bollinger(close, [3, 4], 1.5)"]
    banks += ["where(not low < sma(close, [2, 3]) <= high or (close > open) == 0, -1, 2)"]
    table = compute_features(bars, [*banks, "corr(close, diff(open, [1, 2]), 5)"])
    assert len(set(table.columns)) == table.shape[1] == 4 + 6 + 2 + 2
    pd.testing.assert_frame_equal(compute_features(bars, list(table.columns)), table)


def test_a_bank_is_ordered_by_input_and_then_by_period():
    names = Features("sma(col('[hl]*'), [2, 3])", COLUMNS).channel_names
    assert names == ["sma(high, 2)", "sma(high, 3)", "sma(low, 2)", "sma(low, 3)"]


def test_forty_columns_in_one_line_and_columns_of_any_name():
    flows = {f"flow {level}": np.arange(3.0) * level for level in range(40)}
    bars = pd.DataFrame(flows | {"size [x*]": 1.0, "return": 2.0, "eth.close": 3.0, "note": "text"})
    table = compute_features(bars, ["diff(col('flow *'))", "col('size [x*]') + col('return') * eth.close"])
    assert table.iloc[-1].tolist() == [*range(40), 7]


def test_an_indicator_on_another_assets_bars(bars):
    both = bars.join((bars * 2).add_prefix("eth."))
    table = compute_features(both, "eth.atr(5) / atr(5)")
    np.testing.assert_allclose(table[5:], 2)


def test_a_shared_subexpression_is_computed_once(bars, monkeypatch):
    calls = []
    compute = bl.LogReturn.compute
    monkeypatch.setattr(bl.LogReturn, "compute", lambda *arguments: calls.append(1) or compute(*arguments))
    compute_features(
        bars, ["log_returns(close) / std(log_returns(close, 1), 9)", "sma(log_returns( close, lag=1 ), 3)"]
    )
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("sma(close, 0)", "SMA cannot take period = 0"),
        ("sma(close, -3)", "period = -3"),
        ("sma(close, 2.5)", "period = 2.5"),
        ("sma(close, True)", "period = True"),
        ("sma(close, '5')", "period = '5'"),
        ("sma(close, [])", "0 periods"),
        ("sma(close, [[2], 3])", r"period = \[2\]"),
        ("sma(close, 10000000000)", "from 1 to 1,000,000"),
        ("std(close, 1)", "period = 1.*from 2"),
        ("diff(close, -1)", "lag = -1"),
        ("ema(close, 8, 32)", "several periods go in a list"),
        ("ema(close, 8, max_period=9)", "learn=True"),
        ("ema(close, 8, learn=True, max_period=8)", "max_period = 8"),
        ("ema(close, 8, trainable=True)", r"'trainable'.*ema\(x, period, learn=False, max_period=None\)"),
        ("macd(close, 26, 12)", "fast = 26"),
        ("wavelet(close, 3)", "even"),
        ("clip(close, 3, -3)", "high = -3"),
        ("fracdiff(close, 100)", "order comes first"),
        ("timeframe('1h', '7min')", "whole bars of 7min"),
        ("timeframe('1m', '1s')", "span = '1m'"),
        ("sma(close)", r"'period'.*sma\(x, period\)"),
        ("sma()", "missing its input"),
        ("sma(5, close)", "5 is a number"),
        ("atr(close, 14)", r"Write it as atr\(period=14\)"),
        ("eth.sma(close, 3)", r"sma\(eth.close"),
        ("zscor(close, 5)", "no function 'zscor'. Did you mean 'zscore'"),
        ("macd(close).hist", "Did you mean 'histogram'"),
        ("sma(close, 3).upper", "nothing to pick"),
        ("col(close)", "in quotes"),
        ("rsi(14)", r"14 is a number.*rsi\(x, period=14\)"),
        ("where(close > open, 1)", r"where\(condition, a, b\)"),
        ("max(close, 0)", r"period = 0.*maximum\(a, b\)"),
        ("min(close, open)", r"minimum\(a, b\)"),
        ("bars_since(close > open, 0)", "limit = 0"),
        ("close * 9 ** 9 ** 9", "not a finite number"),
        ("close + 1 / 0", "not a finite number"),
        ("", "cannot be read"),
        ("adj close", r'col\("its name"\)'),
        ("close > 1 & open < 2", "Write `a and b`"),
        ("(close > 1) | (open < 2)", "Write `a or b`"),
        ("~(close > 1)", "Write `not a`"),
        ("1 if close > open else 0", r"Write `where\(condition, a, b\)`"),
        ("0 < close in open", "not allowed"),
        ("close[1]", "not allowed"),
        ("__import__('os').getcwd()", "not allowed"),
        ("(lambda: close)()", "not allowed"),
        ("close + " * 300 + "close", "2,405 characters, and the limit is 2,000"),
        ("log(" * 101 + "close" + ")" * 101, "more than 100 deep"),
        ("(" * 900 + "close" + ")" * 900, "more than 100 deep"),
        ("-" * 1900 + "close", "more than 100 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_expression_is_refused_before_the_columns_are_known(expression, message):
    with pytest.raises(ConfigError, match=f"^In the feature .*{message}"):
        parse_all([expression])


@pytest.mark.parametrize(
    ("expressions", "message"),
    [
        ("sma(clsoe, 3)", "no column 'clsoe'. Did you mean 'close'"),
        ("col('flow_*')", r"no column 'flow_\*'"),
        ("time_of_day()", "no column 'time'"),
        ("sma(close, [2, 3]) - sma(close, [2, 3, 4])", "2 channels with 3"),
        ("bank_diff(close)", "two channels or more"),
        ("ffill(ema(close, 4, learn=True))", "never forgets"),
        ("sma(" * 13 + "close" + ", [2, 3])" * 13, "limit is 4,096"),
        (f"sma(col('*'), {[*range(999_900, 1_000_000)]})", "exceed 100,000,000"),
        (["close"] * 20_000, "over 50,000 characters"),
        ([], "no features"),
        ([bl.SMA(3)], "list of strings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_features_that_cannot_be_built_are_refused(expressions, message):
    with pytest.raises(ConfigError, match=message):
        Features(expressions, COLUMNS)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from([*"()[],.*-/=2'\0é ", "close", "ema(", "macd(", "col(", "**", "1e999", "line"]), max_size=12
    )
)
@example(["ema(", "close", ",", "2", ")"])
def test_any_text_is_either_understood_or_refused_as_a_config_error(words):
    text = "".join(words)
    try:
        assert Features(text, COLUMNS).channel_names
    except ConfigError:
        assert text not in ("close", "-close", "ema(close,2)")


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (bl.SMA(3), (10, 1), r"series\[None, :, None\]"),
        (bl.ATR(3), (1, 10, 5), "high, low, close, but its input has 5"),
        (bl.Correlation(3), (1, 10, 3), "2 series of equal width"),
    ],
)
def test_an_input_of_the_wrong_shape_is_refused(layer, shape, message):
    with pytest.raises(ConfigError, match=message):
        layer(np.ones(shape))


@pytest.mark.parametrize(
    ("spoil", "expression", "message"),
    [
        (lambda bars: bars[::-1], "close", "not in order of time"),
        (lambda bars: bars.to_numpy(), "close", "must be a DataFrame"),
        (lambda bars: bars.reset_index(drop=True), "time_of_day()", "Index them by time"),
        (lambda bars: bars.astype(str), "close", "not numbers"),
        (lambda bars: bars[["close", "close"]], "close", "2 columns called 'close'"),
        (lambda bars: bars, "diff(close) ** 0.5", "1999-01-07.*is given -2.6.*undefined"),
        (lambda bars: bars.assign(low=0.0), "zscore(parkinson(5), 9)", "positive prices"),
    ],
)
def test_unusable_bars_are_refused(bars, spoil, expression, message):
    with pytest.raises(DataError, match=message):
        compute_features(spoil(bars), expression)


def test_a_pattern_never_takes_the_time(bars):
    assert list(compute_features(bars, "col('*e')").columns) == ["close", "volume"]


def test_an_installed_package_can_offer_a_function(tmp_path, monkeypatch):
    (tmp_path / "offered.py").write_text(
        "from btprep.layers import Rolling\nclass Twice(Rolling):\n    def compute(self, x, period): return 2 * x\n"
    )
    (about := tmp_path / "offered-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: offered\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[btprep.layers]\ntwice = offered:Twice\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert compute_features(pd.DataFrame({"close": [4.0]}), "twice(close, 1)").iloc[0, 0] == 8
