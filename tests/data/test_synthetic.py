import numpy as np
import pandas as pd
import pytest

from btprep import ConfigError, read_bars, synthetic


def log_returns(bars):
    return np.log(bars.close / bars.open).to_numpy()


@pytest.mark.parametrize("correlation", [-0.3, 0, 0.25, 0.9])
def test_returns_have_the_correlation_and_spread_asked_for(correlation):
    returns = log_returns(synthetic.autocorrelated(200_000, correlation=correlation, volatility=0.002))
    assert np.corrcoef(returns[:-1], returns[1:])[0, 1] == pytest.approx(correlation, abs=0.01)
    assert returns.std() == pytest.approx(0.002, rel=0.02)


def test_doubling_equals_the_recurrence():
    shocks = np.random.default_rng(3).normal(0, 0.001, 100)
    expected = [shocks[0]]
    for shock in shocks[1:]:
        expected.append(0.9 * expected[-1] + np.sqrt(1 - 0.9**2) * shock)
    np.testing.assert_allclose(
        log_returns(synthetic.autocorrelated(100, correlation=0.9, seed=3)), expected, atol=1e-14
    )


def test_the_sine_repeats_with_its_period():
    close = synthetic.sine(100, period=20, amplitude=0.1, price=5).close.to_numpy()
    np.testing.assert_allclose(close[20:], close[:-20])
    assert close.max() == pytest.approx(5 * np.exp(0.1))


@pytest.mark.parametrize("make", [synthetic.sine, synthetic.random_walk, synthetic.autocorrelated])
def test_bars_open_at_the_last_close_and_pass_the_reader(make):
    bars = make(50)
    np.testing.assert_array_equal(bars.open[1:], bars.close[:-1])
    pd.testing.assert_frame_equal(read_bars(bars), bars, check_freq=False)


@pytest.mark.parametrize("settings", [{"bars": 0}, {"bars": 10**12}, {"correlation": 1}, {"price": -1}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        synthetic.autocorrelated(**settings)
